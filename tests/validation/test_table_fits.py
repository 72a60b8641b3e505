"""A table fit's score does not flatter, or the fit says that it may."""

import re

import numpy as np
import pandas as pd
import pytest

import corral
from corral.errors import CorralWarning


def fit(X, y):
    return corral.CorralRegressor("fast", random_state=0, n_jobs=1).fit(X, y)


def figures(caught):
    return [float(each) for each in re.findall(r"RMSE (\d+\.\d+)", str(caught.pop(CorralWarning).message))]


def test_jittered_copies_with_tickets_do_not_flatter():
    rng = np.random.default_rng(0)
    source = np.arange(200) // 4
    X = np.c_[rng.normal(size=(50, 6))[source] + rng.normal(size=(200, 6)) / 1000, rng.permutation(200)]
    assert fit(X, rng.normal(size=50)[source]).scores_["y"].skill < 0.2


def test_repeated_measures_under_any_name_draw_a_warning_with_both_figures():
    rng = np.random.default_rng(0)
    animal, age = np.divmod(np.arange(240), 8)
    weight = age + rng.normal(size=30)[animal] + rng.normal(size=240) / 5
    with pytest.warns(CorralWarning, match=r"groups=X\['b'\]") as caught:
        fit(pd.DataFrame({"a": age, "b": animal}), weight)
    usual, strict = figures(caught)
    assert usual < 0.6 < strict


def test_unrelated_random_walks_draw_a_warning_with_both_figures():
    walks = np.random.default_rng(0).normal(size=(240, 5)).cumsum(axis=0)
    with pytest.warns(CorralWarning, match="times=") as caught:
        fit(walks[:, :4], walks[:, 4])
    usual, strict = figures(caught)
    assert strict > 1.5 * usual
