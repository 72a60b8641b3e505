"""Section 7.10: a sparse autoencoder finds the parts of which its inputs are made."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import corral
from corral.guide.comparisons import Comparison, above, close
from corral.guide.drawing import bands, show_image
from corral.guide.experiments.fitting import fresh_seed, predict

HEIGHT = 9
WIDTH = 5
UNITS = 16
USED = 2
STRENGTH = 0.15
PIXELS = HEIGHT * WIDTH
ACTIVE = 0.05  # a twentieth of the faintest stroke


def run(figure: Figure) -> Iterator[Comparison]:
    strokes = _strokes()
    chosen = torch.rand(1024, len(strokes)).topk(USED).indices
    amounts = torch.zeros(1024, len(strokes)).scatter(1, chosen, 1 + torch.rand(1024, USED))
    x = amounts @ strokes
    population = corral.Stack([_autoencoder() for _ in range(2)])
    # The mean squared error is 2/PIXELS times the ½‖x − x̂‖² for which STRENGTH is stated.
    sparsity = corral.SparseActivations([0.0, STRENGTH * 2 / PIXELS], on=nn.ReLU)
    corral.train(
        population,
        (x, x),
        recipe=corral.Recipe(sparsity, corral.MaxNorm(1.0)),
        loss="mse",
        epochs=60,
        lr=0.02,
        schedule=corral.flat_then_linear,
        seed=fresh_seed(),
    )
    features, biases = (parameter.detach() for parameter in population.parameters())
    codes = F.relu(x @ features.mT + biases[:, None])
    likeness = (F.normalize(features, dim=2) @ strokes.T).amax(1).mean(1)
    active = (codes > ACTIVE).sum(2).double().mean(1)
    _draw(figure, x, features, codes)

    yield close("active", USED, active[1], 0.3)  # two units may share a stroke for a while
    yield above("dense", active[1], active[0])
    yield close("likeness", 1, likeness[1], 0.02)
    shortfall = ((x - predict(population, x)[1]) @ strokes.T)[amounts > 0].mean()
    yield close("shrinkage", STRENGTH, shortfall, STRENGTH / 5)
    pursued = corral.orthogonal_matching_pursuit(x, strokes.T, USED)
    yield close("pursuit", 1, ((pursued != 0) == (amounts > 0)).all(1).double().mean(), 0)


def _strokes() -> Tensor:
    """``[7, PIXELS]``: the segments of a calculator's digit, at unit length."""
    images = torch.zeros(7, HEIGHT, WIDTH)
    for index, row in enumerate((0, 4, 8)):
        images[index, row, 1:4] = 1
    for index, (top, column) in enumerate(((1, 0), (1, 4), (5, 0), (5, 4)), 3):
        images[index, top : top + 3, column] = 1
    return F.normalize(images.flatten(1))


def _autoencoder() -> nn.Module:
    """The decoder is the encoder's transpose, so that bounding one bounds both."""
    model = nn.Sequential(nn.Linear(PIXELS, UNITS), nn.ReLU(), nn.Linear(UNITS, PIXELS, bias=False))
    nn.init.constant_(model.get_parameter("0.bias"), 0.2)  # every unit starts alive
    corral.share(model, "0", "2", transposed=True)
    return model


def _draw(figure: Figure, x: Tensor, features: Tensor, codes: Tensor) -> None:
    top, *rows = bands(figure, (1, 1.3, 1.3), inches=5.6)
    top.suptitle("Inputs: two of seven strokes each")
    for index, axes in enumerate(top.subplots(1, 8)):
        show_image(axes, x[index].view(HEIGHT, WIDTH), str(index + 1), 1.2)
    titles = (
        "No penalty: mixed features, many active at once",
        "Sparse: one stroke a unit, two active at once",
    )
    for row, title, own, code in zip(rows, titles, features, codes, strict=True):
        row.suptitle(title)
        *panels, table = row.subplots(1, 8, width_ratios=[1] * 7 + [3.5])
        busiest = code.mean(0).argsort(descending=True)
        for place, axes in enumerate(panels):
            show_image(axes, own[busiest[place]].view(HEIGHT, WIDTH), f"unit {place + 1}", 0.6)
        show_image(table, code[:8, busiest], "codes", float(code[:8].max()))
        table.set(xlabel=f"all {UNITS} units", ylabel="inputs 1 to 8")
