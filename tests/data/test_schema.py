import datetime as dt
import json
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import RobustScaler

from corral.data.schema import Schema, as_frame
from corral.errors import CorralError

N = 60
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=N)


def column_of(values, name="v", **options):
    return Schema.infer(pd.DataFrame({name: values, "other": NOISE[: len(values)]}), **options).columns[0]


def assert_same(first, second):
    np.testing.assert_array_equal(first.numbers, second.numbers)
    np.testing.assert_array_equal(first.codes, second.codes)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (scipy.sparse.eye(3), "Sparse"),
        (np.ones((3, 2), complex), "Complex data not supported"),
        (np.ones(3), "Reshape your data"),
        ([[1, 2], [3]], "rows of one length"),
        (np.ones((3, 0)), r"0 feature\(s\) \(shape=\(3, 0\)\) while a minimum of 1 is required"),
        (np.ones((0, 3)), r"0 sample\(s\)"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "'a' twice"),
    ],
)
def test_unusable_input_is_refused(X, message):
    with pytest.raises(CorralError, match=message):
        as_frame(X)


def test_lists_arrays_and_arrow_tables_agree():
    rows = [[1.5, "a"], [2.5, "b"], [None, "a"]]
    table = pa.table({"x": [1.5, 2.5, None], "c": ["a", "b", "a"]})
    schema = Schema.infer(table)
    for X in (rows, np.array(rows, object)):
        assert_same(Schema.infer(X).apply(X), schema.apply(table))
        assert_same(schema.apply(X), schema.apply(table))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e300])
def test_numbers_match_the_robust_scaler_at_any_scale(scale):
    X = np.random.default_rng(1).lognormal(size=(200, 2500))
    X[::7, ::3] = np.nan
    X.flags.writeable = False
    numbers = Schema.infer(X * scale).apply(X * scale).numbers
    assert numbers.dtype == np.float32
    np.testing.assert_allclose(numbers[:, :50], RobustScaler().fit_transform(X[:, :50]), atol=1e-5)


def test_a_rare_flag_stays_zero_or_one():
    X = np.r_[np.zeros(97), np.ones(3)][:, None]
    np.testing.assert_array_equal(Schema.infer(X).apply(X).numbers, X)


def test_far_out_values_are_clipped_and_counted():
    schema = Schema.infer(pd.DataFrame({"x": [0.0, 1, 2, 3, 4]}))
    features = schema.apply(pd.DataFrame({"x": [np.inf, -1e308, 6, np.nan]}))
    np.testing.assert_array_equal(features.numbers.ravel(), [3, -3, 2, np.nan])
    assert features.far_out == {"x": 2}


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("v", [None] * N, "ignored"),
        ("v", ["?"] * N, "ignored"),
        ("v", [7] * N, "ignored"),
        ("v", ["a", "b", *[""] * 30], "ignored"),
        ("v", [1.0, None] * 30, "number"),
        ("v", np.arange(1, N + 1), "ignored"),
        ("v", [f"k{i}x" for i in range(N)], "ignored"),
        ("v", np.arange(1950, 1950 + N), "number"),
        ("price", RNG.permutation(N) * 977, "number"),
        ("v", ["01234", "90210", "00501"] * 20, "category"),
        ("v", ["0", "1", "2", "3+"] * 15, "category"),
        ("v", pd.Categorical([1, 2, 3] * 20), "category"),
        ("v", ["Yes", "no", ""] * 20, "boolean"),
        ("v", pd.array([True, False, None] * 20), "boolean"),
        ("v", pd.array([1, 5, pd.NA] * 20), "number"),
        ("v", [Decimal("1.234"), 2, "3.5"] * 20, "number"),
        ("v", [dt.date(2024, 1, 1 + i % 28) for i in range(N)], "date"),
        ("v", pd.date_range("2024", periods=N, tz="Asia/Tokyo"), "date"),
        ("v", ["18.00.00", "10.10.10", "23.30.00"] * 20, "time"),
        ("v", pd.to_timedelta(np.arange(N), "h"), "duration"),
        ("v", [f"Name{'x' * i}, {'Mr' if i % 3 else 'Mrs'}. Some{'y' * i}" for i in range(N)], "text"),
        ("v", [{"a": 1}, [2], b"\xff"] * 20, "category"),
    ],
)
def test_kinds(name, values, kind):
    assert column_of(values, name).kind == kind


def test_an_arrays_counting_column_is_kept():
    assert Schema.infer(np.c_[np.arange(N), NOISE]).columns[0].kind == "number"


@pytest.mark.parametrize("values", [NOISE.round(2), np.arange(N) % 3, np.arange(6)])
def test_one_typo_leaves_numbers_numeric_and_is_reported(values):
    texts = [str(value) for value in values]
    texts[2] = "1O"
    frame = pd.DataFrame({"v": texts})
    assert column_of(texts).kind == "number"
    assert Schema.infer(frame).apply(frame).examples == {"v": (2, "1O")}
    assert column_of(texts, categorical=["v"]).kind == "category"
    assert not Schema.infer(frame, na_values="1O").apply(frame).unreadable


def test_a_numeric_marker_is_missing_however_it_is_spelled():
    schema = Schema.infer(pd.DataFrame({"x": [1, 2, 3, -200]}), na_values=[-200])
    for cell in (-200, -200.0, "-200", "-200,0"):
        assert np.isnan(schema.apply(pd.DataFrame({"x": [cell]})).numbers).all()


