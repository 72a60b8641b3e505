"""Delimited text, parsed by DuckDB with every cell left as text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from corral.data.cells import quoted
from corral.data.frames import match_columns
from corral.data.headers import HEAD_ROWS, find_heading
from corral.data.limits import check_size
from corral.data.sources import FileOptions, Source, connect, duckdb_file, scan, to_frame
from corral.data.spelling import as_float
from corral.data.text_files import TextFile, open_text
from corral.errors import CorralError

# In order of preference: a comma turns up inside cells more often than the others do.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_SPELLED_OUT = {"\\t": "\t", "tab": "\t", "space": " "}
_BLANK_LINE = "\x1e\x1f"  # stands in for one, which DuckDB would drop uncounted
_MAX_ROW_BYTES = 30_000_000


def _squeeze(line: str) -> str:
    return " ".join(line.split()) + "\n"


def _split(
    lines: Iterable[str], delimiter: str, limit: int | None = HEAD_ROWS, **dialect: Any
) -> Iterator[tuple[list[str], int]]:
    """The first rows, each with the number of lines read so far."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
    source = map(_squeeze, lines) if delimiter == " " else lines
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, **dialect)
    try:
        for row in islice(reader, limit):
            yield row, reader.line_num
    except csv.Error:  # DuckDB will read the row or name its line
        return


def _choose_delimiter(lines: list[str], usual: str | None, expected: Collection[str]) -> str:
    """The `usual` delimiter if it finds the expected columns, and else the one that splits most rows alike.

    DuckDB's own sniffer splits at decimal commas, and takes all rows above a ragged one for a title.
    """

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row) for row, _ in _split(lines, delimiter) if "".join(row).strip())
        best = max((count for width, count in widths.items() if width > 1), default=0)
        return best / widths.total() if best > widths.total() / 4 else 0

    if usual and any(set(match_columns(expected, row)) - {None} for row, _ in _split(lines[:1], usual)):
        return usual
    best = max([usual, *_DELIMITERS] if usual else _DELIMITERS, key=agreement)
    if agreement(best):
        return best
    words = " ".join(lines[:HEAD_ROWS]).split()
    n_numbers = sum(as_float(word) is not None for word in words)
    return " " if agreement(" ") > 0.9 and n_numbers > 0.6 * len(words) else ","


def _choose_escape(lines: list[str], delimiter: str, width: int) -> str | None:
    """A backslash, if as an escape it gives more of these lines the table's width. It may end a path."""

    def n_fitting(escape: str | None) -> int:
        rows = (row for line in lines for row, _ in _split([line], delimiter, escapechar=escape, strict=True))
        return sum(len(row) == width for row in rows)

    return max([None, "\\"], key=n_fitting)


