"""Section 7.14: a tangent beside a true rotation, and a model trained to ignore it."""

import math
from collections.abc import Iterator

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import corral
from corral.guide.comparisons import Comparison, below, close
from corral.guide.drawing import BLUE, GREY, ORANGE, bands, show_image, theory_and_measurement, theory_legend
from corral.guide.experiments.digits import off_centre_digits
from corral.guide.experiments.fitting import SETTLED, linear_path
from corral.guide.experiments.problems import Quadratic, exact, strengths_between

SIDE = 64
SMALL = 8
LARGE = 35
SHOWN = 4
LABELLED = 200


def run(figure: Figure) -> Iterator[Comparison]:
    top, bottom = bands(figure, (1, 1.9), inches=6.0)
    image = _seven(0)
    tangent = corral.image_tangents(image[None, None], ["rotation"], blur=0)[0, 0, 0]
    pictures = {"image x": image, "tangent v of rotation": tangent * image.max() / tangent.abs().max()}
    for degrees in (SMALL, LARGE):
        pictures[f"turned by {degrees}°"] = _seven(degrees)
        pictures[f"x + tv, t = {degrees}°"] = image + math.radians(degrees) * tangent
    for axes, (title, picture) in zip(top.subplots(1, len(pictures)), pictures.items(), strict=True):
        show_image(axes, picture, title, float(image.max()))

    left, right = bottom.subplots(1, 2)
    yield from _distances(left, image, tangent)
    yield _nearest_neighbours()
    yield from _tangent_prop(right)


def _seven(degrees: float) -> Tensor:
    """A 7 of Gaussian dots. Their centres are turned, so no interpolation blurs the rotation."""
    along = torch.linspace(0, 1, 30).double()[:, None]
    corners = exact([[-12, -16], [12, -16], [-4, 18]])
    centres = torch.cat([corners[0].lerp(corners[1], along[::2]), corners[1].lerp(corners[2], along)])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    u, v = (centres @ exact([[cos, sin], [-sin, cos]])).T[:, :, None, None]
    pixels = torch.arange(SIDE) - (SIDE - 1) / 2
    return torch.exp(-((pixels - u) ** 2 + (pixels[:, None] - v) ** 2) / (2 * 3.0**2)).sum(0)


def _distances(axes: Axes, image: Tensor, tangent: Tensor) -> Iterator[Comparison]:
    degrees = exact([2, 3, 4, 6, 8, 12, 16, 24, 32])
    moves = torch.stack([_seven(angle) - image for angle in degrees.tolist()]).flatten(1)
    unit = tangent.flatten() / tangent.norm()
    plain, beside = moves.norm(dim=1), (moves - (moves @ unit)[:, None] * unit).norm(dim=1)
    axes.plot(degrees, plain, "o-", color=ORANGE, label="Euclidean distance")
    axes.plot(degrees, beside, "o-", color=BLUE, label="tangent distance")
    axes.set(xscale="log", yscale="log", xlabel="rotation, degrees", ylabel="distance from x")
    axes.set_xticks(degrees[::2], [f"{angle:g}" for angle in degrees[::2]])
    axes.set_xticks([], minor=True)
    axes.set(title="The tangent absorbs a small rotation")
    axes.legend()

    # Differences between pixels give the tangent to about 5%, and doubling an angle is first-order too.
    speed = tangent.norm() * math.radians(degrees[0])
    yield close("speed", speed, plain[0], 0.05 * speed, degrees=float(degrees[0]))
    yield close("euclidean", 2, plain[2] / plain[0], 0.05 * 2)
    yield close("tangent", 4, beside[2] / beside[0], 0.1 * 4)


def _nearest_neighbours() -> Comparison:
    (known, new), (labels, answers) = (each[:1000].tensor_split([LABELLED]) for each in off_centre_digits())
    plain = labels[torch.cdist(new.flatten(1), known.flatten(1)).argmin(1)]
    classifier = corral.TangentDistanceClassifier(n_neighbors=1).fit(known.numpy(), labels.numpy())
    sliding = torch.as_tensor(classifier.predict(new.numpy()))
    return below(
        "digits", 100 * (plain != answers).double().mean(), 100 * (sliding != answers).double().mean()
    )


def _tangent_prop(axes: Axes) -> Iterator[Comparison]:
    problem, strengths = Quadratic.along_axes([2.0, 2.0], [1.0, 1.0]), strengths_between(0.1, 10, 9)
    recipe = corral.TangentProp(strengths.tolist(), tangents=exact([[1.0, 0.0]]))
    along, across = linear_path(recipe, problem.data(), len(strengths), steps=80, lr=0.07)[-1].T
    predicted = 1 / (1 + strengths)
    theory_and_measurement(axes, strengths, predicted, along, BLUE, "along the tangent")
    theory_and_measurement(axes, strengths, torch.ones_like(across), across, GREY, "across it")
    axes.set(
        xscale="log", xlabel="α", ylabel="slope of the output", title="Tangent prop flattens one direction"
    )
    theory_legend(axes, "lower left")

    yield close("along", predicted[SHOWN], along[SHOWN], SETTLED, alpha=float(strengths[SHOWN]))
    yield close("across", 1, across[SHOWN], SETTLED)
