import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import corral
from corral.families import profile
from corral.training.loop import Loop
from corral.trials import runner
from tests.tuning.problems import Perceptron, Recurrent, counting, noisy, same_weights

quick = partial(corral.search, epochs=6, rounds=1, n_jobs=1)


@pytest.fixture(scope="module")
def found():
    return corral.search(Perceptron, noisy(600), epochs=24, lr=(0.003, 0.1), batch_size=64, n_jobs=1)


def test_it_beats_the_plain_network_and_knows_its_own_loss(found):
    x, y = noisy(4000, seed=1)
    torch.manual_seed(0)
    plain = corral.train(Perceptron(), noisy(600), epochs=24, lr=0.017, batch_size=64).model
    loss = F.cross_entropy(found.model(x), y).item()
    assert loss < 0.8 * F.cross_entropy(plain(x), y).item()
    assert found.loss.low < loss < found.loss.high


def test_the_model_is_the_users_own(found):
    assert type(found.model) is Perceptron
    assert not found.model.training
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in found.model.modules())
    Perceptron().load_state_dict(found.model.state_dict())


def test_the_trials_hold_the_plain_network_and_the_winner(found):
    trials = found.trials
    assert {"round", "steps", "score", "lr", "Dropout", "WeightDecay"} <= set(trials)
    assert corral.Recipe() in list(trials.recipe)
    assert found.recipe in list(trials[trials["round"] == 3].recipe)
    assert trials.groupby("round").steps.nunique().eq(1).all()
    assert trials.lr.nunique() > 2


@pytest.mark.parametrize("own_dropout", [0.0, 0.3])
def test_a_seed_gives_one_result_whatever_n_jobs_is(own_dropout):
    run, state = partial(quick, partial(Perceptron, own_dropout=own_dropout), noisy()), torch.get_rng_state()
    one, two, other = run(), run(n_jobs=2), run(seed=1)
    assert same_weights(one.model, two.model)
    assert one.trials.drop(columns="seconds").equals(two.trials.drop(columns="seconds"))
    assert not same_weights(one.model, other.model)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("free_bytes", "members"), [(10**10, 8), (1, 1)])
def test_members_are_stacked_as_far_as_memory_allows_to_the_same_effect(monkeypatch, free_bytes, members):
    reference, sizes, step = quick(Perceptron, noisy()).trials, set(), Loop._train_step
    monkeypatch.setattr(runner, "available_memory", lambda: free_bytes)
    monkeypatch.setattr(
        Loop,
        "_train_step",
        lambda loop, rate: (sizes.add(getattr(loop.objective.model, "size", 1)), step(loop, rate)),
    )
    trials = quick(Perceptron, noisy()).trials
    assert max(sizes) == members
    assert trials.score[:4].tolist() == pytest.approx(reference.score[:4].tolist(), rel=1e-3)


@pytest.mark.parametrize(("limit", "seconds_a_step"), [(10, 0.01), (10, 0.05), (10, 0.2)])
def test_the_work_is_sized_to_the_time_limit(monkeypatch, limit, seconds_a_step):
    clock, step = [0.0], Loop._train_step

    def slow_step(loop, rate):
        clock[0] += seconds_a_step
        step(loop, rate)

    monkeypatch.setattr(Loop, "_train_step", slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    found = corral.search(Perceptron, noisy(), time_limit=limit, n_jobs=1)
    assert 0.9 * limit <= clock[0] <= 1.1 * limit
    assert len(found.trials) or "no time" in " ".join(found.notes)


def test_with_time_for_one_final_network_it_goes_on_to_every_row(monkeypatch):
    clock, step, runs = [0.0], Loop._train_step, {}

    def slow_step(loop, rate):
        clock[0] += 0.05
        if not loop.step:
            runs[loop] = loop.objective.model(x[:50]).detach()
        step(loop, rate)

    x, y = counting()
    monkeypatch.setattr(Loop, "_train_step", slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    found = corral.search(Recurrent, (x, y), time_limit=10, lr=0.03, space=corral.Space(), n_jobs=1)
    (scored, _), (continuation, first_output) = list(runs.items())[-2:]
    assert found.steps == scored.step + continuation.step > 100
    assert torch.equal(first_output.argmax(-1), y[:50])
    assert f"{continuation.step} more steps on every row" in " ".join(found.notes)
    assert torch.equal(found.model(x).argmax(-1), y)


def test_a_network_that_peaks_early_does_not_overfit_in_its_continuation(monkeypatch):
    clock, step = [0.0], Loop._train_step
    monkeypatch.setattr(Loop, "_train_step", lambda *args: (clock.append(0.02), step(*args)))
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock))
    options = {"space": corral.Space(), "optimizer": torch.optim.Adam, "lr": 0.01}
    found = corral.search(Perceptron, noisy(), time_limit=10, n_jobs=1, **options)
    x, y = noisy(1000, seed=1)
    assert "overfitted early" in " ".join(found.notes)
    assert 9 <= sum(clock) <= 11
    assert F.cross_entropy(found.model(x), y) < 0.5


