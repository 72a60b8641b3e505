import copy
import signal

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import corral
from corral.families.frozen import ActivationCache, can_skip
from corral.families.head import find_probe
from corral.families.template import Template
from corral.training.budget import Budget
from corral.trials.batching import LengthGroupedBatches
from corral.trials.dataset import IndexedData
from corral.tuning.pretrained.averaging import MeanState
from corral.tuning.pretrained.detection import load_model

CPU = torch.device("cpu")
QUICK = {"epochs": 3, "rounds": 1, "batch_size": 24, "verbose": False, "n_jobs": 1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Network(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 12), Block(), Block()) if body is None else copy.deepcopy(body)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.body(x))


def problem(rows, seed=0):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].abs().argmax(1)


@pytest.fixture(scope="module")
def body():
    torch.manual_seed(0)
    return corral.train(Network(), problem(1000, 1), epochs=20, lr=0.02, batch_size=100).model.body


@pytest.fixture(scope="module")
def searched(body):
    calls, rows = [], []
    found = corral.search(
        lambda: calls.append(0) or Network(body), problem(120), callback=rows.append, **QUICK
    )
    return found, calls, rows


def loss_of_model(model):
    x, y = problem(1000, 2)
    return float(nn.functional.cross_entropy(model(x), y).detach())


def test_weights_that_two_calls_agree_on_are_pretrained(body):
    assert load_model(Network, CPU)[1] is None
    assert load_model(lambda: Network(body), CPU, pretrained=False)[1] is None
    assert load_model(Network, CPU, pretrained=True)[1] is not None
    assert load_model(lambda: Network(body), CPU)[1].new == {"head.weight", "head.bias"}
    with pytest.raises(corral.CorralError, match="pretrained must be"):
        load_model(Network, CPU, pretrained="yes")


def test_pretrained_word_vectors_do_not_make_a_pretrained_model():
    vectors = torch.randn(500, 8)
    make = lambda: nn.Sequential(nn.Embedding.from_pretrained(vectors), nn.Linear(8, 2))  # noqa: E731
    assert load_model(make, CPU)[1] is None


def test_a_lazy_head_is_new_and_a_regression_gets_its_least_squares_fit(body):
    x = problem(120)[0]
    with torch.no_grad():
        y = 100 + body(x) @ torch.linspace(-1, 1, 12)[:, None]
    options = QUICK | {"epochs": 1, "loss": "mse"}
    found = corral.search(lambda: nn.Sequential(copy.deepcopy(body), nn.LazyLinear(1)), (x, y), **options)
    assert (found.model(x) - y).square().mean() < 0.01 * y.var()


def test_a_factory_that_seeds_itself_is_searched_from_scratch():
    torch.manual_seed(0)
    untrained = Network()
    found = corral.search(lambda: copy.deepcopy(untrained), problem(120), **QUICK)
    assert "kind" not in found.trials
    assert "from scratch" in found.notes[-1]


def test_the_controls_are_among_the_trials(searched):
    found, calls, rows = searched
    assert list(found.trials["kind"][:4]) == ["probe", "candidate", "plain", "from scratch"]
    assert [row["loss"] for row in rows] == list(found.trials["loss"])
    assert found.trials["winner"].sum() == 1
    assert len(calls) == 2


def test_the_model_is_the_users_own_and_keeps_what_it_knew(searched):
    model = searched[0].model
    assert type(model) is Network
    assert all(each.requires_grad for each in model.parameters())
    assert not any("forward" in vars(layer) or layer.training for layer in model.modules())
    assert loss_of_model(model) < 0.35  # a constant has 1.1


def test_the_settings_train_such_a_model_again(searched, body):
    run = corral.train(Network(body), problem(120), **searched[0].settings)
    assert loss_of_model(run.model) < 0.5


def test_the_report_compares_with_the_controls(searched):
    effects = {each.part: each for each in searched[0].report().findings[0].effects}
    assert effects["Going beyond a plain fine-tune"].verdict == "helped"
    assert "Going beyond the probe" in effects


