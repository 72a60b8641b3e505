import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import corral

FORMS = {
    "tensors": lambda x, y: (x, y),
    "dataset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 16, shuffle=True),
    "loader over a list": lambda x, y: DataLoader(list(zip(x, y, strict=True)), 16, shuffle=True),
}


def noisy(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 8, generator=generator)
    return x, (x[:, 0] + torch.randn(rows, generator=generator) > 0).long()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_model_returned_is_the_average_that_was_scored(form):
    (x, y), recipe = noisy(50, 1), corral.Recipe(corral.EMA(0.8), corral.Dropout(0.1), corral.L2(1e-3))
    run = corral.train(
        network(), form(*noisy(64, 0)), valid=form(x, y), recipe=recipe, lr=0.02, batch_size=16
    )
    losses = [epoch["valid_loss"] for epoch in run.history]
    assert len(losses) == run.best_epoch + 10 < 100
    assert F.cross_entropy(run.model(x), y).item() == pytest.approx(min(losses), rel=1e-5)
    assert not any(layer._forward_pre_hooks for layer in run.model.modules())


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("refit", "steps_per_best_epoch"), [("steps", 4), ("epochs", 6)])
def test_retraining_is_a_fresh_run_on_all_rows(form, refit, steps_per_best_epoch):
    data, valid = noisy(64, 0), noisy(32, 1)
    run = corral.train(network(), form(*data), valid=form(*valid), refit=refit, lr=0.02, batch_size=16)
    assert run.history[-1]["phase"] == "refit"
    assert run.history[-1]["step"] == run.best_epoch * steps_per_best_epoch
    if refit == "epochs" and form is FORMS["tensors"]:
        everything = tuple(map(torch.cat, zip(data, valid, strict=True)))
        fresh = corral.train(network(), everything, epochs=run.best_epoch, lr=0.02, batch_size=16)
        torch.testing.assert_close(run.model.state_dict(), fresh.model.state_dict())


def test_continuing_ends_when_validation_loss_first_reaches_the_old_training_loss():
    (x, y), valid = noisy(64, 0), noisy(32, 1)
    stopped = corral.train(network(), (x, y), valid=valid, lr=0.02, batch_size=16)
    goal = F.cross_entropy(stopped.model(x), y).item()
    run = corral.train(network(), (x, y), valid=valid, refit="continue", lr=0.02, batch_size=16)
    *before, last = [epoch["valid_loss"] for epoch in run.history if epoch["phase"] == "refit"]
    assert last <= goal < min(before, default=float("inf"))


@pytest.mark.parametrize("form", ["tensors", "dataset"])
@pytest.mark.parametrize("rows", [17, 5])
def test_batch_norm_never_meets_a_batch_of_one(form, rows):
    run = corral.train(network(), FORMS[form](*noisy(rows, 0)), epochs=2, batch_size=16)
    assert len(run.history) == 2


def test_a_seed_gives_one_result_and_leaves_the_global_state_alone():
    def weights(seed):
        model = nn.Sequential(network(), nn.Dropout(0.2))
        before = torch.get_rng_state()
        corral.train(model, noisy(40, 0), recipe=corral.Mixup(0.2), epochs=2, batch_size=8, seed=seed)
        assert torch.equal(before, torch.get_rng_state())
        return model[0][0].weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_refit_never_trains_on_rows_that_the_samplers_leave_out(weighted):
    (x, y), seen = noisy(12, 0), set()
    x[:, 0] = torch.arange(12)
    model = nn.Linear(8, 2)
    model.register_forward_pre_hook(lambda layer, args: seen.update(args[0][:, 0].tolist()))
    sampler = WeightedRandomSampler([1] * 6 + [0] * 6, 6) if weighted else SubsetRandomSampler(range(6))
    data = DataLoader(TensorDataset(x, y), 4, sampler=sampler)
    valid = DataLoader(TensorDataset(x, y), batch_sampler=[[6, 7], [8]])
    corral.train(model, data, valid=valid, refit="epochs", epochs=4)
    assert seen == set(range(9))


def test_a_metric_chooses_the_epoch_and_a_callback_sees_the_model_that_was_scored():
    model, (x, y), calls = network(), noisy(50, 1), []

    def callback(figures):
        calls.append(figures)
        assert figures["valid_roc_auc"] == pytest.approx(roc_auc_score(y, model(x).diff().detach()))

    options = {"recipe": corral.EMA(0.5), "lr": 0.02, "batch_size": 16, "patience": 3}
    run = corral.train(model, noisy(64, 0), valid=(x, y), metric="roc_auc", callback=callback, **options)
    assert calls == run.history
    best = max(run.history, key=lambda epoch: epoch["valid_roc_auc"])
    assert (run.best_epoch, run.best_loss) == (best["epoch"], best["valid_loss"])
    assert run.best_metric == pytest.approx(roc_auc_score(y, model(x).diff().detach()))
    assert len(run.history) == run.best_epoch + 3


def test_each_member_has_its_own_metric_over_batches_of_different_lengths():
    torch.manual_seed(0)
    batches = [(torch.randn(2, length, 4), torch.randint(3, (2, length))) for length in (5, 2, 7)]
    population, loader = corral.Stack([nn.Linear(4, 3), nn.Linear(4, 3)]), DataLoader(batches, None)
    run = corral.train(population, loader, valid=loader, metric="accuracy", epochs=3, lr=0.1)
    for index, value in enumerate(run.best_metric):
        correct = sum((population.member(index)(x).argmax(2) == y).sum().item() for x, y in batches)
        assert value == pytest.approx(correct / 28)


def test_a_time_limit_cuts_the_run():
    run = corral.train(network(), noisy(40, 0), epochs=10**5, time_limit=0.05)
    assert 0 < run.history[-1]["step"] < 10**5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": (torch.zeros(4, 8), torch.zeros(3))}, r"length, but got \[3, 4\]"),
        ({"data": torch.zeros(4, 8)}, r"\(x, y\)"),
        ({"data": (torch.zeros(4, 8), torch.full((4,), -100))}, "label"),
        ({"data": TensorDataset(torch.rand(3, 8), torch.rand(3, 2), torch.arange(3))}, "two inputs"),
        ({"data": DataLoader(TensorDataset(*noisy(3, 0), torch.tensor([1.5, -2, 3])), 3)}, "two inputs"),
        ({"data": DataLoader(TensorDataset(*noisy(3, 0)), 4, drop_last=True)}, "no batch"),
        ({"metric": "accuracy"}, "valid="),
        ({"metric": "roc_auc", "valid": (torch.rand(2, 8), torch.ones(2)), "epochs": 1}, "every class"),
        ({"refit": "steps"}, "needs valid="),
        ({"refit": "again"}, "must be one of"),
        ({"lr": [0.1, 0.2]}, "population of 2"),
        ({"lr": float("inf"), "epochs": 2}, "diverged"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.train(network(), **{"data": noisy(8, 0)} | arguments)
