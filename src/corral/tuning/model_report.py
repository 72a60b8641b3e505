"""The report on a recipe for any module."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from corral.core import Recipe
from corral.core.losses import SquaredError, main_tensor
from corral.core.randomness import seeded
from corral.core.scoring import Criterion
from corral.core.trees import Tree, map_tensors, stack, tensors
from corral.errors import CorralError
from corral.regularizers import L1, GroupLasso
from corral.report.contents import Interval, Report, Selection, Skill
from corral.training.batches import Examples
from corral.training.budget import Budget
from corral.tuning import ablation, findings
from corral.tuning.ablation import Arm, Rows
from corral.tuning.constant import constant_losses
from corral.tuning.lab import Job, Lab, concatenated
from corral.tuning.material import Fold, Folds, shuffled
from corral.tuning.proposals import sample_inputs
from corral.tuning.scoring import Outcome, row_losses
from corral.tuning.traits import has_classes

_CHECKPOINTS, _FEWEST_CHECKPOINTS, _SEEN = 8, 4, 256
_LOSS_NAMES = {"cross_entropy": "log loss", "binary_cross_entropy": "log loss", "mse": "squared error"}


@dataclass(frozen=True)
class Subject:
    """A recipe to examine, and the ``work`` in steps that all its experiments may take."""

    lab: Lab
    folds: Folds
    recipe: Recipe
    lr: float
    steps: int
    seed: int
    work: float


def model_report(
    subject: Subject,
    title: str,
    code: str,
    notes: Sequence[str],
    estimate: Interval,
    effort: float = 1.0,
    **known: Any,
) -> Report:
    """Run the ablation on the fold that chose nothing. ``known`` fills in fields of ``Target``."""
    if not effort > 0:
        raise CorralError(f"effort must be a number above 0, but got {effort!r}.")
    lab, recipe, fold = replace(subject.lab, metric=None), subject.recipe, subject.folds.check
    members = 4 if lab.stack_size > 1 else 2
    runs = members * (len(ablation.ablations(recipe)) + 2 * ablation.SWEPT_PARTS) + ablation.RUNS_ON_HALVES
    whole = len(fold.train), subject.steps
    rows, steps = ablation.shorten(*whole, effort * subject.work / (runs * subject.steps))
    pool, states = shuffled(fold.train, subject.seed)[:rows], {}
    fold = replace(fold, train=pool, seen=lab.material.batches(pool[:_SEEN], 2 * lab.batch_size))

    def train(recipes: Sequence[Recipe], folds: Sequence[Fold], steps: int) -> list[list[Arm]]:
        jobs = [
            Job(each, subject.lr, own, subject.seed % 2**32 + k, keep_outputs=each in (recipe, Recipe()))
            for each in recipes
            for k, own in enumerate(folds)
        ]
        # Judging a row costs about a third of training on it.
        checkpoints = min(max(steps * lab.batch_size // fold.judged_rows, _FEWEST_CHECKPOINTS), _CHECKPOINTS)
        outcomes = lab.run(jobs, steps, Budget(), checkpoints=min(checkpoints, steps), on_finish=keep_state)
        groups = [outcomes[start : start + len(folds)] for start in range(0, len(jobs), len(folds))]
        return [[_arm(lab, group, fold, constant)] for group in groups]

    def keep_state(job: Job, outcome: Outcome) -> None:
        if job.recipe == recipe and job.fold is fold:
            states[job.seed] = outcome.states[max(outcome.states)]
        outcome.states = {}

    with seeded(subject.seed, lab.material.device), torch.inference_mode(False):
        constant = constant_losses(lab, subject.folds.check)
        on_all = partial(train, folds=[fold] * members, steps=steps)
        (arms,) = ablation.run_ablation(recipe, on_all, partial(findings.mattered, recipe))
        halves = [replace(fold, train=half) for half in pool.tensor_split(2)]
        (plain,), (regularized,) = train([Recipe(), recipe], halves, (steps + 1) // 2)
        target = replace(_target(subject, arms[recipe], estimate), **known)
        sample, kept = sample_inputs(lab), _selection(lab, recipe, states[min(states)])
    inputs = sample[0].flatten(1) if sample is not None and sample[0].is_floating_point() else None
    return Report(
        title,
        [findings.find(recipe, arms, (plain, regularized), target)],
        code,
        findings.constraints(recipe, lab.material.rows, lab.traits.weights, inputs),
        kept,
        [*notes, ablation.method_note(members, whole, (rows, steps), len(fold.units))],
    )


def _arm(lab: Lab, outcomes: Sequence[Outcome], fold: Fold, constant: np.ndarray) -> Arm:
    first, held, seen = outcomes[0], fold.held, fold.seen
    rows = Rows(first.weights, fold.units, np.ones((len(outcomes), len(fold.units)), bool), constant)
    training = np.mean([each.seen for each in outcomes], 0) @ first.seen_weights
    losses = np.array([each.held for each in outcomes])
    arm = Arm(rows, first.steps, first.sharpness, losses, training / first.seen_weights.sum())
    if not first.outputs:
        return arm

    def loss_of_mean(checkpoint: int, index: int) -> np.ndarray:
        outputs = stack([each.outputs[checkpoint][0][index] for each in outcomes])
        mean = map_tensors(lambda values: values.float().mean(0, keepdim=True), outputs)
        return row_losses(Criterion(lab.loss), mean, held[index], first.sharpness)[0][0]

    checkpoints = range(len(first.steps))
    averaged = np.array([np.hstack([loss_of_mean(c, i) for i in range(len(held))]) for c in checkpoints])
    if _single_values(lab, held) is None or main_tensor(first.outputs[0][0][0]).ndim > 2:
        return replace(arm, averaged=averaged)
    outputs = np.array([[_vectors(lab, each.outputs[c][0]) for c in checkpoints] for each in outcomes])
    labels, counted = _single_values(lab, seen), first.seen_weights > 0
    right = ((_vectors(lab, each.outputs[-1][1]).argmax(1) == labels)[counted].all() for each in outcomes)
    return replace(arm, averaged=averaged, outputs=outputs, separates=has_classes(lab.loss) and all(right))


def _single_values(lab: Lab, batches: Sequence[Examples]) -> np.ndarray | None:
    """The targets, if each row has one class or one amount."""
    if not has_classes(lab.loss) and not isinstance(Criterion(lab.loss).tasks.get(""), SquaredError):
        return None
    if any(batch.y.numel() != len(batch.y) for batch in batches):
        return None
    return concatenated([batch.y.flatten() for batch in batches]).cpu().double().numpy()


def _vectors(lab: Lab, outputs: Sequence[Tree]) -> np.ndarray:
    """``[rows, k]``. A single logit becomes two."""
    joined = torch.cat([each.reshape(len(each), -1) for each in map(main_tensor, outputs)]).cpu().float()
    binary = has_classes(lab.loss) and joined.shape[1] == 1
    return (torch.cat([-joined / 2, joined / 2], 1) if binary else joined).numpy()


def _target(subject: Subject, arm: Arm, estimate: Interval) -> findings.Target:
    lab, held = subject.lab, subject.folds.check.held
    name = _LOSS_NAMES.get(lab.loss, "loss") if isinstance(lab.loss, str) else "loss"
    target = findings.Target("", name, estimate)
    if arm.outputs is None or (values := _single_values(lab, held)) is None:
        return target
    if not has_classes(lab.loss):
        return replace(target, values=values)
    labels, weights = np.nan_to_num(values).round().clip(0).astype(int), arm.rows.weights
    accuracy = arm.rows.mean(arm.outputs[:, arm.choice[0]].argmax(-1) == labels).mean()
    commonest = np.bincount(labels, weights).max() / weights.sum()
    return replace(target, labels=labels, skill=Skill("accuracy", float(accuracy), float(commonest)))


def _selection(lab: Lab, recipe: Recipe, state: dict[str, Any]) -> Selection | None:
    """The inputs that still reach the first layer, if the recipe makes that layer sparse."""
    x, model = next(tensors(lab.example().x)), lab.build(0)
    model.load_state_dict(state)
    for part in (part for part in recipe if isinstance(part, L1 | GroupLasso)):
        weight = part.weight_sites(model, False)[0].parameter.detach()
        if x.ndim == weight.ndim == 2 and weight.shape[1] == x.shape[1]:
            sizes = weight.norm(dim=0).cpu().numpy()
            sizes[sizes < 0.01 * sizes.max()] = 0  # an average of weights keeps a trace of what went to zero
            return findings.selection(part, [f"input {index}" for index in range(len(sizes))], sizes)
    return None
