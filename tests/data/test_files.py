import gzip
import io
import os
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.data import batches
from corral.data.batches import Batches
from corral.data.features import Features
from corral.data.files import FileOptions, read_table
from corral.data.schema import Schema
from corral.data.sources import connect
from corral.data.spelling import Spelling
from corral.errors import CorralError

RNG = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {
        "amount": RNG.uniform(-500, 30_000, 40).round(2),
        "units": RNG.integers(1, 9000, 40),
        "share": np.where(np.arange(40) % 7 == 3, np.nan, RNG.random(40).round(3)),
        "zip": RNG.choice(["01234", "00501", "90210"], 40),
        "città": RNG.choice(["São Paulo", "北京", 'the "old",\ntown'], 40),
        "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(0, 400, 40), "D"),
        "paid": RNG.random(40) < 0.5,
    }
)
SCHEMA = Schema.infer(CLEAN)
WITH_EMPTY_ROW = CLEAN.astype(object).reindex([*range(20), -1, *range(20, 40)])


def csv(frame=CLEAN, encoding="utf-8", **options):
    return frame.to_csv(index=False, **options).encode(encoding)


def binary(write, **options):
    write(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def grouped(marks):
    swap = str.maketrans(",.", marks)
    return CLEAN.assign(**{c: [f"{v:,}".translate(swap) for v in CLEAN[c]] for c in ("amount", "units")})


SAVED = {
    "plain": csv,
    "tabs": lambda: csv(sep="\t"),
    "german": lambda: csv(grouped(".,"), sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american": lambda: csv(grouped(",."), date_format="%m/%d/%Y"),
    "marked, CRLF": lambda: csv(encoding="utf-8-sig", lineterminator="\r\n"),
    "UTF-16": lambda: csv(encoding="utf-16", sep="\t"),
    "mixed line ends": lambda: csv().replace(b"\n", b"\r\n", 1),
    "title": lambda: b'"Sales" report\nExported,2024-01-01\n\n' + csv(),
    "empty rows": lambda: csv(WITH_EMPTY_ROW) + b"\n  \n,,\n",
    "trailing columns": lambda: csv(lineterminator=",,\n"),
    "missing values": lambda: csv(na_rep="?"),
    "case and spaces": lambda: csv(
        CLEAN.assign(città=CLEAN["città"].str.upper() + " ").rename(columns=str.upper)
    ),
    "gzip": lambda: gzip.compress(csv()),
    "parquet": lambda: binary(CLEAN.set_axis(np.arange(40) ** 2).to_parquet),
    "gzipped parquet": lambda: gzip.compress(binary(CLEAN.to_parquet)),
    "xlsx": lambda: binary(WITH_EMPTY_ROW.to_excel, index=False, startrow=2, startcol=1),
    "JSON Lines": lambda: CLEAN.to_json(orient="records", lines=True, date_format="iso").encode(),
    "JSON Lines with a comment": lambda: b"// exported\n" + SAVED["JSON Lines"](),
    "JSON array": lambda: CLEAN.to_json(orient="records", indent=1, date_format="iso").encode(),
}


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.dat"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def streamed(path, schema=SCHEMA, *args, **options):
    parts = [schema.apply(batch.frame, batch.spellings) for batch in Batches(path, schema, *args, **options)]
    return Features(
        np.concatenate([each.numbers for each in parts]), np.concatenate([each.codes for each in parts])
    )


def assert_same(features, schema, frame):
    np.testing.assert_array_equal(features.numbers, schema.apply(frame).numbers)
    np.testing.assert_array_equal(features.codes, schema.apply(frame).codes)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_it_is_really_saved_gives_the_clean_result(form, save):
    path = save(SAVED[form]())
    table = read_table(path)
    assert_same(Schema.infer(table.frame, decimal=table.decimal).apply(table.frame), SCHEMA, CLEAN)
    assert_same(streamed(path), SCHEMA, CLEAN)
    empty = {"empty rows": ["skipped 4 empty rows"], "xlsx": ["skipped 1 empty row"]}.get(form, [])
    assert [note for note in table.layout.notes if "empty" in note] == empty


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("1,5;2,5\n3,5;4\n", {"0": [1.5, 3.5], "1": [2.5, 4]}),
        ("  1.5   2\n -3.5  40\n", {"0": [1.5, -3.5], "1": [2, 40]}),
        ("5,,\n1,2,a\n3,4,a\n", {"0": [5, 1, 3], "1": [None, 2, 4], "2": ["", "a", "a"]}),
        ("0,1,2\n5,7,6\n8,8,9\n", {"0": [5, 8], "1": [7, 8], "2": [6, 9]}),
        (",a\n0,5\n1,6\n", {"Unnamed: 0": [0, 1], "a": [5, 6]}),
        ("a,a\n1,2\n", {"a": [1], "a (1)": [2]}),
        ("k,v\n#x,1\ny,2\nTotal,3\n", {"k": ["#x", "y"], "v": [1, 2]}),
        ("Rows,2\n\nk,v\nx,1\ny,2\n", {"k": ["x", "y"], "v": [1, 2]}),
        ("c,d\nx,y\nx,z\n", {"c": ["x", "x"], "d": ["y", "z"]}),
        ("a,b,c\n1,2,x\n3,4\n5,6\n", {"a": [1, 3, 5], "b": [2, 4, 6], "c": ["x", None, None]}),
        ('k,v\n"x,y"\t,1\n"z"\t,2\n', {"k": ["x,y", "z"], "v": [1, 2]}),
        ("k,v\nx\\,y,1\nz,\\N\nw,3\n", {"k": ["x,y", "z", "w"], "v": [1, None, 3]}),
        ('k,v\n"5\\" disk",1\nz,2\n', {"k": ['5" disk', "z"], "v": [1, 2]}),
        ("k,v\nC:\\x\\,1\nD:\\,2\n", {"k": ["C:\\x\\", "D:\\"], "v": [1, 2]}),
        ('k,v\n"x\n\ny",1\n\nz,2\n', {"k": ["x\n\ny", "z"], "v": [1, 2]}),
        ('k,v\n"2,3",1.250\n2,2.500\n3,3.125\n', {"k": [2.3, 2, 3], "v": [1.25, 2.5, 3.125]}),
        ("k,v\n9007199254740993,1\n", {"k": ["9007199254740993"], "v": [1]}),
    ],
)
def test_layouts(text, columns, save):
    pd.testing.assert_frame_equal(read_table(save(text)).frame, pd.DataFrame(columns), check_dtype=False)


