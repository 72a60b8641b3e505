import numpy as np
import pandas as pd
import pytest

from corral.data.targets import read_target
from corral.errors import CorralError


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["cat", "dog"], "classification"),
        ([True, False], "classification"),
        ([2.5, 4], "classification"),
        (range(1, 9), "classification"),
        (["0", "1", "2", "3+"], "classification"),
        ([f"{i:03}" for i in range(30)], "classification"),
        (range(3, 10), "regression"),
        (range(30), "regression"),
        (["0,5", "1,5", "2,5"], "regression"),
        ([7.5], "regression"),
    ],
)
def test_task(values, task):
    target = read_target(list(values) * 5)
    assert target.task == task
    assert target.reason


def test_labels_keep_their_commonest_spelling_and_blanks_stay_gaps():
    target = read_target(["Cat", "cat ", "Cat", "", None, "None", "None"])
    assert target.values.tolist() == ["Cat", "Cat", "Cat", None, None, "None", "None"]
    assert (
        target.reason == "its values are words; merged 'cat' into the commonest spelling; no value in 2 rows"
    )
    assert read_target(["CAT"], "classification", classes=target.classes).values.tolist() == ["Cat"]


def test_numeric_labels_sort_as_numbers_and_an_alphabet_keeps_its_cases():
    assert read_target(["10", "1.50", "9", "-"], "classification").classes == ("1.50", "9", "10")
    assert read_target([1.0, 0.0, np.nan]).classes == ("0", "1")
    assert len(read_target(list("abcdefghABCDEFGH")).classes) == 16


def test_the_override_and_gap_markers_are_honoured():
    target = read_target(["1", "0", "-200,0", "?"], "regression", na_values=-200)
    np.testing.assert_array_equal(target.values, [1, 0, np.nan, np.nan])


@pytest.mark.parametrize(
    ("values", "task", "message"),
    [
        ([*map(str, range(50)), "5O"], None, "row 51 has '5O'"),
        (["0", "1"] * 20 + ["l"], None, "row 41 has 'l'"),
        ([1.5, 2.5, np.inf], None, "row 3 has 'inf'"),
        (["a", "b"], "regression", "row 1 has 'a'"),
        (["", "NA"], None, "every row is blank"),
        ([f"name {i}" for i in range(50)], None, "Classes must recur"),
        (pd.date_range("2024", periods=3), None, "holds dates"),
        (range(10_001), "classification", "10,000 classes"),
    ],
)
def test_unusable_targets_are_refused(values, task, message):
    with pytest.raises(CorralError, match=message):
        read_target(pd.Series(values), task)
