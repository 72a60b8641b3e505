import copy
import math
from functools import partial

import pytest
import torch
from scipy.optimize import brentq
from sklearn.linear_model import ElasticNet, Lasso, MultiTaskLasso, Ridge
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import attached, take_steps, trained
from tests.regularizers.oracles import classes, least_squares, mlp, solution, solved

OPTIMIZERS = {
    "sgd": {"optimizer": SGD, "lr": 0.2},
    "momentum": {"optimizer": SGD, "lr": 0.05, "momentum": 0.8},
    "dampened": {"optimizer": SGD, "lr": 0.1, "momentum": 0.8, "dampening": 0.5},
    "nesterov": {"optimizer": SGD, "lr": 0.05, "momentum": 0.8, "nesterov": True},
    "adam": {"optimizer": Adam, "lr": 0.02, "betas": (0.8, 0.99)},
    "amsgrad": {"optimizer": AdamW, "lr": 0.05, "amsgrad": True, "weight_decay": 0, "fused": True},
    "rmsprop": {"optimizer": RMSprop, "lr": 0.01, "momentum": 0.5, "alpha": 0.9},
    "adagrad": {"optimizer": Adagrad, "lr": 0.5},
}
close = partial(assert_close, rtol=0, atol=1e-6)


def coefficients(estimator, x, y):
    return torch.tensor(estimator.set_params(fit_intercept=False, tol=1e-14).fit(x.numpy(), y.numpy()).coef_)


def test_l2_reaches_the_ridge_solution():
    x, y, *_ = least_squares()
    close(solution(corral.L2(0.3), x, y), coefficients(Ridge(alpha=60 * 0.3), x, y))


@pytest.mark.parametrize("form", ["initial", "module", "state_dict"])
def test_l2_pulls_towards_an_anchor_that_never_moves(form):
    task, model = least_squares(), nn.Linear(6, 1, bias=False)
    start = model.weight.detach()[0].clone()
    part = corral.L2(
        0.3, anchor={"initial": "initial", "module": model, "state_dict": model.state_dict()}[form]
    )
    objective = corral.Objective(model, part, "mse")
    objective(task.x, task.y)
    assert objective.terms["L2"] == 0
    close(solution(part, task.x, task.y, model=model), task.ridge(0.3, start))


@pytest.mark.parametrize(
    ("part", "ours", "theirs"),
    [
        (corral.L2, partial(SGD, momentum=0.9), partial(SGD, momentum=0.9)),
        (corral.L2, Adam, Adam),
        (corral.WeightDecay, Adam, AdamW),
        (corral.WeightDecay, SGD, SGD),
    ],
)
def test_each_decay_follows_the_torch_optimizer_that_it_names(part, ours, theirs):
    model, (x, y) = mlp(), classes()
    twin = copy.deepcopy(model)
    groups = [
        {"params": [twin[0].weight, twin[2].weight], "weight_decay": 0.3},
        {"params": [twin[0].bias, twin[2].bias], "weight_decay": 0},
    ]
    optimizer = theirs(groups, lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    assert_close(trained(model, part(0.3), x, y, steps=5, optimizer=ours), twin.state_dict())


@pytest.mark.parametrize("part", [corral.L2(0.5), corral.WeightDecay(0.5)], ids=repr)
def test_decay_spares_biases_and_gains_and_shrinks_a_tied_weight_once(part):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3), nn.LayerNorm((2, 3)), nn.Linear(3, 4))
    model[3].weight = model[0].weight
    before = copy.deepcopy(model.state_dict())
    after = trained(model, part, torch.zeros(5, 2).long(), torch.zeros(5), 1, loss=lambda out, y: 0 * out)
    shrunk = ("0.weight", "1.weight", "3.weight")
    assert_close(after, {name: values * (0.95 if name in shrunk else 1) for name, values in before.items()})


