"""Reading a table file whole, for training."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from corral.data.cells import arrow_text, cell_text, counted, distinct_texts, fold
from corral.data.delimited import delimited_source
from corral.data.edges import WINDOW_ROWS, count_edge_rows
from corral.data.frames import match_columns
from corral.data.headers import MAX_EDGE_ROWS, empty_file, row_texts, unnamed
from corral.data.inference import guess_kind
from corral.data.limits import check_size
from corral.data.numerals import (
    decimal_shown,
    has_leading_zeros,
    is_numeric,
    read_numbers,
    refuse_doubtful,
    table_decimal,
)
from corral.data.sources import FileOptions, Source, open_bytes, parquet_source
from corral.data.spelling import TRUTH_WORDS, Spelling, marker_texts
from corral.data.text_files import json_source, open_text_file
from corral.data.workbooks import workbook_source
from corral.errors import CorralError

__all__ = ["FileLayout", "FileOptions", "Table", "read_table"]

_FRAME_CELLS = 4_000_000
_JUDGED_COLUMNS = 100
# Under a cap on address space, a thread's stack may be the first thing that does not fit.
_OUT_OF_MEMORY = re.compile("Out of Memory|bad_alloc|Failed to launch worker thread|can't start new thread")
_READERS = ("duckdb", "python_calamine", "zipfile", "zlib")
_BARE_NUMBER = r"^(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d)?|NA|NaN|)$"


@dataclass(frozen=True)
class FileLayout:
    """How a file was read: its columns, with `options`, `notes` and `skipped` as in `Source`."""

    columns: list[str]
    options: FileOptions
    notes: list[str]
    skipped: list[str]


@dataclass(frozen=True)
class Table:
    """A file's rows of data. Columns of nothing but numbers are float64; the others are as the file has them.

    `decimal` is the file's decimal mark, if it shows one. Pass it on to `Schema.infer` and `read_target`.
    """

    frame: pd.DataFrame
    decimal: str | None
    layout: FileLayout


def read_table(
    path: str | os.PathLike[str],
    options: FileOptions | None = None,
    *,
    as_written: Iterable[str] = (),
    decimal: str | None = None,
    na_values: object = (),
) -> Table:
    """Read CSV, TSV, a workbook, Parquet or JSON Lines, plain or gzipped. The content decides the format.

    Args:
        path: the file.
        options: the encoding, delimiter, header and sheet, where the file does not show them.
        as_written: columns whose spelling matters, and which are not converted: targets, groups, and those
            declared categorical or dropped. Their names also help to find the header.
        decimal: "." or ",", for a file whose numbers could be read either way.
        na_values: markers of a missing value, such as -200, besides the usual ones.
    """
    path, as_written = Path(path), [str(name) for name in as_written]
    spelling = Spelling(marker_texts(na_values), decimal)
    with reading_errors(path):
        source = open_source(path, options, [name for name in as_written if not name.isdigit()])
        check_size(source.n_rows, len(source.names))
        frames = list(data_frames(source, max(1000, _FRAME_CELLS // max(1, len(source.names)))))
        frame = frames[0] if len(frames) == 1 else pd.concat(frames)
        del frames
        frame.index = pd.RangeIndex(len(frame))
        kept = {source.names[at] for at in match_columns(as_written, source.names) if at is not None}
        columns = {
            name: cells
            for at, (name, cells) in enumerate(frame.items())
            if name != unnamed(at) or not _blank(cells).all()
        }
        del frame
        decimal = _convert_numbers(columns, kept, spelling, source.options.delimiter)
    notes = [*source.notes, "decimal commas"] if decimal == "," else source.notes
    layout = FileLayout(list(columns), source.options, notes, source.skipped)
    return Table(pd.DataFrame(columns, copy=len(columns) > 1000), decimal, layout)


def open_source(
    path: Path, options: FileOptions | None, expected: Collection[str], usual: FileOptions | None = None
) -> Source:
    """Open a file by its first bytes.

    `expected` are names that its header should have. The `usual` options hold unless it shows otherwise.
    """
    if not path.is_file():
        found = (
            "is a folder" if path.is_dir() else "is a pipe or device" if path.exists() else "does not exist"
        )
        raise CorralError(f"A table is read from a file, but {str(path)!r} {found}. Pass the file's path.")
    with open_bytes(path) as file:
        signature = file.read(4)
    if signature == b"PAR1":
        return parquet_source(path)
    options, usual = options or FileOptions(), usual or FileOptions()
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):  # xlsx or ods, and xls
        return workbook_source(path, options, usual.sheet, expected)
    text = open_text_file(path, options.encoding, usual.encoding)
    return json_source(text) if text.is_json else delimited_source(text, options, usual.delimiter, expected)


def data_frames(source: Source, n_rows: int) -> Iterator[pd.DataFrame]:
    """The rows of data, indexed by their number from 1 below the header. The source notes what is skipped."""
    frames = _filled_frames(source, n_rows, source.notes)
    frame: pd.DataFrame = next(frames, pd.DataFrame())
    if len(frame) == 0:
        raise empty_file(source.path)
    short, is_first = [], True
    for following in chain(frames, [None]):
        if following is not None and min(len(frame), len(following)) < MAX_EDGE_ROWS * 3:
            frame = pd.concat([frame, following])  # an edge is judged by the rows next to it
            continue
        if source.heading:
            frame = _without_edges(source, frame, n_rows, is_first, following is None)
        if source.is_padded:
            last = max((at for at, name in enumerate(source.names) if name != unnamed(at)), default=0)
            short += frame.index[frame.iloc[:, last].isna()].tolist()
        yield frame
        frame, is_first = following, False
    if short:
        source.notes.append(
            f"took the last cells as missing in {counted(len(short), 'short row')}, first in row {short[0]:,}"
        )


def _filled_frames(source: Source, n_rows: int, notes: list[str]) -> Iterator[pd.DataFrame]:
    n_empty, first = 0, 1
    if source.heading and not source.options.header:
        first += source.heading.first_data_row
    for frame in source.frames(n_rows):
        frame.index, first = pd.RangeIndex(first, first + len(frame)), first + len(frame)
        empty = frame.index[_blank(frame.iloc[:, 0])]
        for at in range(1, frame.shape[1]):
            if len(empty) == 0:
                break
            empty = empty[_blank(frame.iloc[:, at].loc[empty])]
        n_empty += len(empty)
        if len(empty) < len(frame):
            yield frame.drop(index=empty) if len(empty) else frame
    if n_empty:
        notes.append(f"skipped {counted(n_empty, 'empty row')}")


def _without_edges(
    source: Source, frame: pd.DataFrame, n_rows: int, is_first: bool, is_last: bool
) -> pd.DataFrame:
    """The frame without notes and totals at the ends that it shares with the table."""
    judged = frame.iloc[:, :_JUDGED_COLUMNS]
    is_whole = is_first and is_last and len(frame) <= WINDOW_ROWS
    whole = None if is_whole else partial(_filled_frames, source, n_rows, [])
    end = len(frame) - (count_edge_rows(judged.iloc[::-1].iloc[:WINDOW_ROWS], whole) if is_last else 0)
    start = count_edge_rows(judged.iloc[: min(end, WINDOW_ROWS)], whole) if is_first else 0
    source.skip(row_texts(judged.iloc[:start].to_numpy()), "at the top that held no data")
    source.skip(row_texts(judged.iloc[end:].to_numpy()), "of totals or notes below the table")
    frame = frame.iloc[start:end] if end - start < len(frame) else frame
    return frame.infer_objects() if source.options.sheet else frame


def may_be_lists(columns: Iterable[pd.Series], delimiter: str | None) -> bool:
    """Whether a comma-separated file shows decimal commas in one column only, where 3,1 may be a list."""
    if delimiter != ",":
        return False
    with_commas = [cells for cells in columns if decimal_shown(cells) == ","]
    return len(with_commas) == 1 and not pc.any(pc.match_substring(arrow_text(with_commas[0]), ".")).as_py()


def assumed_decimal(delimiter: str | None, trained: str | None) -> tuple[str | None, str]:
    """For a file that does not show its decimal mark: the mark to assume, and the marks to refuse in 1,234.

    Commas between cells go with decimal points, and semicolons mostly with decimal commas.
    """
    if delimiter == ",":
        return (",", ".") if trained == "," else (".", "")
    if delimiter == ";" and trained != ",":
        return trained, "," if trained else ".,"
    return trained, "" if trained else ","


@contextmanager
def reading_errors(path: Path) -> Iterator[None]:
    """Turn what the readers raise for a bad file into one message."""
    try:
        yield
    except CorralError:
        raise
    except Exception as error:
        library = type(error).__module__.lstrip("_").split(".")[0]
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            message = (
                f"Memory ran out while reading {path.name}. Use a sample of the rows, or allow more memory."
            )
        elif isinstance(error, OSError | EOFError | pa.ArrowException) or library in _READERS:
            cause = re.sub(r"(?s)(Original Line: [^\n]{0,60})[^\n]*|(Possible|Try ).*", r"\1", str(error))
            cause = " ".join(cause.split())[:300]
            message = (
                f"{path.name} cannot be read: {cause!r}. Check that it is a whole table, or export it again."
            )
        else:
            raise
        raise CorralError(message) from error


def _blank(cells: pd.Series) -> np.ndarray:
    if isinstance(cells.dtype, pd.StringDtype):
        return (cells.fillna("").str.strip("\x1a \t\r\n\u00a0\u3000") == "").to_numpy(bool)
    if cells.dtype.kind != "O":
        return cells.isna().to_numpy()
    index, texts = distinct_texts(cells)
    return np.array([not text.strip() for text in texts])[index]


def _convert_numbers(
    columns: dict[str, pd.Series], kept: set[str], spelling: Spelling, delimiter: str | None
) -> str | None:
    """Replace each text column of clean numbers by floats, and return the file's decimal mark."""
    written = {name: cells for name, cells in columns.items() if not is_numeric(cells.dtype)}
    groups = _pop_bare_numbers(written, kept) if len(written.keys() - kept) > 1000 else {}
    groups |= {(name,): cells for name, cells in written.items() if guess_kind(cells, spelling) == "number"}
    decimal, doubted = spelling.decimal or table_decimal(groups.values()), ""
    if decimal is None:
        decimal, doubted = assumed_decimal(delimiter, None)
    elif decimal == "," and not spelling.decimal and may_be_lists(groups.values(), delimiter):
        decimal, doubted = ".", ".,"

    def convert(names: tuple[str, ...]) -> dict[str, np.ndarray]:
        cells = groups[names]
        if (mark := spelling.decimal or decimal_shown(cells)) is None:
            refuse_doubtful(cells, doubted)
        if names[0] in kept:
            return {}
        values, unreadable = read_numbers(cells, replace(spelling, decimal=mark or decimal))
        first = fold(cell_text(cells.iloc[int(np.argmax(~np.isnan(values)))]))
        is_exact = not np.fmax.reduce(values) >= 2**53  # longer whole numbers may be codes
        if unreadable.any() or first in TRUTH_WORDS or not is_exact or has_leading_zeros(cells, values):
            return {}
        return dict(zip(names, values.reshape(len(names), -1), strict=True))

    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow's kernels release the interpreter lock
        for converted in pool.map(convert, groups):
            columns.update(converted)
    return decimal


def _pop_bare_numbers(columns: dict[str, pd.Series], kept: set[str]) -> dict[tuple[str, ...], pd.Series]:
    """The columns of plain numbers, end to end. A wide table reads them as one, as each call has a cost."""
    names = np.array([name for name in columns if name not in kept], object)
    text = pa.chunked_array([arrow_text(columns[name]) for name in names]).combine_chunks()
    matches = pc.match_substring_regex(text, _BARE_NUMBER).fill_null(True).to_numpy(zero_copy_only=False)
    if not (is_bare := matches.reshape(len(names), -1).all(axis=1)).any():
        return {}
    for name in names[is_bare]:
        del columns[name]
    cells = pd.arrays.ArrowStringArray(text.filter(is_bare.repeat(len(text) // len(names))))
    return {tuple(names[is_bare]): pd.Series(cells, name=names[is_bare][0])}
