"""Section 7.13: many tiny changes that all push one way, against random ones of the same size."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor

import corral
from corral.guide.comparisons import Comparison, above, close
from corral.guide.drawing import BLUE, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import STANDARD_ERRORS, linear_path, zero_linear

WEAK = 100
WEAK_MEAN = 0.2
STRONG_MEAN = 1.5
ROWS = 1000
TEST_ROWS = 2000
SHOWN = 4
LOSS = "binary_cross_entropy"


def run(figure: Figure) -> Iterator[Comparison]:
    means = torch.tensor([STRONG_MEAN] + [WEAK_MEAN] * WEAK).double()
    radii = torch.linspace(0, 0.6, 7).double()
    radius = float(radii[SHOWN])
    recipe = corral.FGSM([0.0, radius], weight=1.0)
    plain, robust = linear_path(recipe, _sample(means, ROWS), 2, steps=200, lr=0.05, loss=LOSS)[-1]
    x, y = _sample(means, TEST_ROWS)

    shaken = x + radii[:, None, None] * torch.randn_like(x).sign()
    under_noise = ((shaken @ plain > 0) == y).double().mean(1)
    curves = {
        "noise": (_accuracy(plain, means, 0 * radii, radii), under_noise, GREY, "plain model, random ±ε"),
        "attack": (
            _accuracy(plain, means, radii),
            _attacked(plain, x, y, radii),
            ORANGE,
            "plain model, FGSM",
        ),
        "robust": (
            _accuracy(robust, means, radii),
            _attacked(robust, x, y, radii),
            BLUE,
            "trained on FGSM, FGSM",
        ),
    }
    left, right = figure.subplots(1, 2)
    tolerance = STANDARD_ERRORS * 0.5 / TEST_ROWS**0.5  # no share has a deviation above ½
    for name, (predicted, measured, colour, label) in curves.items():
        theory_and_measurement(left, radii, predicted, measured, colour, label)
        yield close(name, predicted[SHOWN], measured[SHOWN], tolerance, epsilon=radius)
    left.set(xlabel="ε, the change in each feature", ylabel="accuracy", title="Direction matters, not size")
    theory_legend(left, "lower left")
    for weights, colour, label in ((plain, ORANGE, "plain"), (robust, BLUE, "trained on FGSM")):
        right.plot(weights / weights[0], ".", color=colour, label=label)
    right.set(xlabel="feature: one strong, then a hundred weak", ylabel="weight, relative to the first")
    right.set(title="Adversarial training gives up the weak features")
    right.legend()

    clean = [curves[name][1][0] for name in ("attack", "robust")]
    yield above("price", clean[1], clean[0])


def _sample(means: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    y = torch.randint(2, (rows,)).double()
    return (2 * y[:, None] - 1) * means + torch.randn(rows, len(means)), y


def _accuracy(weights: Tensor, means: Tensor, attack: Tensor, noise: Tensor | float = 0.0) -> Tensor:
    """The margin is normal. An attack lowers its mean by ε‖w‖₁, and noise only widens it."""
    margins = weights @ means - attack * weights.abs().sum()
    return torch.special.ndtr(margins / (weights.norm() * (1 + noise**2) ** 0.5))


def _attacked(weights: Tensor, x: Tensor, y: Tensor, radii: Tensor) -> Tensor:
    model = zero_linear(len(weights)).double()
    model.load_state_dict({"weight": weights[None]})
    attacks = map(corral.FGSM, radii.tolist())
    return torch.tensor(
        [corral.robust_accuracy(model, x, y, a, loss=LOSS, batch_size=len(x)) for a in attacks]
    )