def test_strengths_differ_by_layer():
    model = mlp()
    objective = corral.Objective(model, corral.Recipe(corral.L2(2.0, on="0"), corral.L2(4.0, on=model[2])))
    objective(*classes())
    expected = {"L2": model[0].weight.square().sum(), "L2_2": 2 * model[2].weight.square().sum()}
    assert_close(objective.terms, expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_l1_reaches_the_lasso_with_its_exact_zeros(name):
    x, y, *_ = least_squares()
    expected, found = (
        coefficients(Lasso(alpha=0.2), x, y),
        solution(corral.L1(0.2), x, y, 600, **OPTIMIZERS[name]),
    )
    close(found, expected)
    assert (found == 0).tolist() == (expected == 0).tolist() == [False, True, False, True, True, False]


def test_l1_with_l2_is_the_elastic_net():
    x, y, *_ = least_squares()
    found = solution(corral.Recipe(corral.L1(0.2), corral.L2(0.3)), x, y)
    close(found, coefficients(ElasticNet(alpha=0.5, l1_ratio=0.4), x, y))


def test_l1_zeroes_everything_exactly_from_the_largest_pull_upward():
    x, y, _, pull = least_squares()
    assert not solution(corral.L1(1.01 * pull.abs().max()), x, y).any()
    assert solution(corral.L1(0.99 * pull.abs().max()), x, y).any()


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "amsgrad"])
def test_group_lasso_reaches_the_multi_task_lasso_with_its_exact_zeros(name):
    x, y, *_ = least_squares()
    y = y[:, None] * torch.tensor([1.0, -0.2, 3.0]) + 0.1 * torch.randn(60, 3)
    found = solution(corral.GroupLasso(0.5, over="inputs"), x, y, 1000, **OPTIMIZERS[name])
    expected = coefficients(MultiTaskLasso(alpha=0.5), x, y)
    close(found, expected)
    assert torch.equal(found == 0, expected == 0)
    assert (found == 0).sum() == 9


@pytest.mark.parametrize(
    ("part", "penalty"),
    [
        (corral.L1(0.5, proximal=False), lambda w: w.abs().sum()),
        (corral.GroupLasso(0.5, proximal=False), lambda w: w.flatten(1).norm(dim=1).sum()),
        (
            corral.GroupLasso(0.5, proximal=False, over="inputs"),
            lambda w: sum(half[:, channel].norm() for half in w.chunk(2) for channel in range(2)),
        ),
    ],
)
def test_plain_penalties_suit_any_optimizer_and_have_finite_gradients_at_zero(part, penalty):
    model = nn.Conv1d(4, 6, 3, groups=2, bias=False)
    model.weight.data[0] = 0
    objective, _ = attached(model, part, lambda out, y: 0 * out, optimizer=torch.optim.LBFGS)
    loss, expected = objective(torch.randn(2, 4, 3), torch.zeros(2)), 0.5 * penalty(model.weight)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, model.weight) for each in (loss, expected)))


@pytest.mark.parametrize(
    ("layer", "inputs", "unit_axis"),
    [
        (nn.Linear(3, 7), torch.ones(2, 3), 0),
        (nn.Conv2d(3, 7, 2), torch.ones(2, 3, 4, 4), 0),
        (nn.ConvTranspose2d(3, 7, 2), torch.ones(2, 3, 4, 4), 1),
        (nn.Embedding(7, 3), torch.ones(2).long(), 0),
    ],
)
def test_max_norm_is_renorm_along_each_layer_types_unit_axis(layer, inputs, unit_axis):
    weight = layer.double().weight.data.normal_()
    weight.select(unit_axis, 2).mul_(0.01)
    expected, short = weight.renorm(2, unit_axis, 1.0), weight.select(unit_axis, 2).clone()
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    trained(layer, corral.MaxNorm(1.0), inputs, torch.zeros(2), loss=lambda out, y: 0 * out)
    close(weight, expected)
    assert torch.equal(weight.select(unit_axis, 2), short)


def projected(part, weight):
    model = nn.Linear(*weight.shape[::-1], bias=False)
    model.weight.data.copy_(weight)
    return solution(part, torch.zeros(2, weight.shape[1]), torch.zeros(2, len(weight)), 1, model=model)


