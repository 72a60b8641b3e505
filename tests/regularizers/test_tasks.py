import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral

LOSSES = {"kind": "cross_entropy", "price": "mse", "tags": "binary_cross_entropy"}


def three_tasks(seed=0):
    torch.manual_seed(seed)
    model = corral.MultiTask(nn.Sequential(nn.Linear(5, 8), nn.Tanh()), {"kind": 3, "price": 1, "tags": 2})
    y = {"kind": torch.randint(3, (20,)), "price": 10 * torch.randn(20), "tags": torch.rand(20, 2).round()}
    y["kind"][:5], y["price"][3:9], y["tags"][0, 0] = -100, torch.nan, torch.nan
    return model, torch.randn(20, 5), y


def by_hand(model, x, y):
    output, priced, tagged = model(x), ~y["price"].isnan(), ~y["tags"].isnan()
    return {
        "kind": F.cross_entropy(output["kind"], y["kind"]),
        "price": F.mse_loss(output["price"][priced, 0], y["price"][priced]),
        "tags": F.binary_cross_entropy_with_logits(output["tags"][tagged], y["tags"][tagged]),
    }


def test_fixed_weights_give_the_weighted_sum_of_each_tasks_gradient():
    model, x, y = three_tasks()
    objective, losses = (
        corral.Objective(model, corral.TaskWeights(fixed={"price": 0.01, "tags": 0}), LOSSES),
        by_hand(model, x, y),
    )
    objective(x, y).backward()
    assert_close(objective.task_losses, losses)
    expected = torch.autograd.grad(
        losses["kind"] + 0.01 * losses["price"], list(model.parameters()), materialize_grads=True
    )
    assert_close([weight.grad for weight in model.parameters()], expected)


def test_a_linear_trunk_and_heads_are_reduced_rank_regression():
    torch.manual_seed(0)
    x, names = torch.randn(100, 6), "abcd"
    y = x @ torch.randn(6, 4) + torch.randn(100, 4)
    model = corral.MultiTask(
        nn.Linear(6, 2, bias=False), {task: nn.Linear(2, 1, bias=False) for task in names}
    )
    data, losses = (x, dict(zip(names, y.T, strict=True))), dict.fromkeys(names, "mse")
    corral.train(model, data, loss=losses, epochs=500, batch_size=100, lr=0.05)
    fitted = x @ torch.linalg.lstsq(x, y).solution
    leading = torch.linalg.svd(fitted).Vh[:2]
    assert_close(torch.cat(list(model(x).values()), 1), fitted @ leading.T @ leading, atol=1e-3, rtol=0)


def test_learned_variances_reach_the_task_losses_whatever_the_optimizer_and_skip_absent_tasks():
    model, x, y = three_tasks()
    objective = corral.Objective(model, corral.TaskWeights(decay=0.5), LOSSES)
    objective.attach(optimizer := torch.optim.AdamW(objective.parameters(), 1e-12, weight_decay=1e3))
    objective(2 * x, y)
    for batch in [y] * 40 + [y | {"price": torch.full((20,), torch.nan)}] * 5:
        objective(x, batch).backward()
        optimizer.step()
    losses, state = torch.stack(list(by_hand(model, x, y).values())), objective.state["TaskWeights"]
    assert_close(state.variances[0], losses, rtol=1e-6, atol=0)
    assert_close(objective(x, y), 3 / (1 / losses).mean(), rtol=1e-6, atol=0)
    assert state.weights.mean() == pytest.approx(1)


def test_learned_weights_stop_large_units_from_dominating_and_stay_out_of_early_stopping():
    torch.manual_seed(0)
    x = torch.randn(300, 6)
    y, losses = {"small": x[:, 0] / 3, "large": 100 * torch.randn(300)}, {"small": "mse", "large": "mse"}
    start = corral.MultiTask(nn.Linear(6, 1), {"small": 1, "large": 1})
    train = partial(corral.train, data=(x, y), loss=losses, epochs=40, lr=0.03)
    plain, weighted = (
        train(copy.deepcopy(start), recipe=part).model for part in (None, corral.TaskWeights())
    )
    errors = [F.mse_loss(model(x)["small"][:, 0], y["small"]) for model in (plain, weighted)]
    assert errors[1] < errors[0] / 10
    run = train(start, valid=(x, y), recipe=corral.TaskWeights(), epochs=2)
    assert run.best_loss == pytest.approx(corral.Objective(run.model, loss=losses)(x, y).item())


def test_each_member_learns_weights_of_its_own():
    models, xs, ys = zip(*map(three_tasks, range(2)), strict=True)
    together = corral.Objective(corral.Stack(models), corral.TaskWeights([0.0, 1.0]), LOSSES)
    alone = corral.Objective(models[1], corral.TaskWeights(), LOSSES)
    together(*corral.core.trees.stack(list(zip(xs, ys, strict=True)))), alone(xs[1], ys[1])
    assert_close(together.terms["TaskWeights"], torch.stack([torch.zeros(()), alone.terms["TaskWeights"]]))


def test_the_trunk_may_take_several_inputs():
    model, x = corral.MultiTask(nn.Bilinear(5, 5, 8), {"kind": 3}, width=8), torch.randn(4, 5)
    objective, y = corral.Objective(model, loss={"kind": "cross_entropy"}), {"kind": torch.zeros(4).long()}
    assert objective((x, x), y) == objective({"input1": x, "input2": x}, y)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: corral.MultiTask(nn.Linear(2, 2), {}), "dict of heads"),
        (lambda: corral.MultiTask(nn.ReLU(), {"a": 1}), "Pass width="),
        (lambda: corral.MultiTask(nn.Linear(2, 2), {"a": 0}), "number of outputs"),
        (lambda: corral.MultiTask(nn.Linear(2, 2), {"a.b": 1}), "Rename"),
        (lambda: corral.MultiTask(nn.Linear(2, 2), {"a": 1}, width=3)(torch.zeros(1, 2)), "3 features"),
        (lambda: corral.TaskWeights({"a": 2}), "fixed="),
        (lambda: corral.TaskWeights(fixed={"a": -1}), "0 or more"),
        (lambda: corral.TaskWeights(fixed={"a": 1}, learned=("a", "b")), "not fixed"),
        (lambda: corral.Objective(nn.Linear(2, 2), corral.TaskWeights()), "two or more tasks"),
        (lambda: corral.Objective(nn.Linear(2, 2), corral.TaskWeights(fixed={"cost": 2}), LOSSES), "cost"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(corral.CorralError, match=message):
        attempt()
