"""One sheet of a workbook, read by calamine."""

import io
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import cell_text, counted, quoted
from corral.data.headers import HEAD_ROWS, find_heading
from corral.data.limits import check_memory
from corral.data.sources import FileOptions, Source, open_bytes
from corral.errors import CorralError

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>.*?</(?:\w+:)?c>', re.DOTALL)
_FAR = 1000  # empty rows or columns between the table and a stray cell
_BYTES_PER_CELL = 48


def workbook_source(path: Path, options: FileOptions, usual: str | None, expected: Collection[str]) -> Source:
    """The sheet that `options` names, or else the `usual` one, or else the largest that is visible."""
    from python_calamine import CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

    with open_bytes(path) as file:
        content, strays = _without_stray_cells(file.read(), path)
    with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
        titles = book.sheet_names
        if options.sheet not in (None, *titles):
            raise CorralError(
                f"{path.name} has no sheet {options.sheet!r}. Pass --sheet with one of {quoted(titles)}."
            )
        visible = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        wanted = [options.sheet] if options.sheet else [usual] if usual in visible else visible or titles
        try:
            sheets = [book.get_sheet_by_name(title, load_merged_cells=True) for title in wanted]
            merges = {sheet.name: sheet.merged_cell_ranges for sheet in sheets}
        except MergedCellsNotSupported:  # ods
            sheets, merges = [book.get_sheet_by_name(title, load_merged_cells=False) for title in wanted], {}
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    cells = np.array(sheet.to_python(), object, ndmin=2)
    _fill_merged(cells, np.reshape(merges.get(sheet.name, []), (-1, 2, 2)).astype(int) - (sheet.start or 0))
    head = [[cell_text(cell) for cell in row] for row in cells[:HEAD_ROWS]]
    heading = find_heading(path, head, options.header, expected)
    cells[cells == ""] = None
    body = pd.DataFrame(cells[heading.first_data_row :], columns=heading.names, dtype=object)

    def frames(n_rows: int) -> Iterator[pd.DataFrame]:
        return (body.iloc[start : start + n_rows] for start in range(0, len(body), n_rows))

    found = FileOptions(header=heading.has_header, sheet=sheet.name)
    source = Source(path, heading.names, frames, len(body), found, heading)
    if len(titles) > 1 and options.sheet is None:
        source.notes.append(f"read the sheet {sheet.name!r} (--sheet chooses another)")
    if strays:
        source.notes.append(f"skipped {counted(len(strays), 'cell')} far from any table: {quoted(strays)}")
    return source


def _fill_merged(cells: np.ndarray, ranges: Any) -> None:
    """Give each cell of a merged range its value. A range across half the sheet is a title or a note."""
    for (top, left), (bottom, right) in ranges:
        block = cells[top : bottom + 1, left : right + 1]
        if min(top, left) >= 0 and block.size and (left == right or 2 * block.shape[1] <= cells.shape[1]):
            block[:] = block[0, 0]


def _without_stray_cells(content: bytes, path: Path) -> tuple[bytes, list[str]]:
    """An xlsx file without a few cells far from the rest, as calamine holds every cell in between."""
    if not content.startswith(b"PK"):
        return content, []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    strays: list[str] = []
    for name, xml in parts.items():
        if "worksheets/" not in name or not (references := _FILLED_CELL.findall(xml)):
            continue
        letters, rows = np.array(references).T
        names, index = np.unique(letters, return_inverse=True)
        columns = [sum((code - 64) * 26**power for power, code in enumerate(each[::-1])) for each in names]
        places = np.column_stack([rows.astype(int), np.array(columns)[index]])
        far = np.any([along > _end_of_table(along) for along in places.T], axis=0)
        far &= far.mean() < 0.05
        check_memory(int(np.prod(np.ptp(places[~far], axis=0))) * _BYTES_PER_CELL, f"A sheet of {path.name}")
        if far.any():
            strays += np.char.add(letters[far], rows[far]).astype(str).tolist()
            parts[name] = _without_cells(xml, iter(far))
    if not strays:
        return content, []
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml)
    return copy.getvalue(), strays


def _without_cells(xml: bytes, is_dropped: Iterator[bool]) -> bytes:
    return _FILLED_CELL.sub(lambda cell: b"" if next(is_dropped) else cell[0], xml)


def _end_of_table(positions: np.ndarray) -> int:
    used = np.unique(positions)
    return int(used[np.argmax(np.diff(used, append=np.inf) > _FAR)])
