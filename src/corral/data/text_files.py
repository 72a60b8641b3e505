"""A text file's first lines and line count, and the JSON Lines reader."""

import codecs
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from corral.data.sources import Source, connect, duckdb_file, open_bytes, scan, to_frame
from corral.errors import CorralError

_CHUNK_CHARACTERS = 1 << 18
_BEFORE_BLANK_LINE = re.compile(r"\n(?=\n)")


@dataclass(frozen=True)
class TextFile:
    """What one pass over a text file found. DuckDB drops blank lines unseen, so they are counted here."""

    path: Path
    encoding: str
    head: list[str]
    n_lines: int
    n_blank_lines: int
    has_quotes: bool
    is_plain: bool  # UTF-8 with one kind of line end, as DuckDB needs

    @property
    def is_json(self) -> bool:
        """Whether the text starts as JSON records do."""
        return "".join("".join(self.head[:20])[:200].split()).startswith(('{"', '[{"', "{}"))

    @contextmanager
    def plain_path(self, edit: Callable[[str], str] | None = None, skip: int = 0) -> Iterator[Path]:
        """The file as DuckDB can read it: itself, or a temporary copy with lines edited and skipped."""
        if self.is_plain and edit is None and skip == 0:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, self.path.name)
            with _open_text(self.path, self.encoding) as text, copy.open("w", encoding="utf-8") as out:
                out.writelines(map(edit or str, islice(text, skip, None)))
            yield copy


def open_text_file(path: Path, encoding: str | None) -> TextFile:
    """Pass over the file once. It is UTF-8 unless a byte-order mark or `encoding` says otherwise."""
    with open_bytes(path) as file:
        mark = file.read(3)
    utf_16 = mark.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if utf_16 else "utf-8-sig" if mark == codecs.BOM_UTF8 else encoding or "utf-8"
    n_lines, n_blank_lines, has_quotes, last = 0, 0, False, "\n"
    try:
        with _open_text(path, encoding) as text:
            head = text.readlines(_CHUNK_CHARACTERS) + list(islice(text, 20))
            for chunk in chain(head, iter(partial(text.read, _CHUNK_CHARACTERS), "")):
                n_lines += chunk.count("\n")
                n_blank_lines += len(_BEFORE_BLANK_LINE.findall(chunk)) + (last == chunk[0] == "\n")
                has_quotes, last = has_quotes or '"' in chunk, chunk[-1]
            is_plain = codecs.lookup(encoding).name == "utf-8" and text.newlines in ("\n", "\r\n")
    except LookupError:
        raise CorralError(
            f"There is no text encoding {encoding!r}. Pass --encoding cp1252 or the like."
        ) from None
    except UnicodeError as error:
        raise CorralError(
            f"{path.name} is not {encoding} text ({error}). Save it as UTF-8, or pass --encoding with its "
            "encoding: cp1252 for Western European Windows, gb18030 for Chinese, cp932 for Japanese."
        ) from None
    if "".join(head[:1]).count("\0") > 1:
        raise CorralError(
            f"{path.name} is not a table in a known format: its first line has NUL bytes. Save it as CSV, "
            "xlsx or Parquet, or pass --encoding utf-16-le if that is its encoding."
        )
    return TextFile(path, encoding, head, n_lines + (last != "\n"), n_blank_lines, has_quotes, is_plain)


def _open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), encoding)


def json_source(text: TextFile) -> Source:
    """JSON Lines, or an array of records, with every value left as text."""
    with text.plain_path() as path, connect() as connection:
        arguments = {**duckdb_file(path), "records": "true", "sample_size": -1, "maximum_depth": 1}
        names = scan(connection, "read_json", arguments | {"map_inference_threshold": -1}).columns
    _refuse_keys_in_two_cases(names, text)
    is_array = "".join(text.head).lstrip().startswith("[")

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        n_read = 0
        with text.plain_path() as path, connect() as connection:
            arguments = {**duckdb_file(path), "format": "auto", "columns": dict.fromkeys(names, "VARCHAR")}
            for batch in scan(connection, "read_json", arguments).to_arrow_reader(n_rows):
                n_read += len(batch)
                yield to_frame(batch, names)
        if is_array or text.head[0].strip() == "{":  # records that span lines
            source.n_rows = n_read

    source = Source(names, frames, text.n_lines, delimiter=",")  # as in a CSV, the decimal mark is a point
    return source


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
