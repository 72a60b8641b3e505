import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch.nn.functional as F

import corral
from corral.training.loop import Loop
from tests.tuning.problems import Perceptron, noisy, same_weights

run = partial(corral.search, Perceptron, epochs=8, rounds=2, n_jobs=1)

KILLED_SEARCH = """
import os, signal, sys
from corral.trials.journal import Journal
from tests.tuning.test_resuming import noisy, run

add, added = Journal.add_result, []

def add_then_die(*arguments):
    added.append(add(*arguments))
    if len(added) == 19:
        os.kill(os.getpid(), signal.SIGKILL)

Journal.add_result = add_then_die
run(noisy(), checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_search_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "trials.json"
    killed = subprocess.run([sys.executable, "-c", KILLED_SEARCH, path], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    resumed, whole = run(noisy(), checkpoint=path), run(noisy())
    assert "19 came from the checkpoint" in " ".join(resumed.notes)
    assert (resumed.recipe, resumed.lr) == (whole.recipe, whole.lr)
    assert resumed.trials.score.tolist() == pytest.approx(whole.trials.score.tolist(), rel=1e-4)
    assert same_weights(resumed.model, whole.model)


@pytest.mark.parametrize("change", ["label", "seed", "entry", "header", "attribute", "closure"])
def test_a_checkpoint_that_does_not_match_is_not_used(tmp_path, change):
    path, (x, y) = tmp_path / "trials.json", noisy()

    def search(seed=0, unused=0, scale=1.0):
        def make_model():
            model = Perceptron()
            model.setting = unused
            return model

        def metric(output, y):
            return scale * F.cross_entropy(output, y)

        return corral.search(
            make_model, (x, y), epochs=1, rounds=1, n_jobs=1, seed=seed, metric=metric, checkpoint=path
        )

    search()
    text, options = (
        path.read_text(),
        {"seed": {"seed": 1}, "attribute": {"unused": 1}, "closure": {"scale": -1.0}},
    )
    if change == "label":
        y[7] = 1 - y[7]
    path.write_text({"entry": text.replace('"step": ', '"step": 1'), "header": text[:40]}.get(change, text))
    with pytest.warns(corral.CorralWarning, match="starts afresh"):
        found = search(**options.get(change, {}))
    assert "checkpoint" not in " ".join(found.notes)


@pytest.mark.filterwarnings("error")
def test_a_line_that_a_kill_tore_costs_only_its_own_trial(tmp_path):
    path = tmp_path / "trials.json"
    trials = len(run(noisy(), checkpoint=path, rounds=1, epochs=1).trials)
    path.write_bytes(path.read_bytes()[:-50])
    for resumed in (trials - 1, trials):
        assert f"{resumed} came from" in " ".join(run(noisy(), checkpoint=path, rounds=1, epochs=1).notes)


def test_a_timed_search_keeps_its_plan_on_a_faster_machine(tmp_path, monkeypatch):
    clock, step, found = [0.0], Loop._train_step, []
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock))
    for pace in (0.03, 0.02):
        clock[:] = []
        monkeypatch.setattr(Loop, "_train_step", lambda *args, pace=pace: (clock.append(pace), step(*args)))
        found.append(run(noisy(), time_limit=8, epochs=None, rounds=1, checkpoint=tmp_path / "trials.json"))
    assert len(found[0].trials)
    assert found[1].trials.equals(found[0].trials)


def test_a_checkpoint_never_replaces_another_file(tmp_path):
    (path := tmp_path / "mine.json").write_text("{}")
    with pytest.raises(corral.CorralError, match="something else"):
        run(noisy(), checkpoint=path)
    assert path.read_text() == "{}"


@pytest.mark.parametrize(("at_step", "note"), [(70, "best trial so far"), (230, "final training was")])
def test_ctrl_c_returns_the_best_model_so_far(monkeypatch, at_step, note):
    steps, step = [], Loop._train_step

    def interrupted_step(loop, rate):
        steps.append(step(loop, rate))
        if len(steps) == at_step:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Loop, "_train_step", interrupted_step)
    found = run(noisy(), lr=0.01, epochs=10)
    x, y = noisy(1000, seed=1)
    assert found.interrupted
    assert len(steps) == at_step
    assert note in " ".join(found.notes)
    assert F.cross_entropy(found.model(x), y) < 0.6
