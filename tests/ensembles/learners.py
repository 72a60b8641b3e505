"""Members whose fits have an outside oracle, in place of gradient descent."""

import torch
from torch import nn

import corral


class Fitted(nn.Module):
    """A scikit-learn estimator as a module. Before its fit it gives zeros."""

    def __init__(self, estimator, outputs=1):
        super().__init__()
        self.estimator, self.outputs, self.fitted = estimator, outputs, False
        self.unused = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        if not self.fitted:
            return x.new_zeros(len(x), self.outputs)
        predicted = torch.tensor(self.estimator.predict(x.numpy()))
        if self.outputs == 1:
            return predicted.view(-1, 1)
        return nn.functional.one_hot(predicted, self.outputs).double()


def fit_exactly(model, data, rows=(slice(None),), **_):
    """Stands in for ``corral.train``."""
    x, y, weight = (None if each is None else each[rows[0]].numpy() for each in data)
    model.estimator.fit(x, y.ravel(), sample_weight=weight)
    model.fitted = True
    return corral.Run(model)


def amounts(rows=120, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    return x, x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * torch.randn(rows, generator=generator, dtype=torch.float64)


def classes(rows=120, seed=0, count=3):
    x, y = amounts(rows, seed)
    return x, y.argsort().argsort() * count // rows


def perceptron(outputs, width=16):
    return lambda: nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs)).double()
