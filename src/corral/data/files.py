"""Reading a table file whole, for training."""

import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from corral.data.cells import cell_text, counted, distinct_texts, fold
from corral.data.delimited import delimited_source
from corral.data.frames import match_columns
from corral.data.headers import unnamed
from corral.data.inference import consensus, guess_kind
from corral.data.limits import check_size
from corral.data.numerals import (
    TRUTH_WORDS,
    decimal_shown,
    has_leading_zeros,
    is_numeric,
    read_numbers,
    refuse_doubtful,
)
from corral.data.sources import FileOptions, Source, empty_file, open_bytes, parquet_source, workbook_source
from corral.data.spelling import Spelling, marker_texts
from corral.data.text_files import json_source, open_text_file
from corral.errors import CorralError

__all__ = ["FileOptions", "Table", "read_table"]

_FRAME_CELLS = 4_000_000
# Under a cap on address space, a thread's stack may be the first thing that does not fit.
_OUT_OF_MEMORY = re.compile("Out of Memory|bad_alloc|Failed to launch worker thread|can't start new thread")
_TOTAL_WORDS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "合计", "总计"}


@dataclass(frozen=True)
class Table:
    """A file's rows. Columns of nothing but numbers are float64; the others are as the file has them.

    Attributes:
        frame: the rows that are not wholly empty.
        decimal: the file's decimal mark, if it shows one. Pass it on to `Schema.infer` and `read_target`.
        has_header: if not, the columns are "0", "1" and so on.
        skipped_rows: how many empty rows were left out.
        notes: plain words on how the file was read, skipped rows included.
    """

    frame: pd.DataFrame
    decimal: str | None
    has_header: bool
    skipped_rows: int
    notes: list[str]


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
        na_values: markers of a gap, such as -200, besides the usual ones.
    """
    path, as_written = Path(path), [str(name) for name in as_written]
    spelling = Spelling(marker_texts(na_values), decimal)
    with reading_errors(path):
        source = open_source(path, options, as_written)
        check_size(source.n_rows, len(source.names))
        frames = list(filled_frames(source, _FRAME_CELLS))
        if not frames:
            raise empty_file(path)
        frame = pd.concat(frames, ignore_index=True)
        del frames
        skipped = max(0, source.n_rows - len(frame))
        notes = [*source.notes, *([f"skipped {counted(skipped, 'empty row')}"] if skipped else [])]
        if label := _totals_label(frame):
            frame = frame.iloc[:-1]
            notes.append(f"skipped the last row, which is labelled {label!r}")
        kept = {source.names[at] for at in match_columns(as_written, source.names) if at is not None}
        columns = {
            name: cells
            for at, (name, cells) in enumerate(frame.items())
            if name != unnamed(at) or not _blank(cells).all()
        }
        del frame
        decimal = _convert_numbers(columns, kept, spelling, source.delimiter)
    notes += ["decimal commas"] if decimal == "," else []
    return Table(pd.DataFrame(columns, copy=False), decimal, source.has_header, skipped, notes)


def open_source(path: Path, options: FileOptions | None, expected: Collection[str]) -> Source:
    """Open a file by its first bytes. `expected` are names that its header should have."""
    if not path.is_file():
        found = (
            "is a folder" if path.is_dir() else "is a pipe or device" if path.exists() else "does not exist"
        )
        raise CorralError(f"A table is read from a file, but {str(path)!r} {found}. Pass the file's path.")
    with open_bytes(path) as file:
        signature = file.read(4)
    if signature == b"PAR1":
        return parquet_source(path)
    options = options or FileOptions()
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):  # xlsx or ods, and xls
        return workbook_source(path, options, expected)
    text = open_text_file(path, options.encoding)
    return json_source(text) if text.is_json else delimited_source(text, options, expected)


def filled_frames(source: Source, n_cells: int) -> Iterator[pd.DataFrame]:
    """The source's frames, of about `n_cells` each, without their wholly empty rows."""
    for frame in source.frames(max(1000, n_cells // max(1, len(source.names)))):
        empty = np.arange(len(frame))
        for _, cells in frame.items():
            empty = empty[_blank(cells if len(empty) == len(frame) else cells.iloc[empty])]
            if len(empty) == 0:
                break
        if len(empty) < len(frame):
            yield frame.drop(index=empty).reset_index(drop=True) if len(empty) else frame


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
        elif isinstance(error, OSError | EOFError | zlib.error | pa.ArrowException) or library in (
            "duckdb",
            "python_calamine",
        ):
            cause = " ".join(str(error).split("Possible")[0].split("Try ")[0].split())[:300]
            message = (
                f"{path.name} cannot be read: {cause!r}. Check that it is a whole table, or export it again."
            )
        else:
            raise
        raise CorralError(message) from error


def _blank(cells: pd.Series) -> np.ndarray:
    if isinstance(cells.dtype, pd.StringDtype):
        return (cells.fillna("").str.strip() == "").to_numpy(bool)
    if cells.dtype.kind != "O":
        return cells.isna().to_numpy()
    index, texts = distinct_texts(cells)
    return np.array([not text.strip() for text in texts])[index]


def _totals_label(frame: pd.DataFrame) -> str | None:
    """The label of a last row of totals, which would otherwise train as one huge example."""
    for _, cells in frame.items():
        if label := cell_text(cells.iloc[-1]).strip():
            is_total = len(frame) > 2 and fold(label).rstrip(":") in _TOTAL_WORDS
            return label if is_total and (cells == cells.iloc[-1]).sum() == 1 else None
    return None


def _convert_numbers(
    columns: dict[str, pd.Series], kept: set[str], spelling: Spelling, delimiter: str | None
) -> str | None:
    """Replace each text column of clean numbers by floats, and return the file's decimal mark."""
    names = [
        name
        for name, cells in columns.items()
        if not is_numeric(cells.dtype) and guess_kind(cells, spelling) == "number"
    ]

    def convert(name: str) -> pd.Series:
        cells = columns[name]
        mark = shown[name] or decimal
        values, unreadable = read_numbers(cells, replace(spelling, decimal=mark))
        first = fold(cell_text(cells.iloc[int(np.argmax(~np.isnan(values)))]))
        is_exact = not np.fmax.reduce(values) >= 2**53  # longer whole numbers may be codes
        if unreadable.any() or first in TRUTH_WORDS or not is_exact or has_leading_zeros(cells, values):
            return cells
        return pd.Series(values, copy=False)

    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow's kernels release the interpreter lock
        marks = pool.map(lambda name: spelling.decimal or decimal_shown(columns[name]), names)
        shown = dict(zip(names, marks, strict=True))
        decimal = consensus(shown.values())
        if decimal is None:
            decimal, doubted = assumed_decimal(delimiter, None)
            for name in names:
                if shown[name] is None:
                    refuse_doubtful(columns[name], doubted)
        names = [name for name in names if name not in kept]
        columns.update(zip(names, pool.map(convert, names), strict=True))
    return decimal