def test_tokens_get_the_regularizers_for_sequences():
    x, y = counting()
    found = quick(Recurrent, (x, y), epochs=15, lr=0.03)
    parts = [each.part for each in found.space.ranges]
    assert {nn.Embedding, "*weight_hh*"} <= {getattr(part, "on", None) for part in parts}
    assert not any(isinstance(part, corral.InputNoise | corral.Mixup) for part in parts)
    assert torch.equal(found.model(x).argmax(-1), y)


@pytest.mark.filterwarnings("error")
def test_a_transformer_with_tied_weights_keeps_its_tie():
    def make_model():
        embedding, head = nn.Embedding(7, 8), nn.Linear(8, 7)
        head.weight = embedding.weight
        return nn.Sequential(embedding, nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), head)

    found = quick(make_model, counting(), lr=0.1, epochs=10)
    assert found.model[0].weight is found.model[2].weight
    assert found.sharpness == 1  # scaling the head would change the embedding
    assert found.loss.value < 1


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
        lambda x, y: DataLoader(TensorDataset(x, y), 20, shuffle=True),
        lambda x, y: ({"x": x}, y, torch.ones(len(x))),
    ],
    ids=["dataset", "loader", "dict and weights"],
)
def test_each_form_of_data_is_learned(form):
    x, y = noisy(1000, seed=1)
    assert (quick(Perceptron, form(*noisy()), lr=0.01).model(x).argmax(1) == y).float().mean() > 0.72


def test_several_tasks_with_missing_targets_and_a_loss_of_ones_own():
    class TwoHeads(Perceptron):
        def forward(self, x):
            output = super().forward(x)
            return {"kind": output[:, :2], "size": output[:, 2:]}

    x, y = noisy()
    size = x[:, 2].where(x[:, 3] > -1, torch.nan)
    losses = {
        "kind": "cross_entropy",
        "size": lambda output, y: F.l1_loss(output.squeeze(), y, reduction="none"),
    }
    found = quick(partial(TwoHeads, outputs=3), (x, {"kind": y, "size": size}), loss=losses, lr=0.02)
    assert F.l1_loss(found.model(x)["size"].squeeze(), x[:, 2]) < 0.4
    assert found.report(effort=0.3).findings[0].has_skill


def test_a_space_of_ones_own_with_fixed_parts_an_optimizer_and_a_metric():
    made = []

    def optimizer(parameters, lr):
        made.append(lr)
        return torch.optim.SGD(parameters, lr, momentum=0.9)

    space = corral.Space(
        corral.Range(corral.ActivationNoise(0.1), 0.05, 0.4), corral.Range(corral.MaxNorm(2), 1, 4)
    )
    found = quick(
        Perceptron,
        noisy(),
        space=space,
        fixed=corral.MaxNorm(0.5),
        lr=(0.01, 0.1),
        optimizer=optimizer,
        metric=lambda output, y: (output.argmax(1) != y).sum(),
    )
    assert all(corral.MaxNorm(0.5) in recipe.parts for recipe in found.trials.recipe)
    assert list(found.trials)[6:8] == ["ActivationNoise", "recipe"]
    assert found.trials.score.mod(1).eq(0).all()
    assert 0.01 <= min(made) < max(made) <= 0.1
    assert found.model.body[0].weight.norm(dim=1).max() <= 0.5001


