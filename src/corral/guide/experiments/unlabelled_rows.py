"""Section 7.6: unlabelled rows move the boundary into a gap, whether or not the classes part there."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor

import corral
from corral.guide.comparisons import Comparison, above, close
from corral.guide.drawing import BLUE, GREY, ORANGE
from corral.guide.experiments.fitting import STANDARD_ERRORS, copies, fresh_seed, predict, zero_linear
from corral.guide.experiments.problems import exact

LENGTH = 1.2
THICKNESS = 0.25
ROWS = 256
TEST_ROWS = 10_000


def run(figure: Figure) -> Iterator[Comparison]:
    labelled = exact([[-0.7, -1.0], [0.7, 1.0]])
    population = copies(lambda: zero_linear(2, 2), 2)
    corral.train(
        population,
        (labelled, torch.tensor([0, 1])),
        unlabelled=_bands(ROWS)[0],
        recipe=corral.VAT([0.0, 0.5], weight=3),
        optimizer=torch.optim.SGD,
        lr=0.3,
        epochs=300,
        batch_size=ROWS,
        seed=fresh_seed(),
    )
    x, upper = _bands(TEST_ROWS)
    truths = torch.stack([upper, x[:, 0] > 0])
    errors = (predict(population, x).argmax(2) != truths[:, None]).double().mean(2)
    normals = next(population.parameters()).detach().diff(dim=1)[:, 0]

    titles = "If the classes are the two bands, it helps", "If they are left and right, it harms"
    for axes, title, classes, error in zip(figure.subplots(1, 2), titles, truths, errors, strict=True):
        colours = [BLUE if each else ORANGE for each in classes[:600].tolist()]
        axes.scatter(*x[:600].T, c=colours, s=8, alpha=0.35, linewidths=0)
        axes.scatter(*labelled.T, c=[ORANGE, BLUE], s=110, edgecolors="black", label="the two labelled rows")
        for member, (name, colour) in enumerate((("labels only", GREY), ("with unlabelled rows", "black"))):
            across, up = normals[member].tolist()
            axes.axline((0, 0), (up, -across), color=colour, label=f"{name}: {error[member]:.1%} wrong")
        axes.set(title=title, xlim=(-4.5, 4.5), ylim=(-2.2, 3.8), aspect="equal")
        axes.legend(loc="upper right")

    tolerance = STANDARD_ERRORS * 0.5 / TEST_ROWS**0.5  # no share has a deviation above ½
    yield close("supervised", _error_on_bands(labelled[1]), errors[0, 0], tolerance)
    yield close("gap", _error_on_bands(exact([0.0, 1.0])), errors[0, 1], tolerance)
    yield above("crossed", errors[1, 0], errors[1, 1])


def _bands(rows: int) -> tuple[Tensor, Tensor]:
    """Points in two long clusters, at heights ±1, and whether each is in the upper."""
    upper = torch.rand(rows) < 0.5
    x = torch.randn(rows, 2) * exact([LENGTH, THICKNESS])
    return x + exact([0, 1]) * (2 * upper[:, None] - 1), upper


def _error_on_bands(normal: Tensor) -> Tensor:
    """That of the line through the origin with this normal."""
    return torch.special.ndtr(-normal[1] / (normal * exact([LENGTH, THICKNESS])).norm())
