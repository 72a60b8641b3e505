"""One pass over a text file, to learn what DuckDB must be told about it, and the JSON Lines reader."""

import codecs
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from corral.data.sources import FileOptions, Source, connect, duckdb_file, open_bytes, scan, to_frame
from corral.errors import CorralError

_CHUNK_CHARACTERS = 1 << 18
_ESCAPE = re.compile(r'\\[",;|\t]')
_COMMENT = ("//", "#", "```")


@dataclass
class TextFile:
    """What the pass found. `escaped` are some lines with a backslash before a quote or a delimiter."""

    path: Path
    encoding: str
    head: list[str]
    n_lines: int = 0
    last_line: str = ""
    has_blank_lines: bool = False
    has_quotes: bool = False
    has_unpaired_quotes: bool = False  # within a line
    escaped: list[str] = field(default_factory=list)
    is_plain: bool = False  # UTF-8, in its name too, with one kind of line end, as DuckDB needs

    @property
    def is_json(self) -> bool:
        """Whether the text starts as JSON records do."""
        start = "".join(map(_uncommented, self.head[:20]))[:200]
        return "".join(start.split()).startswith(('{"', '[{"', "{}"))

    @contextmanager
    def plain_path(self, edit: Callable[[str], str] | None = None, skip: int = 0) -> Iterator[Path]:
        """The file as DuckDB can read it: itself, or a temporary copy with lines edited and skipped."""
        if self.is_plain and edit is None and skip == 0:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "table")
            with open_text(self.path, self.encoding) as text, copy.open("w", encoding="utf-8") as out:
                out.writelines(map(edit or str, islice(text, skip, None)))
            yield copy


def open_text_file(path: Path, encoding: str | None, usual: str | None = None) -> TextFile:
    """Read as a byte-order mark or `encoding` says; else as UTF-8, or failing that the `usual` encoding."""
    if usual and not encoding:
        with suppress(CorralError):
            return open_text_file(path, "utf-8")
    with open_bytes(path) as file:
        mark = file.read(3)
    utf_16 = mark.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = (
        "utf-16" if utf_16 else "utf-8-sig" if mark == codecs.BOM_UTF8 else encoding or usual or "utf-8"
    )
    try:
        text = _pass_over(path, encoding)
    except LookupError:
        raise CorralError(
            f"There is no text encoding {encoding!r}. Pass --encoding cp1252 or the like."
        ) from None
    except UnicodeError as error:
        raise CorralError(
            f"{path.name} is not {encoding} text ({error}). Save it as UTF-8, or pass --encoding with its "
            "encoding: cp1252 for Western European Windows, gb18030 for Chinese, cp932 for Japanese."
        ) from None
    if "".join(text.head[:1]).count("\0") > 1:
        raise CorralError(
            f"{path.name} is not a table in a known format: its first line has NUL bytes. Save it as CSV, "
            "xlsx or Parquet, or pass --encoding utf-16-le if that is its encoding."
        )
    return text


def _pass_over(path: Path, encoding: str) -> TextFile:
    with open_text(path, encoding) as file:
        text = TextFile(path, encoding, file.readlines(_CHUNK_CHARACTERS) + list(islice(file, 20)))
        chunks = iter(lambda: file.read(_CHUNK_CHARACTERS) + file.readline(), "")
        for chunk in chain(["".join(text.head)], chunks):
            text.n_lines += chunk.count("\n") + (not chunk.endswith("\n"))
            text.last_line = chunk.rstrip().rpartition("\n")[2] or text.last_line
            text.has_blank_lines |= "\n\n" in chunk or chunk.startswith("\n")
            if '"' in chunk and not text.has_unpaired_quotes:
                lines = chunk.replace('\\"', "").split("\n")
                text.has_quotes, text.has_unpaired_quotes = True, any(line.count('"') % 2 for line in lines)
            if "\\" in chunk and len(text.escaped) < 100:
                text.escaped += filter(_ESCAPE.search, chunk.split("\n"))
        is_utf_8 = codecs.lookup(encoding).name == "utf-8" and str(path.resolve()).isprintable()
        text.is_plain = is_utf_8 and file.newlines in ("\n", "\r\n")
    return text


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    """The file's text, unzipped, with any line end as "\\n"."""
    return io.TextIOWrapper(open_bytes(path), encoding)


def _uncommented(line: str) -> str:
    return "\n" if line.lstrip().startswith(_COMMENT) else line


def json_source(text: TextFile) -> Source:
    """JSON Lines, or an array of records, with every value left as text. Lines of comment are skipped."""
    edit = _uncommented if any(_uncommented(line) != line for line in [*text.head, text.last_line]) else None
    with text.plain_path(edit) as path, connect() as connection:
        arguments = {**duckdb_file(path), "records": "true", "sample_size": -1, "maximum_depth": 1}
        names = scan(connection, "read_json", arguments | {"map_inference_threshold": -1}).columns
    _refuse_keys_in_two_cases(names, text)

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        with text.plain_path(edit) as path, connect() as connection:
            arguments = {**duckdb_file(path), "format": "auto", "columns": dict.fromkeys(names, "VARCHAR")}
            for batch in scan(connection, "read_json", arguments).to_arrow_reader(n_rows):
                yield to_frame(batch, names)

    found = FileOptions(text.encoding, ",", True)  # as in a CSV, the decimal mark is a point
    notes = ["skipped the lines of comment"] if edit else []
    return Source(text.path, names, frames, text.n_lines, found, notes=notes)


def _refuse_keys_in_two_cases(names: list[str], text: TextFile) -> None:
    """Given the keys "age" and "Age", DuckDB names the second "Age_1" and then finds no values for it."""
    by_case = {name.lower(): name for name in names}
    for name in names:
        key = name.removesuffix("_1")
        if key != name and by_case.get(key.lower(), key) != key and f'"{name}"' not in "".join(text.head):
            raise CorralError(
                f"JSON keys must keep one spelling, but {text.path.name} has {by_case[key.lower()]!r} and "
                f"{key!r}. Rename one."
            )