@pytest.mark.parametrize("norm", ["l1", "l2", "spectral"])
def test_norm_ball_finds_the_nearest_point_and_leaves_feasible_ones(norm):
    weight, part, shrink = torch.randn(4, 6), corral.NormBall(2.0, norm), nn.functional.softshrink
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    expected = {
        "l1": shrink(weight, brentq(lambda t: shrink(weight, t).abs().sum().item() - 2, 0, 10, xtol=1e-14)),
        "l2": 2 * weight / weight.norm(),
        "spectral": left * values.clamp(max=2) @ right,
    }[norm]
    assert_close(projected(part, weight), expected)
    assert_close(projected(part, expected), expected)
    assert torch.equal(projected(part, expected / 2), expected / 2)


def test_the_ball_and_the_budget_reach_the_ridge_solution_of_that_size_and_its_multiplier():
    task = least_squares()
    alpha = brentq(lambda alpha: task.ridge(alpha).square().sum().item() / 2 - 0.5, 0, 100)
    close(solution(corral.NormBall(1.0), task.x, task.y), task.ridge(alpha))
    objective = solved(corral.NormBudget(0.5, rate=0.1), task.x, task.y)
    close(objective.model.weight[0], task.ridge(alpha))
    assert objective.state["NormBudget"].multiplier.item() == pytest.approx(alpha, abs=1e-6)
    assert solved(corral.NormBudget(50.0), task.x, task.y).state["NormBudget"].multiplier == 0


def averaged_by(part, model=None, steps=4):
    """An objective after some steps, and the model's state after each."""
    model = model or nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 3))
    (objective, optimizer), path = attached(model, part), []
    for _ in range(steps):
        take_steps(objective, optimizer, *classes(), 1)
        path.append(copy.deepcopy(model.state_dict()))
    return objective, path


@pytest.mark.parametrize("buffers", ["average", "live"])
@pytest.mark.parametrize(
    ("part", "shares"),
    [
        (partial(corral.EMA, 0.5, warmup=False), [1, 2, 4, 8]),
        (partial(corral.EMA, 0.99), [math.comb(8 + step, 8) for step in range(4)]),
        (partial(corral.EMA, 0.1), [0.001, 0.009, 0.09, 0.9]),
        (partial(corral.SWA, 1), [0, 1, 1, 1]),
    ],
)
def test_averages_match_a_hand_calculation_and_swap_back_exactly(part, shares, buffers):
    objective, path = averaged_by(part(buffers=buffers))
    with objective.averaged() as model:
        for name, values in model.state_dict().items():
            mean = sum(share * state[name] for share, state in zip(shares, path, strict=True)) / sum(shares)
            copied = "num_batches" in name or ("running" in name and buffers == "live")
            assert_close(values, path[-1][name] if copied else mean)
    assert_close(model.state_dict(), path[-1], rtol=0, atol=0)


def test_an_average_keeps_up_with_a_short_run():
    task = least_squares()
    objective = solved(corral.EMA(0.97), task.x, task.y, steps=45, lr=0.05)
    live = objective(task.x, task.y)
    with objective.averaged():
        assert objective(task.x, task.y) < 2 * live


def test_a_slow_average_has_no_share_of_the_initial_weights():
    objective, optimizer = attached(model := mlp(), corral.EMA(0.9999), lr=0.0)
    model[0].weight.data.fill_(1)
    take_steps(objective, optimizer, *classes(), 20)
    with objective.averaged():
        assert_close(model[0].weight.data, torch.ones(6, 4))


def test_recalibration_measures_the_averaged_weights_and_leaves_the_live_model_alone():
    objective, path = averaged_by(corral.EMA(0.5))
    x = torch.randn(30, 4)
    with objective.averaged(recalibrate=x.split(20)) as model:
        assert_close(model[1].running_mean, model[0](x).mean(0))
    assert_close(model.state_dict(), path[-1], rtol=0, atol=0)
    assert (model[1].momentum, model[2].training) == (0.1, True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_averaging_works_with_weight_norm():
    model = nn.utils.weight_norm(nn.Linear(4, 3))
    objective, path = averaged_by(corral.SWA(0), model, steps=2)
    with objective.averaged():
        assert_close(model.weight_v.data, (path[0]["weight_v"] + path[1]["weight_v"]) / 2)
