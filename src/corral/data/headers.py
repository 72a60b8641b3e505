"""Finding, in a sheet's first rows, where the table starts and whether it has a header."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from corral.data.cells import MISSING_NUMBER_MARKERS, cell_text, fold, quoted, tidy
from corral.data.frames import match_columns
from corral.data.spelling import as_float
from corral.errors import CorralError

HEAD_ROWS = 200
MAX_EDGE_ROWS = 30
FIGURE = re.compile(r"[\W_]*\d[\d\W_]*(?:[et][-+]?\d[\d\W]*z?|[ap]m)?|true|false|-?inf")

_MAX_COLUMNS = 500


@dataclass(frozen=True)
class Heading:
    """The column names, the index of the first data row, the text above the header, and notes on them."""

    names: list[str]
    first_data_row: int
    has_header: bool
    titles: list[str]
    notes: list[str]


def empty_file(path: Path) -> CorralError:
    """The error for a file without data."""
    return CorralError(f"A table needs at least one row of data, but {path.name} has none. Export it again.")


def find_heading(
    path: Path, rows: Sequence[Sequence[str]], header: bool | None, expected: Collection[str]
) -> Heading:
    """Read the layout from a file's first rows.

    Titles are the rows above the first one that spans the table. That row is a header if it has words above
    columns of figures, or a name in `expected`. Without a header the columns are "0", "1" and so on.
    """
    width = min(max(map(len, rows), default=0), _MAX_COLUMNS)
    cells = np.array(
        [[fold(cell[:200]) for cell in row[:width]] + [""] * (width - len(row)) for row in rows], object
    )
    if not (filled := cells != "").any():
        raise empty_file(path)
    figure = np.vectorize(lambda cell: bool(FIGURE.fullmatch(cell)), [bool])(cells)
    word = ~figure & ~np.vectorize(MISSING_NUMBER_MARKERS.__contains__, [bool])(cells)

    occupied = np.flatnonzero(filled.any(axis=1))
    body = occupied[min(len(occupied) // 2, MAX_EDGE_ROWS) :]
    populated = np.flatnonzero(filled[body].mean(axis=0) > 0.25)
    of_figures = figure[body].sum(axis=0) > 2 * word[body].sum(axis=0)
    # The first column may lack a name, as a saved index does.
    spans = filled[:, populated[1:]].sum(axis=1) >= 0.75 * (len(populated) - 1)
    spans &= filled.sum(axis=1) >= min(2, max(1, len(populated)))
    spans |= ~filled[:, 0] & filled[:, -1] & (width == 2)
    captions = word[:, of_figures].any(axis=1)

    candidates = occupied[:MAX_EDGE_ROWS].tolist()
    top = [row for row in candidates if spans[row]] or candidates[:1]
    # Of two rows of names, the fuller one names the columns, and the other their groups.
    found = {
        row: len(set(match_columns(expected, rows[row])) - {None})
        for row in candidates
        if word[row].any() or row == top[0]
    }
    best = max(found, key=lambda row: (found[row], spans[row], word[row, of_figures].sum()))
    if header is not False and found[best]:
        return _with_header(rows, best)
    # In a narrow table, details such as "Exported, 2024-01-01" span it too; a blank row sets them apart.
    apart = [row for row in top[1:10] if not filled[row - 1].any() and word[row, populated].all()]
    start = apart[0] if apart and of_figures.any() else top[0]
    if header is None:
        header = bool(captions[start]) or _reads_as_names(cells[start:], word[start:], of_figures)
    if header:
        return _with_header(rows, start)
    names = [str(at) for at in range(Counter(len(rows[row]) for row in top).most_common(1)[0][0])]
    # Rows above may be sparse data, unless they have a word among figures or are the only cell of a line.
    while start and not captions[start - 1] and (len(rows[start - 1]) != 1 or figure[start - 1, 0]):
        start -= 1
    note = "no header, so columns go by position from 0 (--header overrides)"
    return Heading(names, start, False, row_texts(rows[:start]), [note])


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
    notes = []
    for position, cell in enumerate(rows[start]):
        name = tidy(cell) or unnamed(position)
        if name in names:
            name = f"{name} ({position})"
            notes.append(f"a repeated column name is read as {quoted([name])}")
        names[name] = None
    return Heading(list(names), start + 1, True, row_texts(rows[:start]), notes)


def unnamed(position: int) -> str:
    """The name of a column whose header cell is blank; pandas gives it the same one."""
    return f"Unnamed: {position}"


def row_texts(rows: Iterable[Iterable[object]]) -> list[str]:
    """The rows that are not blank, each as one text."""
    return [text for row in rows if (text := tidy(" ".join(map(cell_text, row))))]
