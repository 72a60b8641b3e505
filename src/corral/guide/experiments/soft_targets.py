"""Section 7.5.1: hard targets push the logits apart for ever, and smoothed ones do not."""

import math
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import BLUE, GREEN, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import SETTLED, copies, weight_path, zero_linear
from corral.guide.experiments.problems import exact, strengths_between

CLASSES = 5
STEPS = 1000
RATE = 1.0


def run(figure: Figure) -> Iterator[Comparison]:
    smoothing = exact([0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5])
    population = copies(lambda: zero_linear(1, CLASSES), len(smoothing))
    objective = corral.Objective(population, corral.LabelSmoothing(smoothing.tolist()))
    logits = weight_path(objective, exact([[1.0]]), torch.tensor([0]), steps=STEPS, lr=RATE)
    gaps, confidence = logits[..., 0] - logits[..., 1], logits[-1].softmax(1)[:, 0]
    targets = 1 - smoothing + smoothing / CLASSES
    resting = (targets / (smoothing / CLASSES)).log()

    left, right = figure.subplots(1, 2)
    steps = strengths_between(3, STEPS, 14).round().long()
    theory_and_measurement(
        left, steps, (RATE * CLASSES * steps).log(), gaps[steps, 0], ORANGE, "hard targets"
    )
    growth = math.log(RATE * CLASSES * STEPS)
    yield close("hard", growth, gaps[-1, 0], growth / (RATE * STEPS), step=STEPS)  # the next order
    for member, colour in ((2, BLUE), (4, GREEN)):
        epsilon, level = float(smoothing[member]), resting[member].expand(len(steps))
        theory_and_measurement(left, steps, level, gaps[steps, member], colour, f"ε = {epsilon}")
        yield close("gap", resting[member], gaps[-1, member], SETTLED, epsilon=epsilon)
        yield close("confidence", targets[member], confidence[member], SETTLED, epsilon=epsilon)
    left.set(xscale="log", xlabel="step", ylabel="true class's logit − another's")
    left.set(title="Smoothing gives the logits a place to stop")
    theory_legend(left)
    theory_and_measurement(right, smoothing, targets, confidence, BLUE, "1 − ε + ε/K")
    right.set(
        xlabel="ε", ylabel="probability of the true class", title="The confidence settles on the target"
    )
    theory_legend(right)
