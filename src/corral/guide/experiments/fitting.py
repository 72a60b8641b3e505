"""Populations of small models, and ways to train them that the experiments share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import corral

SETTLED = 1e-3
"""The tolerance on an exact prediction: descent runs until it is several times closer than this."""

STANDARD_ERRORS = 4
"""The tolerance on a mean of 16 or more draws: chance exceeds it about once in a thousand runs, or less."""


def margin(draws: Tensor) -> Tensor:
    """The tolerance on the mean of independent ``draws``."""
    return STANDARD_ERRORS * draws.std() / draws.numel() ** 0.5


def fresh_seed() -> int:
    return int(torch.randint(2**30, ()))


def copies(make: Callable[[], nn.Module], members: int) -> corral.Stack:
    """A population in float64, so that rounding plays no part in a comparison."""
    return corral.Stack([make().double() for _ in range(members)])


def zero_linear(inputs: int, outputs: int = 1, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def each_member(recipes: Iterable[corral.Regularizer | None], repeats: int = 1) -> corral.Recipe:
    """One recipe that gives each part, or none, to ``repeats`` members in a row."""
    singles = [corral.Recipe() if part is None else corral.Recipe(part) for part in recipes]
    return corral.Recipe.stack([recipe for recipe in singles for _ in range(repeats)])


def predict(population: corral.Stack, x: Tensor) -> Any:
    """Every member's output on the same inputs."""
    with torch.no_grad():
        return population(x.expand(population.size, *x.shape))


def weight_path(objective: corral.Objective, x: Tensor, y: Tensor, *, steps: int, lr: float) -> Tensor:
    """``[steps + 1, members, parameters]``: a population's way under full-batch gradient descent."""
    parameters = list(objective.model.parameters())
    members = len(parameters[0])
    x, y = x.expand(members, *x.shape), y.expand(members, *y.shape)
    optimizer = torch.optim.SGD(parameters, lr)
    objective.attach(optimizer)

    def position() -> Tensor:
        return torch.cat([parameter.detach().reshape(members, -1) for parameter in parameters], 1)

    path = [position()]
    for _ in range(steps):
        optimizer.zero_grad()
        objective(x, y).backward()
        optimizer.step()
        path.append(position())
    return torch.stack(path)


def linear_path(
    recipe: corral.Recipe | corral.Regularizer | None,
    data: tuple[Tensor, Tensor],
    members: int,
    *,
    steps: int,
    lr: float,
    loss: str = "mse",
) -> Tensor:
    """``weight_path`` for linear models with one output and no bias that start at zero."""
    population = copies(lambda: zero_linear(data[0].shape[1]), members)
    return weight_path(
        corral.Objective(population, recipe, loss, seed=fresh_seed()), *data, steps=steps, lr=lr
    )
