import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris, load_wine

from corral.data.diagnostics import diagnose
from corral.data.schema import Schema
from corral.data.targets import read_target


def leaks(frame, y):
    schema = Schema.infer(frame)
    return [finding.column for finding in diagnose(schema, schema.apply(frame), read_target(y))]


@pytest.mark.parametrize("load", [load_breast_cancer, load_diabetes, load_iris, load_wine])
def test_ordinary_tables_raise_no_alarm_even_with_copied_rows(load):
    frame, y = load(return_X_y=True, as_frame=True)
    assert leaks(frame, y) == leaks(pd.concat([frame] * 50), pd.concat([y] * 50)) == []


def test_a_column_that_gives_the_target_away_is_pointed_out():
    frame, y = load_diabetes(return_X_y=True, as_frame=True)
    assert leaks(frame.assign(log=np.log(y)), y) == ["log"]
    assert leaks(frame.assign(amount=y), y > 140) == ["amount"]
    assert leaks(frame.assign(word=np.where(y > 140, "p", "q")), y > 140) == ["word"]
    assert leaks(frame.assign(bp=frame["bp"].where(y < 280)), np.digitize(y, [140, 280])) == ["bp"]
