"""An opened table file of any format, and the library calls that read the formats."""

import gzip
import io
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from corral.data.cells import cell_text, quoted, tidy
from corral.data.headers import HEAD_ROWS, find_heading
from corral.errors import CorralError

_TEXT = pd.StringDtype("pyarrow")
# Whole numbers stay whole beside gaps, and text stays in Arrow's buffers.
_DTYPES = {
    pa.string(): _TEXT,
    pa.large_string(): _TEXT,
    pa.int64(): pd.Int64Dtype(),
    pa.uint64(): pd.UInt64Dtype(),
}


@dataclass(frozen=True)
class FileOptions:
    """What the user says about a file. None leaves it to what the file shows."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclass
class Source:
    """A file's columns, and its rows in frames of a given length, with cells as the file has them.

    `n_rows` counts empty rows too. It is an upper bound until `frames` has been read to the end.
    """

    names: list[str]
    frames: Callable[[int], Iterator[pd.DataFrame]]
    n_rows: int
    has_header: bool = True
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)


def is_gzipped(path: Path) -> bool:
    """Whether the content is gzip, whatever the name says."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, unzipped."""
    return gzip.open(path) if is_gzipped(path) else path.open("rb")  # type: ignore[return-value]


def to_frame(batch: pa.RecordBatch, names: list[str]) -> pd.DataFrame:
    """An Arrow batch as a pandas frame under the given names."""
    return batch.rename_columns(names).to_pandas(types_mapper=_DTYPES.get, ignore_metadata=True)


def connect() -> AbstractContextManager[Any]:
    """A DuckDB connection that fetches nothing, prints nothing and leaves no files."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline, "temp_directory": ""})
    connection.sql("SET enable_progress_bar = false")
    return connection


def duckdb_file(path: Path) -> dict[str, Any]:
    """Arguments that make DuckDB take a path as one local file: not a pattern, an address or a partition."""
    compression = "gzip" if is_gzipped(path) else "uncompressed"
    return {"path": escape(str(path.resolve())), "compression": compression, "hive_partitioning": False}


def scan(connection: Any, function: str, arguments: dict[str, Any]) -> Any:
    """Run one of DuckDB's file readers."""
    named = "".join(f", {name} = ${name}" for name in arguments if name != "path")
    return connection.sql(f"FROM {function}($path{named})", params=arguments)


def parquet_source(path: Path) -> Source:
    """A Parquet file, without the index that pandas may have saved in it."""
    import pyarrow.parquet as pq

    def open_file() -> Any:
        return pq.ParquetFile(_seekable(path), buffer_size=1 << 20, pre_buffer=False)

    with open_file() as file:
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        n_rows = file.metadata.num_rows

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        with open_file() as file:
            for batch in file.iter_batches(n_rows):
                yield to_frame(batch.select(stored), stored)

    return Source(stored, frames, n_rows)


def workbook_source(path: Path, options: FileOptions, expected: Collection[str]) -> Source:
    """One sheet of a workbook: the one asked for, or else the one with the most cells."""
    from python_calamine import CalamineWorkbook

    with open_bytes(path) as file, CalamineWorkbook.from_filelike(file) as workbook:
        titles = workbook.sheet_names
        if options.sheet is not None and options.sheet not in titles:
            raise CorralError(
                f"{path.name} has no sheet {options.sheet!r}. Pass --sheet with one of {quoted(titles)}."
            )
        sheets = [
            workbook.get_sheet_by_name(title, load_merged_cells=False)
            for title in titles
            if options.sheet in (None, title)
        ]
        if not sheets:
            raise empty_file(path)
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
        rows = sheet.to_python()
    head = [[cell_text(cell) for cell in row] for row in rows[:HEAD_ROWS]]
    if not any(tidy(cell) for row in head for cell in row):
        raise empty_file(path)
    heading = find_heading(head, options.header, expected)
    body = rows[heading.first_data_row :]

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        for start in range(0, len(body), n_rows):
            frame = pd.DataFrame(body[start : start + n_rows], columns=heading.names, dtype=object)
            yield frame.where(frame != "", None).infer_objects()

    several = sum(sheet.height > 0 for sheet in sheets) > 1
    notes = [f"read the largest sheet, {sheet.name!r} (--sheet chooses another)"] if several else []
    return Source(heading.names, frames, len(body), heading.has_header, notes=notes + heading.notes)


def empty_file(path: Path) -> CorralError:
    """The error for a file without data."""
    return CorralError(f"A table needs at least one row of data, but {path.name} has none. Export it again.")


def _seekable(path: Path) -> Path | IO[bytes]:
    if not is_gzipped(path):
        return path
    with open_bytes(path) as file:
        return io.BytesIO(file.read())
