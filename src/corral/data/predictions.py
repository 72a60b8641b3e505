"""Writing predictions as CSV that a spreadsheet opens as data, never as formulas."""

import csv
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from corral.data.atomic import PathLike, check_writable, replacing_file
from corral.data.cells import distinct_texts, fold, quoted
from corral.errors import CorralError

_OUR_PREFIXES = ("predicted_", "probability_")
_FORMULA = r"^[\t\r]|^[\s\x{a0}\x{feff}]*[-=+@＝＋－＠]"
_NUMBER = r"^ *[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%? *$"
# A spreadsheet set to semicolons or tabs starts a new cell there, quotes or not.
_INNER_FORMULA = r'([;\t\r\n]["\s]*)([=@]|[-+][^;\t\r\n]*[(|!])'


def check_predictions_path(
    path: PathLike, *, inputs: Iterable[PathLike] = (), keep: Collection[str] = ()
) -> None:
    """Refuse an unwritable path, an input file, and any existing file but earlier predictions.

    Earlier predictions have a `predicted_` column, and otherwise only `probability_` and `keep` columns.
    """
    target = Path(path)
    check_writable(target)
    if not target.exists():
        return
    if any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise CorralError(
            f"Predictions never replace their input, but {str(path)!r} is it. Choose another --out."
        )
    if not target.is_file():
        raise CorralError(f"Predictions go in a file, but {str(path)!r} is not one. Pass --out FILE.csv.")
    if target.stat().st_size == 0:
        return
    with target.open(encoding="utf-8-sig", errors="replace") as file:
        names = next(csv.reader(file.read(100_000).splitlines(keepends=True)), [])
    kept = {fold(name).lstrip("'") for name in keep}
    foreign = [
        name
        for name in names[:1000]
        if not name.startswith(_OUR_PREFIXES) and fold(name).lstrip("'") not in kept
    ]
    if foreign or not any(name.startswith(_OUR_PREFIXES[0]) for name in names):
        raise CorralError(
            f"Corral replaces only files of predictions, but {str(path)!r} has other content "
            f"({quoted(foreign or names, 3)}). Choose another --out, or remove that file."
        )


@contextmanager
def writing_predictions(
    path: PathLike, *, inputs: Iterable[PathLike] = (), keep: Collection[str] = ()
) -> Iterator[Callable[[Mapping[str, Any] | pd.DataFrame], None]]:
    """Yield a function that appends rows, given as columns by name. The file appears whole, or not at all.

    Text that a spreadsheet would run gets a leading apostrophe. Numbers, even as text, are left alone.
    """
    check_predictions_path(path, inputs=inputs, keep=keep)
    with replacing_file(path) as draft, draft.open("wb") as file:

        def write(columns: Mapping[str, Any] | pd.DataFrame) -> None:
            if file.tell() == 0:
                names = _as_fields(pd.Series([str(name) for name in columns])).to_pylist()
                file.write((",".join(names) + "\n").encode())
            fields = [_as_fields(pd.Series(values)) for _, values in columns.items()]
            lines = pc.binary_join_element_wise(*fields, ",").to_pylist()
            file.write("".join((line or '""') + "\n" for line in lines).encode())

        yield write


def _as_fields(cells: pd.Series) -> pa.Array:
    if cells.dtype.kind in "iuf":
        return pc.cast(pa.array(cells, from_pandas=True), pa.string()).fill_null("")
    index, texts = distinct_texts(cells)
    text = pc.replace_substring_regex(pa.array(texts, pa.string()), _INNER_FORMULA, r"\1'\2")
    runs = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    text = pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
    enclosed = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, '[,;"\t\r\n]'), enclosed, text).take(index)
