"""Predicting under noise and under attack (sections 7.12 and 7.13)."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from corral.core import Batch, CrossEntropy, Labels, Objective, Recipe, Regularizer, View
from corral.core._torch import is_compiled
from corral.core.backends import plain_recurrence, uncompiled
from corral.core.losses import BinaryCrossEntropy, Loss, LossSpec, as_loss, main_tensor
from corral.core.modes import evaluating, in_modes
from corral.core.precision import widen
from corral.core.randomness import seeded_alone
from corral.core.regularizer import Kind
from corral.core.trees import Tree, map_tensors
from corral.errors import CorralError
from corral.regularizers.adversarial import Attack
from corral.regularizers.inputs import map_float_inputs


class Prediction(NamedTuple):
    """A mean over noisy passes, and the standard deviation between them."""

    mean: Tensor
    spread: Tensor


def monte_carlo(
    model: nn.Module,
    x: Tree,
    *,
    recipe: Recipe | Regularizer | None = None,
    loss: LossSpec = "cross_entropy",
    samples: int = 20,
    mean: Literal["arithmetic", "geometric"] = "arithmetic",
    seed: int = 0,
) -> Prediction:
    """Predict with dropout on: class probabilities for the cross-entropies, else the raw output.

    The model's own dropout is on, functional and attention dropout included, while batch norm uses
    its running statistics. Modes, buffers and torch's random state are left as they were.

    Args:
        model: A module, or an ``Objective``, which then supplies the recipe and the loss.
        recipe: Its noise on activations and weights is on too.
        mean: The ``"geometric"`` mean of probabilities is renormalised.

    Gal and Ghahramani, "Dropout as a Bayesian approximation", 2016.
    """
    if isinstance(model, Objective):
        if len(model.criterion.tasks) > 1:
            raise CorralError("monte_carlo predicts one task. Pass a module that returns that task's output.")
        now = Recipe(*(part.frozen_at(model.steps) for part in model.recipe))
        (loss,), recipe = model.criterion.tasks.values(), recipe or now
        model = model.model
    scoring = as_loss(loss)
    has_classes = isinstance(scoring, CrossEntropy | BinaryCrossEntropy)
    means = ("arithmetic", "geometric") if has_classes else ("arithmetic",)
    if samples < 2 or mean not in means:
        raise CorralError(
            f"Expected samples >= 2, and mean='arithmetic' or, for classes, 'geometric', but got "
            f"samples={samples} and mean={mean!r}."
        )
    noises = Recipe(
        *(part for part in Recipe(recipe or Recipe()) if part.kind in (Kind.WEIGHTS, Kind.ACTIVATIONS))
    )
    modes = {layer: not hasattr(layer, "track_running_stats") for layer in model.modules()}
    with _temporary(model, noises, scoring, seed) as objective, in_modes(modes), torch.no_grad():
        network = objective.plan.network
        batch, draws = Batch(network.with_members(x), ()), []
        for number in range(samples):
            inputs, weights, edits = objective.new_call(number).begin(batch)
            output = objective.plan.passes.run(inputs, weights | network.spare_buffers(), edits)
            draws.append(widen(main_tensor(output, member_axis=True)))
    outputs = torch.stack(draws)
    if (outputs == outputs[0]).all():
        warnings.warn(
            "Every pass gave the same output: the model has no dropout. Pass recipe=.", stacklevel=2
        )
    predictions = torch.stack([as_prediction(scoring, draw) for draw in draws])
    centre = predictions.mean(0) if mean == "arithmetic" else as_prediction(scoring, outputs.mean(0))
    return network.without_members(Prediction(centre, predictions.std(0)))


def adversarial_examples(
    model: nn.Module, x: Tree, y: Tree, attack: Attack, *, loss: LossSpec = "cross_entropy", seed: int = 0
) -> Tree:
    """``x`` as ``attack``, an ``FGSM`` or a ``PGD``, perturbs it against the model in eval mode."""
    with _attacking(model, attack, loss, seed) as objective:
        if attack.on is not None:
            raise CorralError(f"{attack!r} perturbs a layer, so no input comes of it. Leave on= out.")
        view, shifts = _attack(objective, x, y, 0)
    remaining = iter(shifts)
    attacked = map_float_inputs(attack, lambda v: (v.detach() + next(remaining)).to(v.dtype), view.batch.x)
    return objective.plan.network.without_members(attacked)


def robust_accuracy(
    model: nn.Module,
    x: Tree,
    y: Tensor,
    attack: Attack,
    *,
    loss: LossSpec = "cross_entropy",
    restarts: int = 1,
    batch_size: int = 256,
    seed: int = 0,
) -> float:
    """The share of labels that the model, in eval mode, gets right both clean and after every attack.

    Args:
        attack: An ``FGSM`` or a ``PGD``.
        loss: ``"cross_entropy"`` or ``"binary_cross_entropy"``.
        restarts: How many times to attack each example.

    Example:
        >>> model, x = nn.Linear(4, 3), torch.randn(50, 4)
        >>> corral.robust_accuracy(model, x, model(x).argmax(1), corral.PGD(0.0))
        1.0
    """
    scoring = as_loss(loss)
    if not isinstance(scoring, CrossEntropy | BinaryCrossEntropy) or min(restarts, batch_size) < 1:
        raise CorralError(
            f"Expected a cross-entropy loss, restarts >= 1 and batch_size >= 1, but got {loss!r}, "
            f"{restarts} and {batch_size}."
        )
    right = labelled = 0
    with _attacking(model, attack, scoring, seed) as objective:
        if objective.plan.network.stacked:
            raise CorralError("robust_accuracy scores one model, but got a population. Pass one member.")
        device = objective.plan.network.first_parameter().device
        for start in range(0, len(y), batch_size):
            rows = slice(start, start + batch_size)
            inputs, labels = map_tensors(lambda values: values[rows].to(device), (x, y))  # noqa: B023
            outputs = []
            for restart in range(restarts):
                view, shifts = _attack(objective, inputs, labels, start * restarts + restart)
                outputs.append(map_tensors(Tensor.detach, attack.forward_shifted(view, shifts)))
            correct, present = zip(
                *(find_correct(scoring, o, labels[None]) for o in (view.output, *outputs)), strict=True
            )
            right += int((torch.stack(correct).all(0) & present[0]).sum())
            labelled += int(present[0].sum())
    if not labelled:
        raise CorralError("robust_accuracy needs a labelled example, but got none.")
    return right / labelled


@contextmanager
def _temporary(
    model: nn.Module, recipe: Recipe | Regularizer, loss: LossSpec, seed: int
) -> Iterator[Objective]:
    objective = Objective(model, recipe, loss, seed=seed)
    try:
        # Graphs compiled earlier know nothing of this objective's hooks.
        eager = uncompiled() if is_compiled(model) else nullcontext()
        with eager, seeded_alone(seed, objective.plan.network.first_parameter().device):
            yield objective
    finally:
        objective.remove()
        torch.clear_autocast_cache()


@contextmanager
def _attacking(model: nn.Module, attack: Attack, loss: LossSpec, seed: int) -> Iterator[Objective]:
    if not isinstance(attack, Attack):
        raise CorralError(f"attack must be corral.FGSM or corral.PGD, but got {attack!r}.")
    model = model.model if isinstance(model, Objective) else model
    acting = attack.at(lambda step: 0.0) if attack.is_off else attack  # a schedule is never left out
    with (
        _temporary(model, acting, loss, seed) as objective,
        evaluating(model),
        plain_recurrence(model),
        torch.enable_grad(),
    ):
        yield objective


def _attack(objective: Objective, x: Tree, y: Tree, number: int) -> tuple[View, list[Tensor]]:
    plan, call = objective.plan, objective.new_call(number)
    x, y = plan.network.with_members((x, y))
    call.read(plan.passes.run(*call.begin(Batch(x, (Labels(y),)))))
    (bound,) = plan.bound
    view = View(call, bound)
    return view, bound.part.worst_shifts(view, bound.strength)


def as_prediction(loss: Loss, output: Tensor) -> Tensor:
    """Probabilities under the cross-entropies, and otherwise the output itself."""
    if isinstance(loss, CrossEntropy):
        return output.softmax(loss.find_axis(output, None))
    return output.sigmoid() if isinstance(loss, BinaryCrossEntropy) else output


def find_correct(loss: Loss, output: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
    """Which labels the output gets right, and which are present."""
    prediction = loss.prepare(output, y)
    labels, present = loss.read(prediction, y)
    if isinstance(loss, BinaryCrossEntropy):
        return (prediction > 0) == (labels > 0.5), present
    return prediction.argmax(-1) == (labels.argmax(-1) if labels.is_floating_point() else labels), present
