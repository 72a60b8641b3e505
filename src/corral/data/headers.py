"""Finding, in a sheet's first rows, where the table starts and whether it has a header."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from corral.data.cells import MEASUREMENT_GAP_MARKERS, counted, fold, quoted, tidy
from corral.data.frames import match_columns
from corral.data.spelling import as_float

HEAD_ROWS = 200

_MAX_TITLE_ROWS = 30
_FIGURE = re.compile(r"[\W_]*\d[\d\W_]*(?:[et][-+]?\d[\d\W]*z?|[ap]m)?|true|false|-?inf")


@dataclass(frozen=True)
class Heading:
    """The column names, the index of the first data row, and what to tell the user about them."""

    names: list[str]
    first_data_row: int
    has_header: bool
    notes: list[str]


def find_heading(rows: Sequence[Sequence[str]], header: bool | None, expected: Collection[str]) -> Heading:
    """Read the layout from rows of text, at least one of which is not blank.

    Titles are the rows above the first one that spans the table. That row is a header if it has words above
    columns of figures, or a name in `expected`. Without a header the columns are "0", "1" and so on.
    """
    width = max(map(len, rows))
    cells = np.array([[fold(cell) for cell in row] + [""] * (width - len(row)) for row in rows], object)
    filled = cells != ""
    figure = np.vectorize(lambda cell: bool(_FIGURE.fullmatch(cell)), [bool])(cells)
    word = ~figure & ~np.vectorize(MEASUREMENT_GAP_MARKERS.__contains__, [bool])(cells)

    occupied = np.flatnonzero(filled.any(axis=1))
    body = occupied[min(len(occupied) // 2, _MAX_TITLE_ROWS) :]
    populated = np.flatnonzero(filled[body].mean(axis=0) > 0.25)
    of_figures = figure[body].sum(axis=0) > 2 * word[body].sum(axis=0)
    # The first column may lack a name, as a saved index does.
    spans = filled[:, populated[1:]].sum(axis=1) >= 0.75 * (len(populated) - 1)
    spans &= filled.sum(axis=1) >= min(2, max(1, len(populated)))
    spans |= ~filled[:, 0] & filled[:, -1] & (width == 2)
    captions = word[:, of_figures].any(axis=1)

    top = [row for row in occupied[:_MAX_TITLE_ROWS].tolist() if spans[row]] or [int(occupied[0])]
    names = [name for name in expected if not name.isdigit()]
    candidates = occupied[:_MAX_TITLE_ROWS].tolist()
    hits = {row: sum(at is not None for at in match_columns(names, rows[row])) for row in candidates}
    best = max(candidates, key=lambda row: (hits[row], spans[row]))
    if header is not False and hits[best]:
        return _with_header(rows, best)
    # In a narrow table, details such as "Exported, 2024-01-01" span it too; a blank row sets them apart.
    apart = [row for row in top[1:10] if not filled[row - 1].any() and word[row, populated].all()]
    start = apart[0] if apart and of_figures.any() else top[0]
    if header is None:
        header = bool(captions[start]) or _reads_as_names(cells[start:], word[start:], of_figures)
    if header:
        return _with_header(rows, start)

    sparse_data = [
        row for row in occupied[occupied < start] if figure[row, of_figures].any() and not captions[row]
    ]
    start = int(min(sparse_data, default=start))
    notes = [*_title_note(rows, start), "no header, so columns go by position from 0 (--header overrides)"]
    return Heading([str(at) for at in range(len(rows[top[0]]))], start, False, notes)


def _reads_as_names(cells: np.ndarray, word: np.ndarray, of_figures: np.ndarray) -> bool:
    """Whether the first row is a header, though it has no word above a column of figures."""
    first, rest = cells[0], cells[1:]
    recurs = (rest == first).any(axis=0)
    if not of_figures.any():
        return recurs[first != ""].mean() <= 0.5
    # Names such as 0, 1, 2 or 2019, 2020, 2021 go up in ones.
    numbers = np.array([as_float(cell) for cell in first[of_figures] if cell], np.float64)
    counts_up = len(numbers) >= 3 and np.isfinite(numbers).all() and np.all(np.diff(numbers) == 1)
    return bool(
        counts_up
        and (numbers[0] == 0 or numbers[0] > 1000 or len(numbers) > 5)
        and not (recurs & word[0]).any()
    )


def _with_header(rows: Sequence[Sequence[str]], start: int) -> Heading:
    names: dict[str, None] = {}
    notes = _title_note(rows, start)
    for position, cell in enumerate(rows[start]):
        name = tidy(cell) or unnamed(position)
        if name in names:
            notes.append(
                f"the second column named {quoted([name])} is read as {quoted([f'{name} ({position})'])}"
            )
            name = f"{name} ({position})"
        names[name] = None
    return Heading(list(names), start + 1, True, notes)


def unnamed(position: int) -> str:
    """The name of a column whose header cell is blank; pandas gives it the same one."""
    return f"Unnamed: {position}"


def _title_note(rows: Sequence[Sequence[str]], start: int) -> list[str]:
    titles = [text for row in rows[:start] if (text := tidy(" ".join(row)))]
    return [f"skipped {counted(len(titles), 'row')} above the table: {quoted(titles, 2)}"] if titles else []
