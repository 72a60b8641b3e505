"""Rows that are not data, in text files and in workbooks."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from corral.data import files
from corral.data.files import FileOptions, read_table

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "colour": RNG.choice(["red", "green", "blue"], 60),
        "a": RNG.normal(50, 9, 60).round(2),
        "b": RNG.normal(0, 3, 60).round(2),
        "y": RNG.integers(10, 90, 60),
    }
)
HEADER, ROWS = list(TABLE), TABLE.to_numpy().tolist()
SUMS, MEANS = (TABLE.iloc[:, 1:].agg(name).round(2).tolist() for name in ("sum", "mean"))


def as_csv(path, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")
    return path


def as_book(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def saved(book, folder):
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ([], [["Yhteensä", *SUMS], ["Lähde: Tilastokeskus", "", "", ""]]),
        ([], [["", *SUMS]]),
        ([], [["red", *SUMS]]),
        ([], [["合計", "", "", SUMS[2]]]),
        ([], [["Somme", *SUMS], ["Moyenne", *MEANS], ["Max", 70, 9, 89]]),
        ([], [["Среднее", *MEANS]]),
        ([], [["Rows:", 60], ["(1) provisional"], ["(2) provisional"]]),
        ([], [HEADER]),
        ([["", "kg", "", ""]], []),
        ([["颜色", "重量", "长度", "价格"], ["text", "kg", "cm", "¥"]], [["注：暂定"]]),
        ([["All", *SUMS]], [["Source: a survey"]]),
    ],
)
def test_notes_and_totals_are_skipped_and_named(tmp_path, above, below):
    rows = [HEADER, *above, *ROWS, *below]
    for path in (as_csv(tmp_path / "t.csv", rows), saved(as_book(rows), tmp_path)):
        table = read_table(path)
        pd.testing.assert_frame_equal(table.frame, TABLE, check_dtype=False)
        assert len(table.layout.skipped) == len(above + below)
        assert all("skipped" in note for note in table.layout.notes)


@pytest.mark.parametrize(
    "row",
    [
        ["red", "5o.1", 2, 30],
        ["mauve", 51, 2, 30],
        ["Total", 51, 2, 30],
        ["mauve", 51, "", 30],
        ["red", "", "", ""],
        ["", 51, "", ""],
        ["red", 9e9, 9e9, 9e9],
        ["red", *MEANS],
    ],
)
def test_an_odd_row_of_data_is_kept_at_either_edge(tmp_path, row):
    for rows in ([row, *ROWS], [*ROWS, row]):
        assert len(read_table(as_csv(tmp_path / "t.csv", [HEADER, *rows])).frame) == 61


def test_a_second_header_above_categories_is_skipped(tmp_path):
    rows = [[900 + at, row[0], (row[3] > 50 and "sí") or "no"] for at, row in enumerate(ROWS)]
    table = read_table(as_csv(tmp_path / "t.csv", [["n", "p", "q"], ["", "Respuesta", "Respuesta"], *rows]))
    assert (len(table.frame), table.layout.skipped) == (60, ["Respuesta Respuesta"])


def test_a_total_is_found_after_many_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_FRAME_CELLS", 1)
    rows = [HEADER, *ROWS * 50, ["Итого", *np.multiply(SUMS, 50)]]
    assert len(read_table(as_csv(tmp_path / "t.csv", rows)).frame) == 3000


def test_merged_cells_give_each_row_their_value(tmp_path):
    table = TABLE.sort_values("colour", ignore_index=True)
    book = as_book([[], ["A title"], HEADER, *table.to_numpy().tolist(), ["A note"]])
    for cells in (
        "A2:D2",
        "A64:D65",
        *(f"A{at[0] + 4}:A{at[-1] + 4}" for at in table.groupby("colour").groups.values()),
    ):
        book.active.merge_cells(cells)
    pd.testing.assert_frame_equal(read_table(saved(book, tmp_path)).frame, table, check_dtype=False)


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    book = as_book([HEADER, *ROWS])
    book.copy_worksheet(book.active).delete_rows(2, 50)
    book.active.sheet_state, book.active = "hidden", 1
    assert len(read_table(path := saved(book, tmp_path)).frame) == 10
    assert len(read_table(path, FileOptions(sheet="Sheet")).frame) == 60


@pytest.mark.parametrize("place", ["XFD1048576", "B900000", "H200"])
def test_a_stray_cell_is_skipped(tmp_path, place):
    book = as_book([HEADER, *ROWS])
    book.active[place] = "x"
    table = read_table(saved(book, tmp_path))
    pd.testing.assert_frame_equal(table.frame, TABLE, check_dtype=False)
    assert table.layout.skipped == ["x"] or place in table.layout.notes[0]