def test_columns_as_written_keep_their_spelling_and_point_to_the_header(save):
    table = read_table(save("y,2019\n1.50,4\nb,5\n"), as_written=["Y"])
    assert table.frame.to_dict("list") == {"y": ["1.50", "b"], "2019": [4, 5]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has none"),
        (b"a,b\n", "has none"),
        ("a,b\né,1\n".encode("cp1252"), "--encoding"),
        ("a,b\nx,1\n".encode("utf-16-le"), "--encoding"),
        (b"a;b\n1.234;5\n", "'1.234'.*--decimal"),
        (b"a,b\n" + b"1,2\n" * 300 + b"1,2,3\n", "data row 301 has 3"),
        (b"a,b\n" + b"1,2\n" * 300 + b"1,2,,,,3\n", "data row 301 has 4 or more"),
        (b'k,v\n"3,1",1.250\n"5,2",2.500\n', "'1.250'.*--decimal"),
        (b'a,b\n1,2\n3,"x', "quote"),
        (b'a,b\n1,"x\n3,4\n5,"y\n7,8\n', "quote"),
        (b'a,b\n1,2\n5" x,"y\n3,4\n', "quote"),
        (b'a,b\n1,2\n3,4,"x\n5,6\n7,8\n', "quote"),
        (b'{"age": 1}\n{"Age": 2}\n', "'age' and 'Age'"),
        (b'{"a": 1}\n{"a":\n', "Malformed JSON"),
        (gzip.compress(csv())[:-20], "cannot be read"),
        (SAVED["parquet"]()[:-20], "cannot be read"),
        (SAVED["xlsx"]()[:-200], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_files_are_refused_with_the_cause(content, message, save):
    with pytest.raises(CorralError, match=message):
        read_table(save(content))


def test_options_settle_what_the_file_cannot(save):
    path = save("a;b\n1.234;€é\n".encode("cp1252"))
    table = read_table(path, FileOptions(encoding="cp1252"), decimal=",")
    assert table.frame.to_dict("list") == {"a": [1234], "b": ["€é"]}
    assert read_table(save("1,2\n3,4\n"), FileOptions(header=True)).frame.shape == (1, 2)


def test_the_largest_sheet_is_read_unless_another_is_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        CLEAN[:2].to_excel(book, sheet_name="notes", index=False)
        CLEAN.to_excel(book, sheet_name="data", index=False)
    assert len(read_table(path).frame) == 40
    assert len(read_table(path, FileOptions(sheet="notes")).frame) == 2


@pytest.mark.parametrize("name", ["t[1].csv", "t*.csv", "t?.csv", "it's.csv.gz", "a=7/t.csv"])
def test_a_path_is_one_file_and_never_a_pattern(name, save):
    save("a,b\n9,9\n", "t1.csv")
    assert read_table(save("a,b\n1,2\n", name)).frame.to_dict("list") == {"a": [1], "b": [2]}


def test_duckdb_may_fetch_no_extension():
    with connect() as connection:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
        assert connection.sql(query).fetchall() == [("false",), ("false",)]


def test_a_few_rows_are_read_as_in_training(save):
    training = read_table(save("x;day;zip\n1,5;13/01/2024;007\n2,5;14/05/2024;120\n"))
    schema = Schema.infer(training.frame, decimal=training.decimal)
    path = save("ZIP;key;day;x\n120;0042;01/02/2024;1,250\n\n7;1;;2\n")
    (batch,) = stream = Batches(path, schema, keep=["key"], targets=["y"])
    expected = pd.DataFrame(
        {"x": [1.25, 2], "day": pd.to_datetime(["2024-02-01", None]), "zip": ["120", "007"]}
    )
    assert_same(schema.apply(batch.frame, batch.spellings), schema, expected)
    assert batch.kept["key"].to_dict() == {1: "0042", 3: "1"}
    assert (stream.source.notes[-1], stream.targets) == ("skipped 1 empty row", {})
    with pytest.raises(CorralError, match="no column 'day'"):
        Batches(save("x,zip\n1,2\n"), schema)


def test_the_training_files_options_hold_unless_a_file_shows_otherwise(save):
    frame = pd.DataFrame({"café": ["Nîmes", "Orléans"] * 3, "2019": range(6)})
    table = read_table(save(csv(frame, "cp1252", sep=":")), FileOptions("cp1252", ":", True))
    schema = Schema.infer(table.frame)
    for content in (csv(frame, "cp1252", sep=":"), csv(frame), csv(frame, "utf-16", sep="\t")):
        assert_same(streamed(save(content), schema, training_options=table.layout.options), schema, frame)


@pytest.mark.parametrize("first", [",,green", "1.5,,", "1.5"])
def test_a_sparse_first_row_without_a_header_is_predicted(first, save):
    rows = "".join(f"{row}.5,{row % 3},{['red', 'green'][row % 2]}\n" for row in range(20))
    table = read_table(save(rows))
    (batch,) = Batches(
        save(f"{first}\n{rows}"), Schema.infer(table.frame), training_options=table.layout.options
    )
    assert batch.frame.index.tolist() == list(range(1, 22))


def test_lists_in_one_column_do_not_respell_the_others_at_prediction(save):
    table = read_table(path := save('k,v\n"3,1",1.250\n"5,2",2.500\n'), decimal=".")
    schema = Schema.infer(table.frame, decimal=".")
    assert_same(streamed(path, schema), schema, table.frame)


def test_many_outputs_make_small_batches(save):
    schema = Schema.infer(pd.DataFrame({"x": [1.5, 2.5]}))
    sizes = [len(batch.frame) for batch in Batches(save("x\n" + "1.5\n" * 3000), schema, n_outputs=1000)]
    assert (sum(sizes), max(sizes) < 1100) == (3000, True)


def test_a_huge_cell_is_read(save):
    assert read_table(save(f"k,v\n{'x y' * 10**6},1\nz,2\n")).frame["v"].tolist() == [1, 2]


def test_a_wide_table_reads_as_a_narrow_one(save):
    numbers = (
        pd.DataFrame(RNG.normal(size=(40, 1001)).round(3)).add_prefix("c").mask(lambda values: values > 2)
    )
    others = CLEAN.drop(columns="città")
    wide = read_table(save(csv(others.join(numbers)))).frame
    pd.testing.assert_frame_equal(wide, read_table(save(csv(others))).frame.join(numbers))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
@pytest.mark.parametrize("form", ["plain", "parquet", "xlsx", "JSON Lines"])
def test_a_name_need_not_be_utf_8(form, save):
    assert len(read_table(save(SAVED[form](), os.fsdecode(b"caf\xe9/\xff.dat"))).frame) == 40


def test_a_spelling_that_shows_late_is_never_applied_to_half_the_file(save, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_CELLS", 1)
    schema = Schema.infer(pd.DataFrame({"day": ["13/01/2024", "14/05/2024"]}))
    path = save("day\n" + "01/02/2024\n" * 500 + "01/13/2024\n")
    with pytest.raises(CorralError, match="--month-first"):
        streamed(path, schema)
    january = pd.DataFrame({"day": pd.to_datetime(["2024-01-02"] * 500 + ["2024-01-13"])})
    assert_same(streamed(path, schema, None, Spelling(day_first=False)), schema, january)


def test_files_without_a_header_go_by_position_with_or_without_the_target(save):
    frame = read_table(save("a\t1\t10\nb\t2\t30\n"), as_written=["0"]).frame
    schema = Schema.infer(frame.drop(columns="0"))
    layout = {
        "targets": ["0"],
        "training_columns": list(frame),
        "training_options": FileOptions(header=False),
    }
    for text in ("a,2,30\n", "2,30\n"):
        assert_same(streamed(save(text), schema, **layout), schema, frame[1:])
    assert len(streamed(save("p,q\n2,30\n"), schema, FileOptions(header=True), **layout)) == 1
    with pytest.raises(CorralError, match="needs 2 or 3"):
        streamed(save("1,2,4,8\n"), schema, **layout)


PIECES = st.sampled_from([*'1207,,,;\t".-\n\n\n\r \0aé{[', "NA", "1,234", "01/02/03", '{"a":1}', "1e999"])


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(PIECES, max_size=30).map("".join))
def test_any_text_gives_features_or_a_clear_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "odd.csv"
    path.write_bytes(text.encode())
    try:
        table = read_table(path)
        schema = Schema.infer(table.frame, decimal=table.decimal)
        again = streamed(
            path, schema, training_columns=list(table.frame), training_options=table.layout.options
        )
    except CorralError:
        return
    assert len(again) == len(table.frame)
    assert not np.isinf(again.numbers).any()
