"""The reference problem: J(w) = ‖Xw − y‖² / 2m, whose Hessian is H and whose minimiser is H⁻¹g."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tests.regularizers.catalogue import attached, take_steps


class LeastSquares(NamedTuple):
    x: Tensor
    y: Tensor
    hessian: Tensor
    pull: Tensor

    def ridge(self, alpha, anchor=0.0):
        return torch.linalg.solve(
            self.hessian + alpha * torch.eye(len(self.pull)), self.pull + alpha * anchor
        )


def least_squares():
    x = torch.randn(60, 6) * torch.tensor([1.0, 0.5, 2.0, 1.0, 1.5, 1.0])
    y = x @ torch.tensor([1.5, 0.0, -1.0, 0.0, 0.0, 0.6]) + 0.1 * torch.randn(60)
    return LeastSquares(x, y, x.T @ x / 60, x.T @ y / 60)


def half_squared(output, y):
    return (output.view(y.shape) - y).square().reshape(len(y), -1).sum(1) / 2


def solved(recipe, x, y, steps=300, model=None, **settings):
    """The objective after full-batch descent on a linear model."""
    model = model or nn.Linear(x.shape[1], y[0].numel(), bias=False)
    objective, optimizer = attached(model, recipe, half_squared, **{"lr": 0.2} | settings)
    take_steps(objective, optimizer, x, y, steps)
    return objective


def solution(*args, **settings):
    return solved(*args, **settings).model.weight.detach().squeeze(0)


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def seen_by(layer, run):
    """The first input that ``layer`` gets during ``run()``."""
    seen = []
    handle = layer.register_forward_hook(lambda _, args, output: seen.append(args[0].detach()))
    run()
    handle.remove()
    return seen[0]


def mlp(inputs=4, hidden=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def classes(rows=10, inputs=4):
    return torch.randn(rows, inputs), torch.randint(3, (rows,))
