"""Section 7.4: shifts help, unless they lose the label, and input noise is L2."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure, SubFigure
from torch import nn

import corral
from corral.guide.comparisons import Comparison, above, below, close
from corral.guide.drawing import BLUE, GREY, ORANGE, show_image
from corral.guide.experiments.digits import SIDE, off_centre_digits
from corral.guide.experiments.fitting import each_member, fresh_seed, linear_path, margin, predict
from corral.guide.experiments.problems import white_rows

ROWS = 200
REPEATS = 3


def run(figure: Figure) -> Iterator[Comparison]:
    halves = figure.add_gridspec(1, 2)
    yield from _digits(figure.add_subfigure(halves[0]))
    yield from _input_noise(figure.add_subfigure(halves[1]))


def _digits(figure: SubFigure) -> Iterator[Comparison]:
    x, y = off_centre_digits()
    parts = {"none": None, "shift 1": corral.Shift(1), "shift 6": corral.Shift(6)}
    population = corral.Stack([_network() for _ in range(len(parts) * REPEATS)])
    recipe = each_member(parts.values(), REPEATS)
    corral.train(
        population, (x[:ROWS], y[:ROWS]), recipe=recipe, epochs=80, batch_size=50, lr=0.02, seed=fresh_seed()
    )
    wrong = predict(population, x[ROWS:]).argmax(2) != y[ROWS:]
    errors = 100 * wrong.view(len(parts), -1).double().mean(1)

    panels = figure.subplot_mosaic([list(parts), ["bars"] * 3], height_ratios=(1, 3))
    two = x[y == 2][0, 0]
    for name, pixels in zip(parts, (0, 1, 6), strict=True):
        show_image(panels[name], F.pad(two, (pixels, -pixels)), name, 1)
    bars = panels["bars"].bar(list(parts), errors.numpy(), color=(GREY, BLUE, ORANGE))
    panels["bars"].bar_label(bars, fmt="%.1f")
    panels["bars"].set(ylabel="test error, %", ylim=(0, 1.15 * float(errors.max())))

    yield below("small", errors[0], errors[1])
    yield above("large", errors[1], errors[2])


def _network() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, 64), nn.ReLU(), nn.Linear(64, 10))


def _input_noise(figure: SubFigure) -> Iterator[Comparison]:
    x, deviations = white_rows(200, 1), torch.linspace(0, 2, 9).double()
    # At this rate each step forgets the last, so the steps are independent estimates of the optimum.
    path = torch.cat(
        [
            linear_path(corral.InputNoise(noise), (x, x[:, 0]), 1, steps=50, lr=0.5 / (1 + noise**2))[
                5:, :, 0
            ]
            for noise in deviations.tolist()
        ],
        1,
    )
    predicted, axes = 1 / (1 + deviations.square()), figure.subplots()
    axes.plot(deviations, predicted, color=ORANGE, label="theory: L2 with α = 2σ²")
    axes.plot(deviations, path.mean(0), "o", color=BLUE, label="trained with input noise")
    axes.set(xlabel="noise σ", ylabel="learned weight (1 without noise)", title="Input noise acts as L2")
    axes.legend()
    for member in (2, 4, 8):
        own = path[:, member]
        yield close("noise", predicted[member], own.mean(), margin(own), sigma=float(deviations[member]))
