"""Held-out rows stay held out, and the score reported is honest."""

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
from corral.data.schema import Schema
from corral.estimators.labels import read_classes
from corral.estimators.preparation import Answers, Rows, prepare
from corral.training.budget import Budget
from corral.training.loop import Loop
from corral.tuning.tables.candidates import Candidate, start_loop
from corral.tuning.tables.dispatch import train_candidates
from corral.tuning.tables.pooling import Judge
from corral.tuning.tables.portfolio import PLANS, candidates_for
from tests.estimators.tables import mixed_table


def problem_of(X, y, **rows):
    schema = Schema.infer(X)
    rows = Rows(schema.apply(X), Answers([read_classes(pd.Series(y))], np.ones(len(y)), **rows))
    return prepare(rows, None, schema.cardinalities, 4, 0, torch.device("cpu"))[1]


def test_the_score_is_not_the_one_that_selection_optimised():
    """Among many random opinions, selection finds a pool that seems to beat chance. The score must not."""
    rng = np.random.default_rng(0)
    problem = problem_of(rng.normal(size=(200, 2)), np.arange(200) % 2)
    opinions = (torch.from_numpy(rng.normal(size=(300, 200, 2))).float() / 2).log_softmax(-1)
    judge = Judge(problem, 0, torch.cat([problem.tasks[0].default_opinion().expand(1, 200, 2), opinions]))
    shares, sharpness = judge.pool()
    optimised = torch.nn.functional.cross_entropy(
        torch.tensordot(shares.float(), judge.opinions, 1) * sharpness, judge.target
    )
    assert optimised < 0.95 * np.log(2) < np.log(2) < judge.score().loss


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
    X, y = rng.normal(size=(40, 5))[groups] + rng.normal(size=(400, 5)) / 100, rng.normal(size=40)[groups]
    estimator = corral.CorralRegressor("fast", random_state=0)
    assert estimator.fit(X, y).scores_["y"].skill > 0.8
    assert estimator.fit(X, y, groups=groups).scores_["y"].skill < 0.2


def test_copies_of_a_row_do_not_flatter_the_score():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(100, 5)), (3, 1)), np.tile(rng.normal(size=100), 3)
    assert corral.CorralRegressor("fast", random_state=0).fit(X, y).scores_["y"].skill < 0.1


def test_forward_validation_judges_on_later_rows_and_serves_from_all():
    times = np.random.default_rng(0).permutation(120)
    splits = problem_of(np.random.default_rng(1).normal(size=(120, 2)), times % 2, times=times).splits
    assert {split.serves for split in splits} == {True, False}
    for split in splits:
        assert len(split.train) == 120 if split.serves else times[split.train].max() < times[split.held].min()


def test_a_validation_set_is_scored_on_but_teaches_nothing():
    (X, y), (X_val, y_val) = mixed_table(), mixed_table(50, seed=1)

    def fit(rows, answers):
        return corral.CorralRegressor("fast", random_state=0).fit(X, y, X_val=rows, y_val=answers)

    sound, odd = fit(X_val, y_val), fit(X_val.assign(tiny=1e9), -y_val)
    assert sound.scores_["y"].rows == 50
    assert sound.scores_["y"].skill > 0.9 > 0.1 > odd.scores_["y"].skill
    assert sound.schema_.to_json() == odd.schema_.to_json()
    np.testing.assert_equal(vars(sound.model_.encoder)["edges"], vars(odd.model_.encoder)["edges"])
    assert sound.model_.ensemble.tasks == odd.model_.ensemble.tasks


def test_the_only_row_of_a_class_is_trained_on_by_every_member():
    X, signal_ = mixed_table(60)
    y = np.where(signal_ > 0, "high", "low").astype(object)
    y[7] = "lone"
    assert all(7 in split.train for split in problem_of(X, y).splits)
    estimator = corral.CorralClassifier("fast", random_state=0).fit(X, y)
    assert estimator.predict_proba(X)[:, estimator.classes_.tolist().index("lone")].argmax() == 7


def test_a_candidate_trains_alike_alone_and_beside_another():
    X, y = mixed_table(100)
    problem = problem_of(X, y > 0)
    first, second = candidates_for(problem, replace(PLANS["default"], variants=2))[2:4]
    assert first.shape == second.shape
    both, alone = start_loop(problem, [first, second], range(8)), start_loop(problem, [second], range(4, 8))
    both.advance(0.05), alone.advance(0.05)
    for name, values in alone.objective.model.state_dict().items():
        torch.testing.assert_close(both.objective.model.state_dict()[name][4:], values, rtol=1e-3, atol=1e-4)


def test_a_candidate_that_diverges_is_dropped_without_touching_the_rest():
    X, y = mixed_table(100)
    problem = problem_of(X, y > 0)
    sound = candidates_for(problem, PLANS["fast"])[0]
    wild = Candidate(sound.recipe, *sound.shape, muon_rate=1e30)
    expected, _ = train_candidates(problem, [sound, sound], 0, Budget(), 1)
    kept, dropped = train_candidates(problem, [sound, wild], 0, Budget(), 1)
    assert not dropped
    torch.testing.assert_close(kept[-1].state, expected[-1].state, rtol=0, atol=0)


def test_a_time_limit_shortens_training():
    X, y = mixed_table(2000)
    estimator = corral.CorralRegressor("high", random_state=0, time_limit=1e-3).fit(X, y)
    assert all(team.steps <= 2 for team in estimator.model_.ensemble.teams)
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
    estimator = corral.CorralRegressor("high", random_state=0, n_jobs=n_jobs)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    assert max(team.steps for team in estimator.model_.ensemble.teams) < 200
    assert estimator.score(X, y) > 0.7
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_overconfident_network_that_ranks_well_is_softened_and_chosen():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=4000) * 2
    problem = problem_of(logits[:, None], (logits + rng.logistic(size=4000) > 0).astype(int))
    (task,), guesses = problem.tasks, [0 * logits, logits / 0.3, logits + rng.normal(size=4000)]
    judge = Judge(problem, 0, task.opinion(torch.tensor(np.stack(guesses)[..., None]).float()))
    shares, sharpness = judge.pool()
    assert float(shares[1]) * sharpness == pytest.approx(0.3, abs=0.04)
    assert judge.score().loss == pytest.approx(log_loss(problem.values[0], expit(logits)), abs=0.003)


@pytest.mark.parametrize("most_kept", [1, 3, 8])
def test_a_pool_keeps_no_more_opinions_than_it_may(most_kept):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=4000) * 2
    problem = problem_of(logits[:, None], (logits + rng.logistic(size=4000) > 0).astype(int))
    guesses = np.stack([0 * logits, *(logits + 2 * rng.normal(size=(12, 4000)))])
    opinions = problem.tasks[0].opinion(torch.tensor(guesses[..., None]).float())
    shares, _ = Judge(problem, 0, opinions, most_kept).pool()
    assert shares[1:].count_nonzero() == most_kept
    assert shares.sum() == pytest.approx(1)


def test_targets_that_share_a_name_are_validated_by_position():
    X, y = mixed_table(80)
    y = pd.DataFrame(np.column_stack([y, -y]), columns=["y", "y"])
    model = corral.CorralRegressor("fast", random_state=0).fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])
    assert [score.skill > 0.3 for score in model.model_.scores] == [True, True]