def rows_seen(data, **options):
    """The first column of the rows that each model trained on and was scored on."""
    records = []

    class Spy(Perceptron):
        def __init__(self):
            super().__init__()
            records.append({True: set(), False: set()})
            self.record = records[-1]

        def forward(self, x):
            self.record[self.training].update(x[:, 0].tolist())  # which also rules stacking out
            return super().forward(x)

    quick(Spy, data, space=corral.Space(corral.Range(corral.Dropout(0.1), 0.05, 0.5)), **options)
    return [(each[True], each[False] - each[True]) for each in records if len(each[True]) > 100]


def test_groups_stay_together_and_the_scoring_rows_choose_nothing():
    x, y = noisy()
    x[:, 0] = torch.arange(200) / 256
    *trials, (_, scoring), (everything, _) = rows_seen((x, y), groups=torch.arange(200) // 10, rounds=2)
    assert len(everything) == 200
    assert len(scoring) == 40
    for trained, held in trials:
        assert held
        assert not {value * 256 // 10 for value in trained} & {value * 256 // 10 for value in held}
        assert not held & scoring


def test_a_validation_set_is_never_trained_on():
    data, valid = noisy(), noisy(60, seed=1)
    *trials, (final, scoring) = rows_seen(data, valid=valid)
    assert final == set(data[0][:, 0].tolist())
    assert trials[0][1] | scoring == set(valid[0][:, 0].tolist())
    assert not trials[0][1] & scoring


def test_a_loaders_subset_is_kept_to():
    x, y = noisy(300)
    loader = DataLoader(TensorDataset(x, y), 20, sampler=SubsetRandomSampler(range(200)))
    assert rows_seen(loader)[-1][0] == set(x[:200, 0].tolist())


def test_unlabelled_rows_are_tried_with_each_term_that_reads_them():
    run = partial(quick, Perceptron, noisy(60), lr=0.01)
    found, other = run(unlabelled=noisy(300, seed=1)[0]), run(unlabelled=noisy(300, seed=2)[0])
    tried = found.trials[["VAT", "MeanTeacher", "PseudoLabels"]] > 0
    assert tried.any().all()
    assert (found.trials.score[:4] != other.trials.score[:4]).equals(tried.any(axis=1)[:4])
    used = any(part.reads_unlabelled for part in found.recipe)
    assert ("unlabelled rows helped" in " ".join(found.notes)) == used
    assert "VAT" not in run().trials


def test_a_model_that_needs_the_usual_layout_trains_in_bfloat16(monkeypatch):
    seen = set()

    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = nn.Conv2d(2, 3, 2), nn.LazyLinear(2)

        def forward(self, x):
            hidden = self.convolution(x)
            seen.add(hidden.dtype)
            return self.head(hidden.view(len(x), -1)).log_softmax(1)

    monkeypatch.setattr(profile, "has_bfloat16", lambda device: True)
    x, y = noisy(columns=18)
    found = quick(Viewing, (x.view(-1, 2, 3, 3), y), lr=0.02)
    assert torch.bfloat16 in seen
    assert found.sharpness == 1  # its last layer does not scale the output
    assert found.loss.value < 0.65


def test_diverging_trials_lose():
    x, _ = noisy()
    found = quick(
        partial(Perceptron, outputs=1), (x, x[:, 0]), loss="mse", optimizer=torch.optim.SGD, lr=(1e-5, 1e3)
    )
    assert found.trials.score.max() > 1e3
    assert found.loss.value < 0.3


SHARED = Perceptron()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make_model": SHARED}, "function that builds one"),
        ({"make_model": lambda: SHARED}, "new model at each call"),
        ({"make_model": nn.ReLU}, "with parameters"),
        ({"data": noisy(5)}, "at least 10 rows"),
        ({"data": (torch.full((50, 20), torch.nan), torch.zeros(50).long())}, "NaN"),
        (
            {"data": DataLoader(TensorDataset(*noisy()), 8, sampler=range(9))},
            "sampler",
        ),
        ({"groups": [1] * 200}, "two or more groups"),
        ({"groups": range(200), "valid": noisy()}, "both were given"),
        ({"time_limit": 0}, "time_limit"),
        ({"lr": (0.1, 0.01)}, "lowest and the highest"),
        ({"epochs": 0.5}, "epochs"),
        ({"space": corral.Recipe()}, "fixed="),
        ({"fixed": corral.Dropout(0.1, on="nowhere")}, "matches no"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(corral.CorralError, match=message):
        quick(**{"make_model": Perceptron, "data": noisy()} | changes)
