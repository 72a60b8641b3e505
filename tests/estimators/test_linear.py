"""Linear members, against scikit-learn's linear models."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import ElasticNet, ElasticNetCV, LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import root_mean_squared_error

import corral
from corral.families import table_presets
from corral.families.linear import LinearFamily
from corral.models.heads import Classification, Regression
from corral.models.linear import LinearInputs
from corral.trials.runner import TrialRunner
from corral.trials.types import Trial
from corral.validation.splits import Split

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def regressor(**options):
    return corral.CorralRegressor("fast", random_state=0, n_jobs=1, **options)


def error_ratio(X, y, rows, oracle, **options):
    model, oracle = regressor().fit(X[:rows], y[:rows], **options), oracle.fit(X[:rows], y[:rows])
    ours, theirs = (root_mean_squared_error(y[rows:], each.predict(X[rows:])) for each in (model, oracle))
    return ours / theirs, ours / model.scores_["y"].loss


@pytest.mark.parametrize(("classes", "elastic_net"), [(0, False), (0, True), (2, False), (3, False)])
def test_each_point_of_a_path_is_scikit_learns_solution(classes, elastic_net):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(120, 6)) + rng.normal(size=(120, 1)), rng.uniform(0.5, 1.5, 120)
    X = ((X - X[:90].mean(0)) / X[:90].std(0)).astype(np.float32)
    y = X[:, 0] - X[:, 1] + rng.normal(size=120)
    y = pd.qcut(y, classes, labels=False) if classes else (y - y.mean()) / y.std()
    task = Classification.fit(y, weights, classes) if classes else Regression(0.0, 1.0, y.min(), y.max())
    family = LinearFamily(LinearInputs(X, X[:, :0] > 0), 0, {"0": task}, {"0": task.encode(y)}, weights)
    trial = Trial(family.configs(90)[elastic_net], Split(np.arange(90), np.arange(90, 120)), 0)
    (result,) = TrialRunner(family).run([trial])
    assert len(result.snapshots) > 1
    for snapshot in result.snapshots:
        (l1, l2), total = snapshot.state["strengths"].tolist(), weights[:90].sum()
        outputs = snapshot.validation.outputs["0"]
        if classes:
            oracle = LogisticRegression(C=1 / (l2 * total), tol=1e-8).fit(X[:90], y[:90], weights[:90])
            ours, theirs = task.predict(task.read_linear(outputs)), oracle.predict_proba(X[90:])
        else:
            oracle = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2)) if l1 else Ridge(l2 * total)
            ours, theirs = outputs[:, 0], oracle.fit(X[:90], y[:90], weights[:90]).predict(X[90:])
        assert root_mean_squared_error(theirs, ours) < 0.02


def test_a_few_useful_columns_are_found_among_thousands():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2000))
    y = X[:, :5].sum(1) + 0.5 * rng.normal(size=400)
    assert error_ratio(X, y, 100, ElasticNetCV(l1_ratio=0.9, eps=0.02, cv=3))[0] < 1.1


def test_a_faint_direction_of_collinear_columns_is_found():
    rng = np.random.default_rng(0)
    sizes, shapes = rng.normal(size=(600, 10)), np.cos(np.arange(10)[:, None] * np.linspace(0, np.pi, 100))
    X = (sizes * 0.5 ** np.arange(10)) @ shapes + 1e-3 * rng.normal(size=(600, 100))
    y = sizes[:, 5] + sizes[:, 8] + 0.2 * rng.normal(size=600)
    assert error_ratio(X, y, 150, RidgeCV(np.logspace(-6, 3, 19)))[0] < 1.03


def test_a_trend_is_followed_as_forward_validation_promised():
    series = np.cumsum(0.5 + np.random.default_rng(0).normal(size=401))
    to_ridge, to_estimate = error_ratio(series[:-1, None], series[1:], 300, Ridge(), times=np.arange(300))
    assert to_ridge < 1.2
    assert 0.8 < to_estimate < 1.2


def long_tailed(rows):
    rng = np.random.default_rng(0)
    X = np.c_[rng.lognormal(size=rows), rng.normal(size=(rows, 2))]
    return X, 3 * X[:, 0] + X[:, 1] + rng.normal(size=rows)


def test_a_long_tailed_input_is_not_clipped():
    assert error_ratio(*long_tailed(600), 300, Ridge())[0] < 1.02


def test_predictions_leave_the_range_but_not_far_nor_past_zero_or_a_cap():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(200, 1))
    free = 1 + 10 * X[:, 0] + 0.1 * rng.normal(size=200)
    model = regressor().fit(X, np.c_[free, np.minimum(free, 10.5)])
    with pytest.warns(corral.CorralWarning, match="far outside"):
        below, above, typo = model.predict(np.array([[-0.8], [1.5], [1e9]]))
    assert 0 <= below.min() <= below.max() < free.min()
    assert above[0] == pytest.approx(16, rel=0.1)
    assert above[1] == pytest.approx(10.5, abs=1e-3)
    assert typo[0] <= free.max() + np.ptp(free)


def test_networks_of_quantiles_keep_the_total_of_a_heavy_tail(monkeypatch):
    portfolio = table_presets.Portfolio((table_presets._SHARP,), members=4, length=0.6)
    monkeypatch.setitem(table_presets.PORTFOLIOS, "fast", portfolio)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    y = np.exp(2 * (X[:, 0] > 0) + 1.5 * rng.normal(size=1000))
    model = regressor(recipe=corral.WeightDecay(0.05)).fit(X, y)
    assert model.recipes_[0][1] > 0.7
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.03)


def test_only_a_model_with_linear_members_needs_format_2(tmp_path):
    X, y = long_tailed(100)
    frame = pd.DataFrame(X).assign(shop=[f"s{row % 70}" for row in range(100)]).rename(columns=str)
    frame, y = pd.concat([frame] * 3), np.tile(y, 3)
    for recipe, expected in [(None, 2), (corral.Dropout(0.1), 1)]:
        model = regressor(recipe=recipe).fit(frame, y)
        model.save(tmp_path / "model")
        assert json.loads((tmp_path / "model" / "model.json").read_text())["corral_format"] == expected
        loaded = corral.load(tmp_path / "model")
        assert loaded.linear_members_ == model.linear_members_
        assert bool(model.linear_members_) == (recipe is None)
        np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
        assert isinstance(loaded.model_.ensemble, torch.nn.Module)