def test_codes_go_by_count_and_rare_levels_are_not_stored():
    levels = ["top"] * 9 + ["second"] * 5 + [f"trio{i // 3}" for i in range(36)] + ["secret"] * 2
    schema = Schema.infer(pd.DataFrame({"c": levels}))
    features = schema.apply(pd.DataFrame({"c": [None, "new", "secret", " TOP ", "second"]}))
    assert features.codes.ravel().tolist() == [0, 1, 1, 2, 3]
    assert features.unseen == {"c": 2}
    assert schema.cardinalities == [16]
    assert "secret" not in json.dumps(schema.to_json())


@pytest.mark.parametrize(
    ("training", "spellings"),
    [
        (["1", "a", "b"], [1, 1.0, "1", "1.0", np.float32(1)]),
        (["007", "012", "300"], ["007", 7, 7.0]),
        (["true", "false", "maybe"], [True, "TRUE", np.True_]),
        ([True, False, True], [True, "true", 1, "Yes"]),
        (["café", "tea", "x"], ["CAFÉ", "cafe\u0301"]),
        (
            pd.date_range("2024-03-01", periods=30),
            ["2024-03-15", "15/03/2024", dt.date(2024, 3, 15), pd.Timestamp("2024-03-15 09:00+09:00"), 45366],
        ),
    ],
)
def test_a_value_is_encoded_alike_in_any_dtype(training, spellings):
    schema = Schema.infer(pd.concat([pd.DataFrame({"v": training})] * 3))
    encoded = [schema.apply(pd.DataFrame({"v": [value] * n})) for value in spellings for n in (1, 20)]
    for features in encoded:
        assert_same(features[:1], encoded[0])
        assert not features.unseen
        assert not features.unreadable


def test_columns_are_found_by_name_and_ignored_ones_may_be_absent():
    frame = pd.DataFrame({"row id": range(N), "Unit Price": NOISE, "b": NOISE**2})
    schema = Schema.infer(frame)
    assert_same(
        schema.apply(pd.DataFrame({"B ": NOISE**2, "x": 0, "unit_price": NOISE})), schema.apply(frame)
    )
    with pytest.raises(CorralError, match="no column 'Unit Price'"):
        schema.apply(frame[["b"]])
    with pytest.raises(CorralError, match="X has 2 features, but Corral is expecting 3 features as input"):
        schema.apply(np.ones((1, 2)))


@pytest.mark.parametrize(
    ("frequency", "cycles"),
    [
        ("min", ()),
        ("3h", ("hour",)),
        ("D", ("weekday",)),
        ("W", ("season",)),
        ("MS", ("season",)),
        ("YS", ()),
    ],
)
def test_dates_get_only_the_cycles_that_they_span(frequency, cycles):
    assert column_of(pd.date_range("1990-01-01", periods=N, freq=frequency)).cycles == cycles


def test_a_damaged_saved_schema_is_refused():
    saved = Schema.infer(np.c_[NOISE, NOISE]).to_json()
    saved["scaling"]["centre"].pop()
    with pytest.raises(CorralError, match="damaged"):
        Schema.from_json(saved)


def test_reading_imports_no_heavy_library_until_it_is_needed():
    heavy = "{'torch', 'duckdb', 'sklearn', 'scipy', 'python_calamine'}"
    modules = "corral.data.batches, corral.data.predictions, corral.data.diagnostics"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert not {heavy} & set(sys.modules)"], check=True
    )


CELLS = [
    st.floats(),
    st.floats(width=32).map(np.float32),
    st.integers(-(2**70), 2**70),
    st.integers(0, 3),
    st.booleans(),
    st.text(max_size=4),
    st.text("0123456789.,-+e%$( )/:", max_size=10),
    st.dates(),
    st.dates().map(str),
    st.datetimes(),
    st.times(),
    st.timedeltas(dt.timedelta(-1000), dt.timedelta(1000)),
]


@st.composite
def odd_frames(draw):
    n_rows = draw(st.integers(1, 14))
    kinds = draw(st.lists(st.sampled_from([*CELLS, st.one_of(CELLS)]), min_size=1, max_size=3))
    columns = [draw(st.lists(kind | kind | st.none(), min_size=n_rows, max_size=n_rows)) for kind in kinds]
    return pd.DataFrame(dict(zip(["a", "b id", "c"], columns, strict=False)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(odd_frames())
def test_any_frame_gives_finite_features_row_by_row_and_after_saving(frame):
    before = frame.copy()
    try:
        schema = Schema.infer(frame)
    except CorralError:
        return
    features = schema.apply(frame)
    assert not np.isinf(features.numbers).any()
    assert (features.codes < schema.cardinalities).all()
    assert_same(schema.apply(frame.iloc[-1:]), features[-1:])
    assert_same(
        Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False))).apply(frame), features
    )
    assert_same(pickle.loads(pickle.dumps(schema)).apply(frame), features)
    pd.testing.assert_frame_equal(frame, before)


def test_full_width_digits_are_numbers():
    typed = pd.DataFrame({"price": [12.5, -3.0, 700.0, 41.0]})
    written = pd.DataFrame({"price": ["１２．５", "－３", "７００", "41"]})
    np.testing.assert_array_equal(
        Schema.infer(written).apply(written).numbers, Schema.infer(typed).apply(typed).numbers
    )
