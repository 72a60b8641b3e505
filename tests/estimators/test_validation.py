"""Validation rows stay held out, and the score reported is honest."""

import os
import signal
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss

import corral
from corral.ensembles.pooling import EnsembleSelector, ValidationRows
from corral.models.heads import Classification
from corral.training.loop import Loop
from corral.trials.runner import TrialRunner
from tests.estimators.tables import mixed_table


def selector_of(labels, logits, **options):
    """``logits`` are each candidate's log odds of class 1."""
    task, ones = Classification.fit(labels, np.ones(len(labels)), 2), np.ones(len(labels))
    outputs = task.read_head(torch.tensor(np.stack([0 * ones, *logits])[..., None]).float())
    return EnsembleSelector(ValidationRows(task, labels, ones, np.arange(len(labels))), outputs, **options)


@pytest.fixture
def splits(monkeypatch):
    """Those of the trials that a fit runs."""
    seen, run = [], TrialRunner.run
    monkeypatch.setattr(
        TrialRunner,
        "run",
        lambda self, trials, *a, **k: (seen.extend(t.split for t in trials), run(self, trials, *a, **k))[1],
    )
    return seen


def test_the_score_is_not_the_one_that_selection_optimised():
    """Among many random outputs, selection finds a mix that seems to beat chance. The score must not."""
    labels = np.arange(200) // 100
    selector = selector_of(labels, np.random.default_rng(0).normal(size=(300, 200)) * 0.7)
    weights, inverse_temperature = selector.select()
    optimised = selector.row_losses(
        torch.tensordot(weights.float(), selector.outputs, 1) * inverse_temperature
    )
    assert optimised.mean() < 0.95 * np.log(2) < np.log(2) < selector.score(selector.cross_fitted).loss


def test_random_labels_show_no_gain_over_a_constant():
    gains = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        estimator = corral.CorralClassifier("fast", random_state=seed)
        score = estimator.fit(rng.normal(size=(200, 10)), rng.integers(2, size=200)).scores_["y"]
        gains.append(1 - score.loss / score.constant_loss)
    assert -0.03 < np.mean(gains) < 0.005


def test_groups_are_held_out_whole():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 10
    X, y = rng.normal(size=(40, 5))[groups] + rng.normal(size=(400, 5)) / 5, rng.normal(size=40)[groups]
    estimator = corral.CorralRegressor("fast", random_state=0)
    assert estimator.fit(X, y).scores_["y"].skill > 0.8
    assert estimator.fit(X, y, groups=groups).scores_["y"].skill < 0.2


def test_copies_of_a_row_do_not_flatter_the_score():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(100, 5)), (3, 1)), np.tile(rng.normal(size=100), 3)
    assert corral.CorralRegressor("fast", random_state=0).fit(X, y).scores_["y"].skill < 0.1


def test_the_interval_allows_for_groups():
    rng, groups = np.random.default_rng(0), np.arange(400) // 10
    X, y = rng.normal(size=(400, 2)), rng.normal(size=40)[groups]
    estimator = corral.CorralRegressor("fast", random_state=0)
    by_rows, by_groups = (
        np.ptp(estimator.fit(X, y, groups=each).scores_["y"].interval) for each in (np.arange(400), groups)
    )
    assert by_groups / by_rows == pytest.approx(10**0.5, rel=0.25)


def test_forward_validation_is_on_later_rows_and_the_model_trains_on_all(splits):
    times = np.random.default_rng(0).permutation(120)
    X = np.random.default_rng(1).normal(size=(120, 2))
    corral.CorralRegressor("fast", random_state=0).fit(X, X[:, 0], times=times)
    assert {len(split.validation) for split in splits} == {0, 20}
    for train, validation in splits:
        assert times[train].max() < times[validation].min() if len(validation) else len(train) == 120


