"""Section 7.9: a tie moves both models, but mostly the one with less data."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import BLUE, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import SETTLED, copies, weight_path, zero_linear
from corral.guide.experiments.problems import exact, strengths_between

FEW = 1
MANY = 9
ALONE = (2.0, 1.0)
SHOWN = 5


class _Pair(nn.Module):
    """Two models of one weight each. A row's input is non-zero only for the model that it belongs to."""

    def __init__(self, shared: bool = False) -> None:
        super().__init__()
        self.few, self.many = zero_linear(1), zero_linear(1)
        if shared:
            corral.share(self, "many", "few")

    def forward(self, x: Tensor) -> Tensor:
        return self.few(x[:, :1]) + self.many(x[:, 1:])


def run(figure: Figure) -> Iterator[Comparison]:
    x = torch.eye(2).double().repeat_interleave(torch.tensor([FEW, MANY]), 0)
    alone, strengths = exact(ALONE), strengths_between(0.003, 3, 10)
    recipe = corral.Tie(strengths.tolist(), on="few", to="many")
    tied, shared = (
        weight_path(corral.Objective(population, parts, "mse"), x, x @ alone, steps=steps, lr=0.12)[-1]
        for population, parts, steps in (
            (copies(_Pair, len(strengths)), recipe, 400),
            (copies(lambda: _Pair(shared=True), 1), None, 50),
        )
    )
    shares = x.mean(0)
    coupling = strengths[:, None, None] * exact([[1, -1], [-1, 1]])
    predicted, pooled = torch.linalg.solve(shares.diag() + coupling, shares * alone), shares @ alone

    axes = figure.subplots()
    labels = "model with a tenth of the data", "model with nine tenths"
    for index, (name, colour) in enumerate((("few", ORANGE), ("many", BLUE))):
        theory_and_measurement(axes, strengths, predicted[:, index], tied[:, index], colour, labels[index])
        pair = predicted[SHOWN, index], tied[SHOWN, index]
        yield close(name, *pair, SETTLED, alpha=float(strengths[SHOWN]), alone=ALONE[index])
    axes.axhline(float(shared), color=GREY, ls="--", label="one shared weight")
    axes.set(xscale="log", xlabel="strength α of the tie", ylabel="weight")
    axes.set(title="The penalty is symmetric, yet the model with less data does the moving")
    theory_legend(axes)

    moves = (tied[SHOWN] - alone).abs()
    yield close("ratio", MANY / FEW, moves[0] / moves[1], SETTLED)
    yield close("shared", pooled, shared, SETTLED)