def delimited_source(
    text: TextFile, options: FileOptions, usual: str | None, expected: Collection[str]
) -> Source:
    """A delimited file. A space as the delimiter stands for any run of spaces."""
    delimiter = _SPELLED_OUT.get(options.delimiter or "", options.delimiter)
    delimiter = delimiter or _choose_delimiter(text.head, usual, expected)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise CorralError(
            f"A delimiter is one character, but got {delimiter!r}. Pass --delimiter ';' or the like."
        )
    widths = Counter(len(row) for row, _ in _split(text.head, delimiter) if row) if text.escaped else {}
    escape = _choose_escape(text.escaped[:100], delimiter, max(widths, key=lambda n: widths[n], default=0))
    split = list(_split(text.head, delimiter, escapechar=escape))
    rows = [row for row, _ in split]
    check_size(0, width := max(map(len, rows), default=0))
    heading = find_heading(text.path, rows, options.header, expected)
    names, start = heading.names, heading.first_data_row
    n_skipped = split[start - 1][1] if start else 0
    n_lines = text.n_lines - n_skipped
    # Lenient mode would let an open quote swallow rows, so it is for files whose rows are one line each.
    is_strict = text.has_unpaired_quotes
    arguments = {
        "auto_detect": False,
        "header": False,
        "delim": delimiter,
        "quote": '"',
        "escape": escape or '"',
        "strict_mode": is_strict,
        "columns": {str(at): "VARCHAR" for at in range(width + 2)},  # a long row fills the spare ones
        "null_padding": True,
        "nullstr": [_BLANK_LINE, "\\N"] if escape else _BLANK_LINE,
        "parallel": not text.has_quotes,  # DuckDB cannot pad in parallel past a quoted line break
        "max_line_size": _MAX_ROW_BYTES,
        "buffer_size": _MAX_ROW_BYTES + 2_000_000,
    }

    def edit(line: str) -> str:
        line = _squeeze(line) if delimiter == " " else line
        return _BLANK_LINE + line if line == "\n" else line

    def batches(n_rows: int) -> Iterator[pa.RecordBatch]:
        if width > 1000 and n_lines * width < 10**7 and not is_strict:
            # DuckDB would take ten seconds to set up 50,000 columns.
            with open_text(text.path, text.encoding) as file:
                body = [
                    row
                    for row, _ in _split(islice(file, n_skipped, None), delimiter, None, escapechar=escape)
                ]
            columns = islice(zip_longest([None] * (width + 2), *body), width + 2)
            yield pa.record_batch([pa.array(cells[1:], pa.string()) for cells in columns], [""] * (width + 2))
            return
        # A title may have quotes that are no CSV, and from which DuckDB's `skip` would not recover.
        needs_copy = delimiter == " " or text.has_blank_lines or n_skipped > heading.has_header
        with text.plain_path(*((edit, n_skipped) if needs_copy else ())) as path, connect() as connection:
            file_arguments = duckdb_file(path) | {"skip": 0 if needs_copy else start}
            yield from scan(connection, "read_csv", file_arguments | arguments).to_arrow_reader(n_rows)

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        n_read, n_breaks, ends_short = 0, 0, False
        for batch in batches(n_rows):
            _refuse_surplus(batch, len(names), text.path, n_read)
            columns = batch.columns[: len(names)]
            if is_strict:
                n_breaks += sum(pc.sum(pc.count_substring(cells, "\n")).as_py() or 0 for cells in columns)
                columns = [pc.replace_substring(cells, _BLANK_LINE, "") for cells in columns]
            n_read, ends_short = n_read + len(batch), columns[-1][-1:].null_count > 0
            yield to_frame(pa.record_batch(columns, names), names)
        ends_open = is_strict and ends_short and re.search(f'{re.escape(delimiter)}"[^"]*$', text.last_line)
        if n_read + n_breaks < n_lines or (ends_open and text.last_line.count('"') % 2):
            raise CorralError(
                f"Every quote must be closed, but {text.path.name} has one that is not, in or before data "
                f"row {n_read:,}. Close or remove it."
            )

    found = FileOptions(text.encoding, delimiter, heading.has_header)
    source = Source(text.path, names, frames, n_lines, found, heading, is_padded=escape is None)
    if delimiter != ",":
        source.notes.append(f"separated by {(_DELIMITERS | {' ': 'spaces'}).get(delimiter, repr(delimiter))}")
    return source


def _refuse_surplus(batch: pa.RecordBatch, width: int, path: Path, n_before: int) -> None:
    """A row with too many cells would put values under the wrong names. More may follow the last spare."""
    suspect = batch.columns[-1].is_valid()
    for spare in batch.columns[width:]:
        suspect = pc.or_(suspect, pc.not_equal(pc.utf8_trim_whitespace(spare), "").fill_null(False))
    for row in pc.indices_nonzero(suspect).to_pylist():
        cells = [cell for column in batch.columns if (cell := column[row].as_py()) is not None]
        if "".join(cells).strip():
            more = " or more" if len(cells) == batch.num_columns else ""
            raise CorralError(
                f"Every row of {path.name} needs {width} cells, but data row {n_before + row + 1:,} has "
                f"{len(cells)}{more}: {quoted(cells)}. Correct or remove that row, and put quotes around any "
                "cell that holds the delimiter; or pass --delimiter if the file uses another."
            )