def test_a_validation_set_is_scored_on_but_teaches_nothing():
    (X, y), (X_val, y_val) = mixed_table(), mixed_table(50, seed=1)

    def fit(rows, answers):
        return corral.CorralRegressor("fast", random_state=0).fit(X, y, X_val=rows, y_val=answers)

    sound, odd = fit(X_val, y_val), fit(X_val.assign(tiny=1e9), -y_val)
    assert sound.scores_["y"].rows == 50
    assert sound.scores_["y"].skill > 0.9 > 0.1 > odd.scores_["y"].skill
    assert sound.schema_.to_json() == odd.schema_.to_json()
    np.testing.assert_equal(vars(sound.model_.encoder)["edges"], vars(odd.model_.encoder)["edges"])
    (first,), (second,) = sound.model_.ensemble.tasks, odd.model_.ensemble.tasks
    assert replace(first, limits=None) == replace(second, limits=None)  # validation does choose the limits


def test_the_only_row_of_a_class_is_trained_on_by_every_member(splits):
    X, signal_ = mixed_table(60)
    y = np.where(signal_ > 0, "high", "low").astype(object)
    y[7] = "lone"
    estimator = corral.CorralClassifier("fast", random_state=0).fit(X, y)
    assert splits
    assert all(7 in split.train for split in splits)
    assert estimator.predict_proba(X)[:, estimator.classes_.tolist().index("lone")].argmax() == 7


def test_a_time_limit_shortens_training():
    X, y = mixed_table(2000)
    estimator = corral.CorralRegressor("high", random_state=0, time_limit=1e-3).fit(X, y)
    assert all(each.origin.steps <= 2 for each in estimator.model_.ensemble.populations)
    assert np.isfinite(estimator.predict(X)).all()


def test_a_short_time_limit_samples_many_rows_but_keeps_scarce_labels():
    X = np.random.default_rng(0).normal(size=(120_000, 100)).astype(np.float32)
    y = np.where(np.arange(len(X)) % 400, np.nan, X[:, 0])
    estimator = corral.CorralRegressor("fast", random_state=0, time_limit=0.1).fit(X, y)
    assert estimator.notes_[0] == "The time limit allowed a sample of 50,300 of the 120,000 rows."
    assert estimator.scores_["y"].rows == 300


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_leaves_the_best_model_so_far(monkeypatch, n_jobs):
    train_step, sent = Loop._train_step, []

    def interrupting(loop, rate):
        if loop.step == 30 and not sent:
            sent.append(True)
            os.kill(os.getpid(), signal.SIGINT)
        train_step(loop, rate)

    monkeypatch.setattr(Loop, "_train_step", interrupting)
    X, y = mixed_table(2000)
    y = abs(y)  # which linear members cannot fit
    estimator = corral.CorralRegressor("high", random_state=0, n_jobs=n_jobs)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    assert max(each.origin.steps for each in estimator.model_.ensemble.populations) < 200
    assert estimator.score(X, y) > 0.7
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_overconfident_network_that_ranks_well_is_softened_and_chosen():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=4000) * 2
    labels = (logits + rng.logistic(size=4000) > 0).astype(int)
    selector = selector_of(labels, [logits / 0.3, logits + rng.normal(size=4000)])
    weights, inverse_temperature = selector.select()
    assert float(weights[1]) * inverse_temperature == pytest.approx(0.3, abs=0.04)
    assert selector.score(selector.cross_fitted).loss == pytest.approx(
        log_loss(labels, expit(logits)), abs=0.003
    )


@pytest.mark.parametrize("most_kept", [1, 3, 8])
def test_an_ensemble_keeps_no_more_candidates_than_it_may(most_kept):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=4000) * 2
    labels = (logits + rng.logistic(size=4000) > 0).astype(int)
    torch.use_deterministic_algorithms(True)
    try:
        weights, _ = selector_of(
            labels, logits + 2 * rng.normal(size=(12, 4000)), most_kept=most_kept
        ).select()
    finally:
        torch.use_deterministic_algorithms(False)
    assert weights[1:].count_nonzero() == most_kept
    assert weights.sum() == pytest.approx(1)


def test_targets_that_share_a_name_are_validated_by_position():
    X, y = mixed_table(80)
    y = pd.DataFrame(np.column_stack([y, -y]), columns=["y", "y"])
    model = corral.CorralRegressor("fast", random_state=0).fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])
    assert [score.skill > 0.3 for score in model.model_.scores] == [True, True]
