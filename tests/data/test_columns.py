"""Columns whose meaning their cells, or the target, must show."""

import json

import numpy as np
import pandas as pd
import pytest

from corral.data.columns import Column
from corral.data.numerals import decimal_shown, table_decimal
from corral.data.schema import Schema
from corral.data.spelling import Spelling
from corral.data.targets import read_target
from corral.errors import CorralError

N = 200
COUNTER = np.arange(N)
NOISE, OTHER = np.random.default_rng(0).normal(size=(2, N))
SHUFFLE = np.random.default_rng(1).permutation(N)


def infer(values, y=None, other=OTHER, **options):
    """The schema of a table of these values and another column, after a trip through its saved form."""
    frame = pd.DataFrame({"列": values, "other": other[: len(values)]})
    schema = Schema.infer(frame, None if y is None else pd.DataFrame({"y": y}), **options)
    return Schema.from_json(json.loads(json.dumps(schema.to_json())))


def apply(schema, values):
    return schema.apply(pd.DataFrame({"列": values, "other": 0.0}))


def unscaled(schema, values):
    return schema.columns[0].numbers(pd.Series(values), schema.spelling).values[:, 0]


def seconds(*stamps):
    return [pd.Timestamp(stamp).timestamp() for stamp in stamps]


@pytest.mark.parametrize(
    ("values", "y"),
    [
        (COUNTER, 0.5 * COUNTER + NOISE),
        (COUNTER, 32 + 1.8 * COUNTER),
        (COUNTER + 1, np.sin(COUNTER / 15) + 0.2 * NOISE),
        (COUNTER, 0.02 * COUNTER + 20 * OTHER + NOISE),
        (5 * COUNTER[::-1], pd.Categorical(COUNTER + 30 * NOISE > 100)),
        (SHUFFLE, pd.Categorical(SHUFFLE > 60)),
        (COUNTER + 1820, np.sort(NOISE)),
        (100_000 + 977 * SHUFFLE, SHUFFLE + 50 * NOISE),
    ],
)
def test_a_measurement_is_kept_though_it_is_sorted_or_never_repeats(values, y):
    assert infer(values, y).columns[0].kind == "number"


