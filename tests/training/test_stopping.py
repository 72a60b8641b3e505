import copy
import math

import pytest
import torch
from torch import nn

import corral


def feed(stopping, model, losses):
    """Stamp each evaluation's number on the model; return how many were made."""
    for number, loss in enumerate(losses, 1):
        nn.init.constant_(next(model.parameters()), number)
        if stopping.update(loss):
            break
    return number


@pytest.mark.parametrize(
    ("losses", "patience", "stops_after", "best"),
    [([5, 4, 4, 3, 3.5, 3, 3.2, 1], 3, 7, 4), ([3, 1, 2], 10, 3, 2), ([math.nan, 2, 3, 4], 2, 4, 2)],
)
def test_stops_as_algorithm_7_1_and_restores_a_copy(losses, patience, stops_after, best):
    model = nn.Linear(1, 1)
    stopping = corral.EarlyStopping(model, patience)
    assert feed(stopping, model, losses) == stops_after
    stopping.restore()
    assert model.weight.item() == best == stopping.best_evaluation


def test_each_member_keeps_its_own_best_and_none_improves_after_its_patience():
    population = corral.Stack([nn.Linear(1, 1), nn.Linear(1, 1)])
    stopping = corral.EarlyStopping(population, patience=2)
    losses = torch.tensor([[1, 5], [2, 4], [3, 3], [0, 2], [0, 3], [0, 3], [0, 0]])
    assert feed(stopping, population, losses) == 6
    stopping.restore()
    assert population.template.weight.flatten().tolist() == [1, 4]


def test_a_resumed_run_remembers_its_best():
    model = nn.Linear(1, 1)
    first, resumed = corral.EarlyStopping(model, 2), corral.EarlyStopping(model, 2)
    feed(first, model, [1.0, 2.0])
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert resumed.update(1.5)
    resumed.restore()
    assert model.weight.item() == 1


def test_nothing_finite_is_an_error():
    stopping = corral.EarlyStopping(nn.Linear(1, 1))
    stopping.update(math.nan)
    with pytest.raises(corral.CorralError, match="finite"):
        stopping.restore()


def test_frozen_weights_are_copied_only_once_they_are_unfrozen():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    best, stopping = copy.deepcopy(model.state_dict()), corral.EarlyStopping(model)
    stopping.update(1.0)
    assert list(stopping.state_dict()["best"]) == ["1.weight", "1.bias"]
    optimizer = torch.optim.SGD(model.requires_grad_().parameters(), 1.0)
    for _ in range(2):
        model(torch.ones(2)).backward()
        optimizer.step()
        stopping.update(2.0)
    stopping.restore()
    torch.testing.assert_close(model.state_dict(), best)
