"""An opened table file of any format, the calls to DuckDB, and the Parquet reader."""

import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from corral.data.cells import counted
from corral.data.headers import Heading

_TEXT = pd.StringDtype("pyarrow")
# Whole numbers stay whole beside missing values, and text stays in Arrow's buffers.
_DTYPES = {
    pa.string(): _TEXT,
    pa.large_string(): _TEXT,
    pa.int64(): pd.Int64Dtype(),
    pa.uint64(): pd.UInt64Dtype(),
}


@dataclass(frozen=True)
class FileOptions:
    """How to read a file. None leaves it to what the file shows."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclass
class Source:
    """A file's columns, and its rows in frames of a given length, with cells as the file has them.

    Attributes:
        n_rows: an upper bound.
        options: those with which the file is read, whether given or found.
        heading: the rows above the data, in formats that people lay out by hand.
        is_padded: whether a null marks the end of a short row.
        notes: plain words on how the file is read. They quote no cell, so they may be saved with a model.
        skipped: the text of the rows that are not data.
    """

    path: Path
    names: list[str]
    frames: Callable[[int], Iterator[pd.DataFrame]]
    n_rows: int
    options: FileOptions
    heading: Heading | None = None
    is_padded: bool = False
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.heading:
            self.notes += self.heading.notes
            self.skip(self.heading.titles, "above the table")

    def skip(self, rows: list[str], where: str) -> None:
        """Record rows that are not data."""
        if rows:
            self.notes.append(f"skipped {counted(len(rows), 'row')} {where}")
            self.skipped += rows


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

    @contextmanager
    def opened() -> Iterator[Any]:
        with open_bytes(path) as file:
            seekable = io.BytesIO(file.read()) if is_gzipped(path) else file
            yield pq.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)

    with opened() as file:
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        n_rows = file.metadata.num_rows

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        with opened() as file:
            for batch in file.iter_batches(n_rows):
                yield to_frame(batch.select(stored), stored)

    return Source(path, stored, frames, n_rows, FileOptions(header=True))
