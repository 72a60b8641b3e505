"""What the estimators learn from data as it comes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score

import corral
from corral.families import table
from tests.estimators.tables import mixed_table


def classifier(**parameters):
    return corral.CorralClassifier(**{"effort": "fast", "random_state": 0} | parameters)


def regressor(**parameters):
    return corral.CorralRegressor(**{"effort": "fast", "random_state": 0} | parameters)


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_learns_from_mixed_columns(effort):
    (X, y), (new, answers) = mixed_table(), mixed_table(seed=1)
    assert regressor(effort=effort).fit(X, y).score(new, answers) > 0.95


def test_learns_in_bfloat16_too(monkeypatch):
    monkeypatch.setattr(table, "has_bfloat16", lambda device: True)
    (X, y), (new, answers) = mixed_table(150), mixed_table(seed=1)
    assert regressor().fit(X, y).score(new, answers) > 0.9


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_a_target_may_have_any_scale(scale, offset):
    X, y = mixed_table()
    assert r2_score(y, (regressor().fit(X, y * scale + offset).predict(X) - offset) / scale) > 0.9


def test_probabilities_are_about_as_good_as_those_of_the_true_model_family():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 5))
    y = rng.random(6000) < 1 / (1 + np.exp(-X[:, :3].sum(1)))
    ours, oracle = classifier(effort="default"), LogisticRegression()
    losses = [
        log_loss(y[1000:], model.fit(X[:1000], y[:1000]).predict_proba(X[1000:])) for model in (ours, oracle)
    ]
    assert losses[0] < 1.02 * losses[1]
    low, high = ours.scores_["y"].interval
    assert low < losses[0] < high


def test_more_columns_than_rows():
    X = np.random.default_rng(0).normal(size=(160, 300))
    y = np.arange(160) % 2
    X[:, :30] += y[:, None] * 1.5
    assert classifier().fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.9


def test_a_category_of_many_levels_is_learned():
    rng = np.random.default_rng(0)
    shops = rng.integers(300, size=4000)
    X, y = pd.DataFrame({"shop": [f"shop {shop:x}" for shop in shops]}), rng.normal(size=300)[shops]
    assert regressor().fit(X[:3000], y[:3000]).score(X[3000:], y[3000:]) > 0.9


@pytest.mark.parametrize("value", [0.1, 0.0, -100.0, 3e300])
def test_a_constant_target_is_predicted_as_that_constant(value):
    X, _ = mixed_table(30)
    assert set(regressor().fit(X, np.full(30, value)).predict(X)) == {value}


def test_one_class_is_predicted_with_certainty():
    X, _ = mixed_table(30)
    estimator = classifier().fit(X, ["only"] * 30)
    assert set(estimator.predict(X)) == {"only"}
    np.testing.assert_array_equal(estimator.predict_proba(X), np.ones((30, 1)))


def test_columns_that_say_nothing_give_the_average():
    X = pd.DataFrame({"same": [1] * 8, "empty": [None] * 8})
    np.testing.assert_allclose(regressor().fit(X, np.arange(8.0)).predict(X), 3.5)


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 17])
def test_a_handful_of_rows_fits(rows):
    X, y = mixed_table(rows)
    assert np.isfinite(regressor().fit(X, y).predict(X)).all()
    assert np.isfinite(classifier().fit(X, np.arange(rows) % 3).predict_proba(X)).all()


def test_new_gaps_and_new_categories_give_finite_and_equal_predictions():
    X, y = mixed_table()
    estimator = classifier().fit(X, y > 0)
    odd = pd.concat([X.iloc[[0]]] * 2).assign(colour=["mauve", "teal"], size=np.nan, member=pd.NA, empty=3.0)
    first, second = estimator.predict_proba(odd)
    assert np.isfinite(first).all()
    np.testing.assert_allclose(first, second, atol=1e-7)


@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], [-100, 7], [2.0, 5.0], ["1", "2"]])
@pytest.mark.parametrize("wrap", [np.array, list, pd.Series, lambda y: pd.Series(y, dtype="category")])
def test_labels_round_trip(labels, wrap):
    X = np.linspace(-1, 1, 40)[:, None]
    y = [labels[int(x > 0)] for x in X[:, 0]]
    estimator = classifier().fit(X, wrap(y))
    predicted = estimator.predict([[-0.8], [0.8]]).tolist()
    assert predicted == estimator.classes_.tolist() == labels
    assert type(predicted[0]) is type(labels[0])


def test_rows_without_a_target_do_not_count():
    X, y = mixed_table()
    blanked = np.where(np.arange(300) % 3, y, np.nan)
    estimator = regressor().fit(X, blanked)
    assert estimator.scores_["y"].rows == 200
    assert estimator.score(X, y) > 0.9


def test_weights_decide_between_conflicting_rows():
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = np.arange(400) % 2
    probabilities = classifier().fit(X, y, sample_weight=np.where(y, 9.0, 1.0)).predict_proba(X)
    assert probabilities[:, 1].mean() == pytest.approx(0.9, abs=0.03)


def test_a_row_of_zero_weight_has_no_say():
    X, y = mixed_table(80)
    weights = np.arange(80) % 2
    first, second = (regressor().fit(X, np.where(weights, y, junk), weights).predict(X) for junk in (0, 1e9))
    np.testing.assert_array_equal(first, second)


def test_a_fixed_recipe_is_the_one_used():
    X, y = mixed_table()
    recipe = corral.Recipe(
        corral.Dropout(0.1), corral.Mixup(0.2), corral.MaxNorm(3.0), corral.LabelSmoothing(0.05)
    )
    estimator = classifier(recipe=recipe).fit(X, y > 0)
    assert [used for used, _ in estimator.recipes_] == [recipe]
    assert estimator.score(X, y > 0) > 0.9
    assert regressor(recipe=corral.InputNoise(30.0)).fit(X[["size"]], y).score(X[["size"]], y) < 0.3


def test_several_targets_of_mixed_kinds_with_gaps():
    (X, y), (new, answers) = mixed_table(), mixed_table(seed=1)
    targets = pd.DataFrame(
        {"amount": np.where(np.arange(300) % 4, y, np.nan), "sign": np.where(y > 0, "+", "-")}
    )
    predicted = corral.CorralTableModel("fast", random_state=0).fit(X, targets.assign(same=2.5)).predict(new)
    assert r2_score(answers, predicted["amount"]) > 0.85
    assert np.mean(predicted["sign"] == np.where(answers > 0, "+", "-")) > 0.85
    assert set(predicted["same"]) == {2.5}


@pytest.mark.parametrize(
    ("make", "y", "message"),
    [
        (classifier, [0.5, 1, 2, 3], "CorralRegressor"),
        (classifier, ["a", 1, "b", 2], "mixes"),
        (regressor, [1, 2, "three", 4], "'three'"),
        (regressor, [1, 2, np.inf, 4], "inf"),
        (regressor, [np.nan] * 4, "every row"),
        (regressor, [1, 2, 3], "each of the 4 rows"),
    ],
)
def test_bad_targets_are_refused(make, y, message):
    with pytest.raises(corral.CorralError, match=message):
        make().fit(np.eye(4), y)
