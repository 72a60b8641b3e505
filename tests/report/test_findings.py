from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import corral
from corral.report.arms import Rows, paired
from corral.training.loop import Loop
from tests.tuning.problems import Perceptron, Recurrent, counting, noisy

search = partial(corral.search, rounds=1, n_jobs=1)
IDLE, USEFUL = corral.InputNoise(1e-6), corral.GroupLasso(0.02, on="body.0", over="inputs")


@pytest.fixture(scope="module")
def found():
    x, y = noisy(500, columns=60)
    x[:, -1] = x[:, 2] - x[:, 3]
    return search(
        partial(Perceptron, 60), (x, y), space=corral.Space(IDLE, USEFUL), lr=0.01, epochs=20, seed=1
    )


@pytest.fixture(scope="module")
def report(found):
    return found.report(effort=12)


def test_the_part_that_matters_is_told_from_the_one_that_does_not(report):
    (findings,) = report.findings
    verdicts = {effect.part: effect.verdict for effect in findings.effects}
    assert (findings.fit, findings.has_skill, findings.overall.verdict) == ("overfits", True, "helped")
    assert (verdicts[repr(USEFUL)], verdicts[repr(IDLE)]) == ("helped", "no measurable effect")
    assert [(curve.part, curve.strengths) for curve in findings.strengths] == [
        (repr(USEFUL), [0, 0.0067, 0.02, 0.06])
    ]
    assert findings.decompositions["regularized"].variance < 0.75 * findings.decompositions["plain"].variance
    assert sum(findings.decompositions["plain"]) == pytest.approx(1)


def test_it_shows_the_inputs_kept_and_what_made_the_problem_well_posed(report):
    assert set(list(report.selection.kept)[:2]) == {"input 0", "input 1"}
    assert len(report.selection.dropped) > 10
    assert (report.constraints.columns, report.constraints.rank) == (60, 59)
    assert report.findings[0].separable
    assert "GroupLasso made it well posed" in report.to_html()


def test_the_figures_come_as_data(report):
    frames = report.frames()
    assert set(frames) == {
        "effects",
        "bias_variance",
        "curves",
        "strengths",
        "calibration",
        "classes",
        "features",
    }
    assert frames["effects"].eval("low <= value <= high").all()
    assert frames["calibration"].rows.sum() == frames["classes"].rows.sum() == 100


def test_the_code_on_the_page_runs(report):
    names = {"make_model": partial(Perceptron, 60)}
    exec(report.code, names | {"data": noisy(32, columns=60), "valid": noisy(32, columns=60)}, names)
    assert names["recipe"] == corral.Recipe(IDLE, USEFUL)


def test_every_ablation_trains_as_long_as_its_baseline(found, monkeypatch):
    loops, step = {}, Loop._train_step
    monkeypatch.setattr(Loop, "_train_step", lambda loop, rate: (loops.setdefault(loop), step(loop, rate)))
    notes = found.report(effort=0.5).notes
    *ablations, on_halves = (loop.step for loop in loops)
    assert len(ablations) > 1
    assert set(ablations) == {ablations[0]}
    assert on_halves == (ablations[0] + 1) // 2
    assert "It is shorter than" in notes[-1]


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_show_no_skill_and_no_gain(seed):
    x, y = noisy(300, seed)[0], noisy(300, seed + 10)[1]
    report = search(Perceptron, (x, y), epochs=10, rounds=2, batch_size=60, seed=seed).report()
    (findings,) = report.findings
    assert not findings.has_skill
    assert findings.estimate.high > findings.constant_loss == pytest.approx(np.log(2), abs=0.02)
    assert findings.overall.verdict == "no measurable effect"
    assert "no skill over a constant predictor" in repr(report)


def test_a_line_through_a_parabola_underfits():
    x, _ = noisy(400, columns=2)
    y = 50 + x[:, 0] + 2 * x[:, 1] ** 2
    found = search(lambda: nn.Linear(2, 1), (x, y - 52), loss="mse", space=corral.Space(), lr=0.03, epochs=10)
    (findings,) = found.report(effort=8).findings
    assert findings.fit == "underfits"
    assert findings.decompositions["plain"].bias > 0.9
    assert len(findings.residuals["residual"]) == 80


def test_the_constant_predictor_of_tokens_is_their_frequency():
    found = search(Recurrent, counting(), space=corral.Space(corral.Dropout(0.1)), lr=0.03, epochs=10)
    (findings,) = found.report(effort=3).findings
    assert findings.has_skill
    assert findings.constant_loss == pytest.approx(np.log(7), abs=0.05)


def test_the_metric_is_reported_and_can_show_skill():
    x, y = noisy(400)
    found = search(Perceptron, (x, y), space=corral.Space(), lr=0.01, epochs=5, metric="roc_auc")
    (findings,) = found.report(effort=0.3).findings
    assert findings.skill == ("roc_auc", found.metric.value, 0.5)
    assert findings.has_skill


def test_paired_intervals_cover_the_truth_where_rows_come_in_groups():
    random, units = np.random.default_rng(0), np.arange(400) // 10
    rows, covered = Rows(np.ones(400), units, np.ones((2, 400), bool), np.zeros(400)), 0
    for _ in range(300):
        gains = 0.3 + random.normal(size=40)[units] + random.normal(size=(2, 400))
        gain = paired(rows, gains, np.zeros((2, 400)))
        covered += gain.low < 0.3 < gain.high
    assert 0.92 < covered / 300 < 0.99


def test_a_report_leaves_the_global_generator_alone(found):
    state = torch.get_rng_state()
    assert found.report(effort=0.1).findings == found.report(effort=0.1).findings
    assert torch.equal(state, torch.get_rng_state())