@pytest.mark.parametrize("values", [COUNTER, COUNTER + 1001, 3 * COUNTER + SHUFFLE % 3, 10**7 + COUNTER**2])
@pytest.mark.parametrize(
    ("y", "other"),
    [
        (NOISE, OTHER),
        (np.sort(NOISE), OTHER),
        (np.sort(NOISE)[::-1].round(1), OTHER),
        (np.sort(NOISE.reshape(4, -1)).ravel() + COUNTER // 50 % 2, OTHER),
        (pd.Categorical(COUNTER // 70), OTHER),
        (pd.Categorical(np.r_[COUNTER[:150] // 50, COUNTER[:50] // 17]), OTHER),
        (np.exp(np.sort(OTHER)) + NOISE, np.sort(OTHER)),
        (NOISE.cumsum(), OTHER),
    ],
)
def test_a_row_number_is_ignored_however_the_file_is_sorted(values, y, other):
    assert infer(values, y, other).columns[0].kind == "ignored"


def test_of_a_row_number_and_a_sorted_measurement_the_measurement_is_kept():
    schema = infer(COUNTER + 20, COUNTER + 5 * NOISE, COUNTER + 1)
    assert [column.kind for column in schema.columns] == ["number", "ignored"]
    assert infer(COUNTER, NOISE, numeric="列").columns[0].kind == "number"


def test_whole_numbers_are_codes_too_if_the_target_jumps_between_them():
    levels = SHUFFLE % 20
    effects = np.random.default_rng(2).normal(size=20)
    schema = infer(1000 + 7 * levels, effects[levels] + 0.3 * NOISE)
    assert (schema.category_names, schema.number_names) == (["列"], ["列", "other"])
    assert apply(schema, [1007, 1008, np.nan]).codes.ravel().tolist() == [3, 1, 0]
    assert apply(schema, ["1,007", "x"]).codes.ravel().tolist() == [3, 0]
    for smooth in (NOISE, levels + NOISE, np.sin(levels / 3) + 0.1 * NOISE):
        assert infer(levels, smooth).category_names == []


@pytest.mark.parametrize(
    "pattern", ["{} kg", "{}kg", "{} °C", "{} m²", "{} km/h", "{}公斤", "CHF {}", "R${}"]
)
def test_numbers_with_a_unit_are_numbers(pattern):
    values = (50 + 5 * NOISE).round(2)
    written = [pattern.format(value) for value in values]
    schema = infer(written)
    np.testing.assert_array_equal(unscaled(schema, [*written, "7", "7 lb"]), [*values, 7, np.nan])
    np.testing.assert_array_equal(read_target(written).values, values)


def test_mixed_units_are_not_put_on_one_scale():
    column = infer([f"{50 + value:.3f} {'kg' if value > 0 else 'lb'}" for value in NOISE]).columns[0]
    assert column.kind != "number"
    assert "mixes units" in column.warning
    assert "some have none" in infer([f"{50 + x:.2f}{'k' if x > 0.5 else ''}" for x in NOISE]).warnings[0]
    assert infer([f"{row % 7}{'ABCD'[row % 4]}" for row in range(N)]).warnings == []


def test_lists_of_one_length_are_numbers():
    vectors = np.random.default_rng(0).normal(size=(N, 3))
    schema, spread = infer([*vectors[1:], None]), pd.DataFrame(vectors[1:])
    expected = Schema.infer(spread).apply(spread).numbers
    for cells in (list(vectors[1:]), [str(row) for row in vectors[1:].tolist()]):
        np.testing.assert_array_equal(apply(schema, cells).numbers[:, :3], expected)
    assert apply(schema, [[1.0, 2.0], None]).unreadable == {"列": 1}
    assert "differ in length" in infer([[row] * (1 + row % 3) for row in range(N)]).columns[0].warning


@pytest.mark.parametrize(
    ("spellings", "n_levels"),
    [
        (["AA", "Aa", "aa"], 3),
        (["AaBb", "AABB", "aabb", "CC"], 4),
        (["Male", "male", "male.", "Female"], 2),
        (["A", "A+", "A-", "B"], 4),
        (["EU", "NA", "APAC", ""], 3),
        (["K", "Na", "Ca"], 3),
        (["red", "NA", "blue"], 2),
        (["Y", "NA", "N"], 2),
    ],
)
def test_categories_and_classes_merge_only_where_they_are_one(spellings, n_levels):
    cells = spellings * 10
    codes = apply(infer(cells), spellings).codes
    assert len(set(codes[codes > 1])) == n_levels
    assert len(read_target(cells).classes) == n_levels


def test_case_counts_if_the_target_or_the_user_says_so():
    cells = np.array(["mW", "MW", "kW"])[SHUFFLE % 3]
    assert infer(cells, NOISE).cardinalities == [2 + 2]
    assert infer(cells, NOISE + 2 * (cells == "MW")).cardinalities == [2 + 3]
    assert infer(cells, categorical="列").cardinalities == [2 + 3]


def test_a_declared_category_is_never_missing_unless_it_is_named():
    cells = pd.Categorical(["null", "red", None] * 10)
    assert apply(infer(cells), cells[:3]).codes.ravel().tolist() == [2, 3, 0]
    assert apply(infer(cells, na_values="null"), cells[:3]).codes.ravel().tolist() == [0, 2, 0]
    assert read_target(["NA", "EU"] * 3, na_values="NA").classes == ("EU",)
    assert read_target(["NA"], "classification", classes=["EU", "NA"]).values.tolist() == ["NA"]


@pytest.mark.parametrize(
    ("training", "cell", "expected"),
    [
        (["1:14:05", "55:30", "46:35"], "59:30", 59 * 60 + 30),
        (["1:14:05", "5:30", "12:10"], "1:00:30", 3630),
        (["1:14:05", "1:02:51", "2:00:00"], "59:30", 59 * 60 + 30),
        (["1:23.75", "1:21.10", "1:30.5"], "1:23.45", 83.45),
        (["18:00", "07:30", "12:15:30", "23:10:05"], "06:30", 6.5 * 3600),
    ],
)
def test_two_part_times_are_minutes_or_hours_as_the_column_shows(training, cell, expected):
    assert unscaled(infer(training), [cell]).tolist() == [expected]


@pytest.mark.parametrize("start", ["2023-01-01", "1998-06-01"])
def test_dates_that_start_with_a_short_year_are_read_so_and_the_doubt_is_named(start):
    days = pd.date_range(start, periods=N, freq="3D")
    schema = infer(days.strftime("%y/%m/%d"))
    assert unscaled(schema, days.strftime("%y/%m/%d")).tolist() == seconds(*days)
    assert "ambiguous" in schema.warnings[0]
    assert infer(days.strftime("%d/%m/%y")).warnings == []


def test_short_years_at_either_end_are_refused_until_the_order_is_given():
    cells = ["24/03/15", "24/04/16", "23/05/17"]
    with pytest.raises(CorralError, match="start or end with the year"):
        infer(cells)
    assert unscaled(infer(cells, day_first=True), cells[:1]).tolist() == seconds("2015-03-24")


@pytest.mark.parametrize("pattern", ["%m/%d/%Y", "%m/%d/%y"])
def test_a_short_year_takes_the_century_of_training(pattern):
    schema = infer(pd.date_range("1940-01-01", "2004-12-31", periods=N).strftime(pattern))
    assert unscaled(schema, ["03/15/50", "03/15/08"]).tolist() == seconds("1950-03-15", "2008-03-15")


@pytest.mark.parametrize(("zone", "as_text"), [("Europe/Paris", False), ("Asia/Kolkata", True)])
def test_dates_without_a_zone_take_the_zone_of_training(zone, as_text):
    local = pd.date_range("2024-04-01", periods=N, freq="53min").append(pd.DatetimeIndex(["2024-01-05"]))[1:]
    aware = local.tz_localize(zone)
    schema = infer(aware.astype(str) if as_text else aware)
    for cells in (
        local,
        local.astype(str),
        aware,
        aware.tz_convert("UTC"),
        aware.tz_convert("UTC").astype(str),
    ):
        assert unscaled(schema, cells).tolist() == seconds(*local)
    assert "no time zone in training" in apply(infer(local), aware).doubts[0]


def test_one_column_has_one_date_order():
    schema = infer(pd.date_range("2024", periods=N).strftime("%m/%d/%Y"))
    np.testing.assert_array_equal(
        apply(schema, ["25/01/2024", "12/01/2024"]).numbers,
        apply(schema, ["2024-01-25", "2024-01-12"]).numbers,
    )
    assert "have the day first" in apply(schema, ["25/01/2024", "01/25/2024", "12/01/2024"]).doubts[0]


def test_a_spreadsheets_day_numbers_are_dates_if_the_target_follows_the_calendar():
    days = 45_292 + SHUFFLE  # from 1 January 2024
    schema = infer(days, NOISE + 3 * (days % 7 < 2))
    assert "weekday" in schema.columns[0].cycles
    assert unscaled(schema, [45_366, "2024-03-15"]).tolist() == seconds("2024-03-15") * 2
    schema = infer(days, days + 9 * NOISE)
    assert unscaled(schema, [45_366, "2024-03-15"]).tolist() == [45_366] * 2


@pytest.mark.parametrize(
    ("cells", "mark"),
    [
        (["2,3", *["1", "2", "3"] * 7], None),
        (["12,15", *["7"] * 20], None),
        (["1,2", "2,3", "1", "2", "3"], None),
        (["2,5", "3,75", "4"], ","),
        (["2.5", *["7"] * 20], "."),
    ],
)
def test_lists_do_not_decide_the_decimal_mark_of_other_columns(cells, mark):
    assert table_decimal([pd.Series(cells * 4), pd.Series(["7.123", "1.500"])]) == mark


def test_a_stray_comma_does_not_turn_decimals_into_thousands():
    assert decimal_shown(pd.Series(["2,5", *[f"{5 + value:.3f}" for value in NOISE]])) is None


def test_a_count_is_regression_and_labels_are_classes():
    rng = np.random.default_rng(0)
    for count in (rng.poisson(3.5, 120).clip(0, 10), rng.poisson(0.4, 900), rng.poisson(0.3, 300).clip(0, 3)):
        inputs = pd.DataFrame({"x": count + rng.normal(size=len(count))})
        assert read_target(count).task == read_target(count, inputs=inputs).task == "regression"
    for rows in (60, 2000):
        assert read_target(rng.integers(10, size=rows)).task == "classification"
    for labels in (rng.geometric(0.4, 600).clip(1, 8), rng.integers(40, size=600)):
        inputs = pd.DataFrame(rng.normal(size=(40, 5))[labels] + rng.normal(size=(600, 5)))
        assert read_target(labels, inputs=inputs).task == "classification"


@pytest.mark.parametrize(
    ("saved", "cell", "expected"),
    [
        ({"kind": "date", "day_first": False}, "03/15/50", seconds("2050-03-15")[0]),
        ({"kind": "date"}, "2024-03-15T09:00+09:00", seconds("2024-03-15")[0]),
        ({"kind": "duration"}, "59:30", 59.5 * 3600),
        ({"kind": "number"}, "2.5 kg", np.nan),
    ],
)
def test_a_column_saved_without_the_optional_keys_is_read_as_it_was(saved, cell, expected):
    values = Column(name="v", note="", **saved).numbers(pd.Series([cell]), Spelling()).values
    np.testing.assert_array_equal(values, [[expected]])
