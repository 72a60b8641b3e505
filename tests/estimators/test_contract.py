"""The estimators as scikit-learn expects them."""

import pickle
import random
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import corral
from tests.estimators.tables import mixed_table


def expected_failures(estimator):
    return {
        "check_sample_weight_equivalence_on_dense_data": "Repeating a row changes the folds and the batches.",
    }


@parametrize_with_checks(
    [corral.CorralClassifier("fast", n_jobs=1), corral.CorralRegressor("fast", n_jobs=1)],
    expected_failed_checks=expected_failures,
    xfail_strict=False,  # on noise both fits may be the same constant
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_works_in_a_pipeline_under_cross_validation():
    pipeline = make_pipeline(StandardScaler(), corral.CorralClassifier("fast", random_state=0))
    assert cross_val_score(pipeline, *load_iris(return_X_y=True), cv=3).min() > 0.9


def test_a_seed_gives_one_result_whatever_n_jobs_is():
    X, y = mixed_table()
    one, two, other = (
        corral.CorralRegressor(random_state=seed, n_jobs=jobs).fit(X, y).predict(X)
        for seed, jobs in [(0, 1), (0, 2), (1, 1)]
    )
    np.testing.assert_array_equal(one, two)
    assert not np.array_equal(one, other)


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("random_state", [None, 0])
def test_global_state_is_left_alone(n_jobs, random_state):
    def state():
        denormals_kept = bool(torch.tensor(1e-30) * 1e-10 > 0)
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, torch.get_num_threads(), denormals_kept

    X, y = mixed_table(60)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        before = state()
        corral.CorralRegressor("fast", random_state=random_state, n_jobs=n_jobs).fit(X, y).predict(X)
        assert state() == before
    finally:
        torch.set_num_threads(threads)


@contextmanager
def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), double_by_default]
)
def test_the_callers_torch_mode_changes_nothing(mode):
    X, y = mixed_table(60)
    estimator = corral.CorralRegressor("fast", random_state=0, n_jobs=1)
    expected = estimator.fit(X, y).predict(X)
    with mode():
        np.testing.assert_array_equal(estimator.fit(X, y).predict(X), expected)


def test_a_rows_prediction_does_not_depend_on_the_other_rows():
    X, y = mixed_table()
    estimator = corral.CorralClassifier("fast", random_state=0).fit(X, y > 0)
    together = estimator.predict_proba(X)
    alone = np.vstack([estimator.predict_proba(X.iloc[[row]]) for row in range(20)])
    np.testing.assert_allclose(alone, together[:20], atol=1e-6)
    X.loc[1:, "size"] = 1e300
    np.testing.assert_array_equal(estimator.predict_proba(X)[0], together[0])


def test_a_pickle_predicts_the_same_and_holds_no_rows():
    X, y = mixed_table()
    estimator = corral.CorralRegressor("fast", random_state=0).fit(X, y)
    pickled = pickle.dumps(estimator)
    np.testing.assert_array_equal(pickle.loads(pickled).predict(X), estimator.predict(X))
    assert b"row-0-" not in pickled
    for population in estimator.model_.ensemble.populations:
        assert {values.device.type for values in population.network.state_dict().values()} == {"cpu"}


def test_a_pickles_size_does_not_follow_the_rows():
    def size_beside_the_networks(rows):
        X = np.random.default_rng(0).normal(size=(rows, 4))
        estimator = corral.CorralRegressor("fast", random_state=0, time_limit=0.3).fit(X, X[:, 0])
        estimator.model_ = replace(estimator.model_, ensemble=None)
        return len(pickle.dumps(estimator))

    assert size_beside_the_networks(100_000) < 1.2 * size_beside_the_networks(20_000)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"effort": "max"}, "effort must be one of"),
        ({"time_limit": -1}, "time_limit"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"device": "abacus"}, "device"),
        ({"recipe": "dropout"}, "holds regularizers"),
        ({"recipe": corral.LabelSmoothing(0.1)}, "needs class labels"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.CorralRegressor(**parameters).fit(*mixed_table(40))
