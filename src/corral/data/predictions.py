"""Writing predictions in the format that their path names. No spreadsheet runs their text as a formula."""

import codecs
import gzip
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from corral.data.atomic import PathLike, check_writable, replacing_file
from corral.data.cells import distinct_texts, fold, quoted
from corral.data.files import FileOptions, open_source, reading_errors
from corral.errors import CorralError

STANDARD_OUTPUT = "-"
ROW_COLUMN = "input_row"

_OUR_PREFIXES = ("predicted_", "probability_")
_UNWRITTEN = re.compile(r"\.(xlsx?|ods|json|feather|arrow|np[yz]|pkl|h5|zip|bz2|xz|zst)")
_FORMULA = r"^[\t\r]|^[\s\x{a0}\x{feff}]*[-=+@＝＋－＠]"
_NUMBER = r"^ *[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%? *$"
# A spreadsheet set to semicolons or tabs starts a new cell there, quotes or not.
_INNER_FORMULA = r'([;\t\r\n]["\s]*)([=@]|[-+][^;\t\r\n]*[(|!])'


def check_predictions_path(
    path: PathLike, *, inputs: Iterable[PathLike] = (), keep: Collection[str] = ()
) -> None:
    """Refuse an unwritable path or format, an input file, and any existing file but earlier predictions.

    Earlier predictions have a `predicted_` column, and no columns but Corral's and those in `keep`.
    """
    target = Path(path)
    if str(path) == STANDARD_OUTPUT:
        return
    if _UNWRITTEN.fullmatch(_format(target)):
        raise CorralError(
            f"Predictions are written as .csv, .tsv, .jsonl or .parquet, plain or with .gz, but "
            f"{str(path)!r} names another format. Choose one of those."
        )
    check_writable(target)
    if not target.exists():
        return
    if any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise CorralError(
            f"Predictions never replace their input, but {str(path)!r} is it. Choose another --out."
        )
    if not target.is_file():
        raise CorralError(f"Predictions go in a file, but {str(path)!r} is not one. Pass --out FILE.csv.")
    names: list[str] = []
    with suppress(CorralError), reading_errors(target):
        source = open_source(target, FileOptions(header=True), [])
        names = [*source.skipped, *source.names]
    kept = {fold(name).lstrip("'") for name in (ROW_COLUMN, *keep)}
    foreign = [
        name for name in names if not name.startswith(_OUR_PREFIXES) and fold(name).lstrip("'") not in kept
    ]
    if foreign or (target.stat().st_size and not any(name.startswith(_OUR_PREFIXES[0]) for name in names)):
        raise CorralError(
            f"Corral replaces only files of predictions, but {str(path)!r} has other content "
            f"({quoted(foreign or names, 3) or 'no table'}). Choose another --out, or remove that file."
        )


@contextmanager
def writing_predictions(
    path: PathLike, *, inputs: Iterable[PathLike] = (), keep: Collection[str] = ()
) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows. A file appears whole or not at all; "-" is standard output."""
    import pyarrow.parquet as pq

    check_predictions_path(path, inputs=inputs, keep=keep)
    kind, is_zipped, is_piped = (
        _format(Path(path)),
        str(path).lower().endswith(".gz"),
        str(path) == STANDARD_OUTPUT,
    )
    is_first, parquet = True, None

    def write(rows: pd.DataFrame) -> None:
        nonlocal is_first, parquet
        if kind == ".parquet":
            table = pa.table({name: _as_column(cells) for name, cells in rows.items()})
            parquet = parquet or stack.enter_context(pq.ParquetWriter(file, table.schema))
            parquet.write_table(table.cast(parquet.schema))
        elif kind == ".jsonl":
            file.write(
                rows.to_json(orient="records", lines=True, date_format="iso", double_precision=15).encode()
            )
        else:
            text = _as_lines(rows, "\t" if kind == ".tsv" else ",", is_first)
            if is_first and not (text.isascii() or is_zipped or is_piped):
                file.write(codecs.BOM_UTF8)  # without it, Excel assumes the system's own encoding
            file.write(text.encode())
        file.flush()
        is_first = False

    with ExitStack() as stack:
        file: IO[bytes] | gzip.GzipFile
        file = (
            sys.stdout.buffer
            if is_piped
            else stack.enter_context(stack.enter_context(replacing_file(path)).open("wb"))
        )
        file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)) if is_zipped else file
        yield write


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _as_column(cells: pd.Series) -> pa.Array:
    """Objects, which may be of several types, become text."""
    if cells.dtype.kind != "O":
        return pa.array(cells, from_pandas=True)
    index, texts = distinct_texts(cells)
    return pa.array([text or None for text in texts], pa.string()).take(index)


def _as_lines(rows: pd.DataFrame, delimiter: str, with_header: bool) -> str:
    fields = [_as_fields(cells) for _, cells in rows.items()]
    lines = pc.binary_join_element_wise(*fields, delimiter).to_pylist()
    header = [delimiter.join(_as_fields(rows.columns.to_series()).to_pylist())] if with_header else []
    return "\n".join([*header, *lines, ""])


def _as_fields(cells: pd.Series) -> pa.Array:
    """Text that a spreadsheet would run gets a leading apostrophe. Numbers, even as text, are left alone."""
    if cells.dtype.kind in "iuf":
        return pc.cast(pa.array(cells, from_pandas=True), pa.string()).fill_null("")
    index, texts = distinct_texts(cells)
    text = pc.replace_substring_regex(pa.array(texts, pa.string()), _INNER_FORMULA, r"\1'\2")
    runs = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    text = pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
    enclosed = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, '[,;"\t\r\n]'), enclosed, text).take(index)