def test_the_expected_time_comes_before_any_trial(body, capsys):
    def stop(row):
        assert "expected to take" in capsys.readouterr().err
        signal.raise_signal(signal.SIGINT)

    options = QUICK | {"verbose": True, "metric": "accuracy"}
    found = corral.search(lambda: Network(body), problem(120), callback=stop, **options)
    assert found.interrupted
    assert found.metric.value > 0.7
    assert all(map(torch.equal, found.model.body.parameters(), body.parameters()))


def test_a_killed_search_resumes_to_the_same_model(searched, body, tmp_path):
    def kill(row):
        if row["kind"] == "plain":
            raise SystemExit

    options = QUICK | {"checkpoint": tmp_path / "trials.jsonl"}
    with pytest.raises(SystemExit):
        corral.search(lambda: Network(body), problem(120), callback=kill, **options)
    found = corral.search(lambda: Network(body), problem(120), **options)
    assert any("3 came from the checkpoint" in note for note in found.notes)
    assert all(map(torch.equal, found.model.parameters(), searched[0].model.parameters()))


def test_the_probe_is_logistic_regression(body):
    (x, y), model = problem(90), Network(body)
    template = Template(model, frozenset(["head.weight", "head.bias"]))
    probe = find_probe(template, IndexedData((x, y), CPU), "cross_entropy", 16, Budget())
    corral.load_trainable_state(model, probe.head(np.arange(90), penalty=1.0))
    with torch.no_grad():
        features, probabilities = body(x) - body(x).mean(0), model(x).softmax(1)
    features /= features.square().sum(1).mean().sqrt()
    expected = LogisticRegression(C=1.0, tol=1e-8).fit(features, y).predict_proba(features)
    assert np.allclose(probabilities, expected, atol=3e-3)


def test_a_copy_shares_only_the_frozen_weights(body):
    template = Template(Network(body), frozenset())
    pairs = zip(template({"body.0.weight"}).named_parameters(), template.model.parameters(), strict=True)
    assert [name for (name, own), theirs in pairs if own.data_ptr() == theirs.data_ptr()] == ["body.0.weight"]
    assert all(each.requires_grad for each in template.model.parameters())


def test_frozen_blocks_run_once_for_a_batch(body):
    model, x, runs = Network(body), problem(8)[0], []
    expected = model(x), model(-x)
    model.body[1].up.register_forward_hook(lambda *_: runs.append(0))
    ActivationCache().attach(model, ["body.1", "body.2"])
    for _ in range(2):
        assert all(map(torch.equal, (model(x), model(-x)), expected))
    assert len(runs) == 2


def test_blocks_are_not_skipped_if_the_head_reads_them_all(body):
    class Pyramid(Network):
        def forward(self, x):
            lower = self.body[:2](x)
            return self.head(lower + self.body[2](lower))

    assert can_skip(Network(body), ["body.1", "body.2"], problem(4)[0])
    assert not can_skip(Pyramid(body), ["body.1", "body.2"], problem(4)[0])


def test_a_mean_takes_frozen_weights_from_the_start():
    template = Template(nn.Linear(1, 1), frozenset())
    mean = MeanState(template, {"bias": torch.zeros(1)})
    mean = mean.including({"bias": torch.ones(1)}).including(
        {"bias": torch.ones(1), "weight": torch.ones(1, 1)}
    )
    assert torch.allclose(mean.state["bias"], torch.tensor(2 / 3))
    assert torch.allclose(mean.state["weight"], (2 * template.model.weight + 1) / 3)


@pytest.mark.parametrize("fixed", [False, True])
def test_batches_hold_each_row_once_beside_others_of_its_length(fixed):
    batches = LengthGroupedBatches(np.arange(101), np.sort, 4, seed=0, fixed=fixed)
    first, second = sorted(batches), sorted(batches)
    assert sorted(row for batch in first for row in batch) == list(range(101))
    assert np.mean([np.ptp(batch) for batch in first]) < 10
    assert (first == second) == fixed
