"""Section 7.8: stopping early traces nearly the path that L2 does."""

from collections.abc import Iterator

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import BLUE, GREY, ORANGE, PURPLE
from corral.guide.experiments.fitting import SETTLED, linear_path, zero_linear
from corral.guide.experiments.problems import strengths_between, valley

RATE = 0.05
STEPS = 600
SHOWN = 20
ROWS = 40
FEATURES = 36
EPOCHS = 200


def run(figure: Figure) -> Iterator[Comparison]:
    left, middle, right = figure.subplots(1, 3, width_ratios=(1.25, 1, 1))
    yield from _beside_ridge(left, middle)
    yield from _on_validation_data(right)


def _beside_ridge(plane: Axes, curves: Axes) -> Iterator[Comparison]:
    problem = valley()
    steps = torch.cat([torch.tensor([SHOWN]), strengths_between(2, STEPS, 14).round().long()])
    strengths = 1 / (RATE * steps.double())
    path = linear_path(None, problem.data(), 1, steps=STEPS, lr=RATE)[:, 0]
    ridge = linear_path(corral.L2(strengths.tolist()), problem.data(), len(steps), steps=300, lr=0.15)[-1]
    stopped, penalised = problem.shares(path), problem.shares(ridge)

    problem.draw(plane)
    plane.plot(*path.T, color=PURPLE, lw=2, label="descent, step by step")
    plane.plot(*ridge[1:].T, "o", color=PURPLE, markerfacecolor="white", label="L2 optima, α = 1/(ετ)")
    plane.set(title="Two similar paths")
    plane.legend(loc="upper right", frameon=True)
    for direction, (name, colour) in enumerate((("steep", BLUE), ("flat", ORANGE))):
        curves.plot(range(1, STEPS + 1), stopped[1:, direction], color=colour, label=f"{name}: stopped at τ")
        dots = steps[1:], penalised[1:, direction]
        curves.plot(*dots, "o", color=colour, markerfacecolor="white", label=f"{name}: L2")
        predicted = problem.descent_shares(steps[0], RATE)[direction]
        yield close(name, predicted, stopped[SHOWN, direction], SETTLED, step=SHOWN)
        predicted = problem.ridge_shares(strengths[0])[direction]
        yield close("ridge", predicted, penalised[0, direction], SETTLED, alpha=float(strengths[0]))
    curves.set(xscale="log", xlabel="step τ", ylabel="share learned", title="Steep directions come first")
    curves.set(ylim=(0, 1.3), yticks=torch.linspace(0, 1, 6))
    curves.legend(ncols=2, loc="upper center", fontsize=8, columnspacing=0.8, handlelength=1.2)


def _on_validation_data(axes: Axes) -> Iterator[Comparison]:
    x = torch.randn(ROWS + 500, FEATURES).double()
    y = x @ torch.randn(FEATURES).double() / 4 + torch.randn(len(x))
    data, valid = (x[:ROWS], y[:ROWS]), (x[ROWS:], y[ROWS:])
    model, settings = (
        zero_linear(FEATURES).double(),
        {"epochs": EPOCHS, "patience": EPOCHS, "batch_size": 500},
    )
    run = corral.train(model, data, valid=valid, loss="mse", optimizer=torch.optim.SGD, lr=RATE, **settings)  # type: ignore[arg-type]

    left, values, right = torch.linalg.svd(data[0], full_matrices=False)
    epochs = torch.arange(1, EPOCHS + 1)
    learned = 1 - (1 - RATE * 2 * values**2 / ROWS) ** epochs[:, None]
    predicted = ((learned * (data[1] @ left) / values) @ right @ valid[0].T - valid[1]).square().mean(1)

    for key, colour in (("valid_loss", PURPLE), ("train_loss", GREY)):
        name = "validation" if key == "valid_loss" else "training"
        axes.plot(epochs, [record[key] for record in run.history], color=colour, label=name)
    axes.plot(run.best_epoch, run.best_loss, "k*", markersize=11, label="state returned")
    axes.set(xscale="log", xlabel="epoch", ylabel="loss", title="One run tries every strength")
    axes.legend()

    yield close("epoch", predicted.argmin() + 1, run.best_epoch, 0)
    returned = (model(valid[0]).detach()[:, 0] - valid[1]).square().mean()
    yield close("returned", predicted.min(), returned, SETTLED)
