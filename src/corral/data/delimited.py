"""Delimited text, parsed by DuckDB with every cell left as text."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from corral.data.cells import counted, quoted
from corral.data.headers import HEAD_ROWS, find_heading, unnamed
from corral.data.limits import check_size
from corral.data.sources import FileOptions, Source, connect, duckdb_file, empty_file, scan, to_frame
from corral.data.spelling import as_float
from corral.data.text_files import TextFile
from corral.errors import CorralError

# In order of preference: a comma turns up inside cells more often than the others do.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_SPELLED_OUT = {"\\t": "\t", "tab": "\t", "space": " "}
_NEVER_A_CELL = "\x1e\x1f"


def _squeeze(line: str) -> str:
    return " ".join(line.split()) + "\n"


def _split(lines: list[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """The first rows, each with the number of lines read so far."""
    reader = csv.reader(
        map(_squeeze, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
    try:
        for row in islice(reader, HEAD_ROWS):
            yield row, reader.line_num
    except csv.Error:  # a huge cell or an open quote: DuckDB will read it or name its line
        return


def _choose_delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most rows alike.

    DuckDB's own sniffer splits at decimal commas, and takes all rows above a ragged one for a title.
    """

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row) for row, _ in _split(lines, delimiter) if "".join(row).strip())
        best = max((count for width, count in widths.items() if width > 1), default=0)
        return best / widths.total() if best > widths.total() / 4 else 0

    best = max(_DELIMITERS, key=agreement)
    if agreement(best):
        return best
    words = " ".join(lines[:HEAD_ROWS]).split()
    aligned_numbers = agreement(" ") > 0.9 and sum(as_float(word) is not None for word in words) > 0.6 * len(
        words
    )
    return " " if aligned_numbers else ","


def delimited_source(text: TextFile, options: FileOptions, expected: Collection[str]) -> Source:
    """A delimited file. A space as the delimiter stands for any run of spaces."""
    delimiter = _SPELLED_OUT.get(options.delimiter or "", options.delimiter) or _choose_delimiter(text.head)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise CorralError(
            f"A delimiter is one character, but got {delimiter!r}. Pass --delimiter ';' or the like."
        )
    split = list(_split(text.head, delimiter))
    rows = [row for row, _ in split]
    if not any(cell.strip() for row in rows for cell in row):
        raise empty_file(text.path)
    check_size(0, max(map(len, rows)))
    heading = find_heading(rows, options.header, expected)
    names, start = heading.names, heading.first_data_row
    skipped_lines = split[start - 1][1] if start else 0
    n_required = 1 + max((at for at, name in enumerate(names) if name != unnamed(at)), default=0)
    # A title may have quotes that are no CSV, and from which DuckDB's `skip` would not recover.
    needs_copy = delimiter == " " or any(
        '"' in line for line in text.head[: skipped_lines - heading.has_header]
    )
    edit = (_squeeze if delimiter == " " else str) if needs_copy else None
    arguments = {
        "auto_detect": False,
        "header": False,
        "skip": 0 if needs_copy else start,
        "delim": delimiter,
        "quote": '"',
        "escape": '"',
        # With spare columns and padding, a short row ends in nulls and a long one fills a spare.
        "columns": {str(at): "VARCHAR" for at in range(max(map(len, rows)) + 1)},
        "null_padding": True,
        "nullstr": _NEVER_A_CELL,
        "parallel": not text.has_quotes,  # DuckDB cannot pad in parallel past a quoted line break
    }

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        n_read = 0
        with text.plain_path(edit, skipped_lines if needs_copy else 0) as path, connect() as connection:
            for batch in scan(connection, "read_csv", duckdb_file(path) | arguments).to_arrow_reader(n_rows):
                _refuse_ragged(batch, len(names), n_required, text.path, n_read)
                n_read += len(batch)
                if text.has_quotes:
                    source.n_rows -= sum(map(_count_line_breaks, batch.columns))
                yield to_frame(batch.select(range(len(names))), names)
        if (n_lost := source.n_rows - n_read - text.n_blank_lines) > 0:
            raise CorralError(
                f"Every quote must be closed, but {counted(n_lost, 'line')} of {text.path.name} could not be "
                f"read after data row {n_read:,}. Close or remove the quote there."
            )

    notes = (
        []
        if delimiter == ","
        else [f"separated by {(_DELIMITERS | {' ': 'spaces'}).get(delimiter, repr(delimiter))}"]
    )
    n_rows = text.n_lines - skipped_lines
    source = Source(names, frames, n_rows, heading.has_header, delimiter, notes + heading.notes)
    return source


def _count_line_breaks(cells: pa.Array) -> int:
    characters = cells.buffers()[2]
    if characters is None or not np.any(np.frombuffer(characters, np.uint8) == ord("\n")):
        return 0
    return pc.sum(pc.count_substring(cells, "\n")).as_py() or 0


def _refuse_ragged(batch: pa.RecordBatch, width: int, n_required: int, path: Path, n_before: int) -> None:
    """A row with too few or too many cells would put values under the wrong names."""
    suspect = batch.column(n_required - 1).is_null()
    for spare in batch.columns[width:]:
        suspect = pc.or_(suspect, pc.not_equal(pc.utf8_trim_whitespace(spare), "").fill_null(False))
    for row in pc.indices_nonzero(suspect).to_pylist():
        cells = [cell for column in batch.columns if (cell := column[row].as_py()) is not None]
        if "".join(cells).strip("\x1a \t\u00a0"):
            raise CorralError(
                f"Every row of {path.name} needs {width} cells, but data row {n_before + row + 1:,} has "
                f"{len(cells)}: {quoted(cells)}. Correct or remove that row, and put quotes around any cell "
                "that holds the delimiter; or pass --delimiter if the file uses another."
            )
