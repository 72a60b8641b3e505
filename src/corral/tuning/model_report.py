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
from corral.training.parallel import Budget
from corral.tuning import ablation, findings
from corral.tuning.ablation import Arm, Rows
from corral.tuning.constant import constant_losses
from corral.tuning.lab import Job, Lab, concatenated
from corral.tuning.material import Folds, shuffled
from corral.tuning.proposals import sample_inputs
from corral.tuning.scoring import Outcome, row_losses
from corral.tuning.traits import has_classes

_SHARE_DRAWN = 0.85  # of the training rows, by each member
_CHECKPOINTS = 8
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
    runs = members * (len(ablation.ablations(recipe)) + 2 * ablation.SWEPT_PARTS)
    whole = round(len(fold.train) * _SHARE_DRAWN), subject.steps
    rows, steps = ablation.shorten(*whole, effort * subject.work / (runs * subject.steps))
    pool = shuffled(fold.train, subject.seed)[: round(rows / _SHARE_DRAWN)]
    # Every member trains on the first rows, so that one sample shows the training loss of all.
    core = max(min(256, rows // 3), 1)
    seen = lab.material.batches(pool[:core], 2 * lab.batch_size)
    folds = [
        replace(
            fold,
            train=torch.cat([pool[:core], pool[core:].roll(k * (len(pool) - rows))[: rows - core]]),
            seen=seen,
        )
        for k in range(members)
    ]
    full: list[Outcome] = []

    def train(recipes: Sequence[Recipe]) -> list[list[Arm]]:
        jobs = [
            Job(each, subject.lr, own, subject.seed % 2**32 + k, keep_outputs=each in (recipe, Recipe()))
            for each in recipes
            for k, own in enumerate(folds)
        ]
        outcomes = lab.run(jobs, steps, Budget(), checkpoints=min(_CHECKPOINTS, steps), on_finish=keep_full)
        groups = [outcomes[start : start + members] for start in range(0, len(jobs), members)]
        return [[_arm(lab, group, fold.held, seen, fold.units)] for group in groups]

    def keep_full(job: Job, outcome: Outcome) -> None:
        if job.recipe == recipe and job.fold is folds[0]:
            full.append(outcome)
        else:
            outcome.states = {}

    with seeded(subject.seed, lab.material.device), torch.inference_mode(False):
        (arms,) = ablation.run_ablation(recipe, train, partial(findings.mattered, recipe))
        target = replace(_target(subject, arms[recipe], estimate), **known)
        sample, kept = sample_inputs(lab), _selection(lab, recipe, full[0])
    inputs = sample[0].flatten(1) if sample is not None and sample[0].is_floating_point() else None
    return Report(
        title,
        [findings.find(recipe, arms, target)],
        code,
        findings.constraints(recipe, lab.material.rows, lab.traits.weights, inputs),
        kept,
        [*notes, ablation.method_note(members, whole, (rows, steps), len(fold.units))],
    )


def _arm(
    lab: Lab,
    outcomes: Sequence[Outcome],
    held: Sequence[Examples],
    seen: Sequence[Examples],
    units: np.ndarray,
) -> Arm:
    first = outcomes[0]
    rows = Rows(first.weights, units, np.ones((len(outcomes), len(units)), bool))
    training = np.mean([np.stack(each.seen)[:, 0] for each in outcomes], 0) @ first.seen_weights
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
    target = findings.Target("", name, estimate, constant_losses(lab, subject.folds.check))
    if arm.outputs is None or (values := _single_values(lab, held)) is None:
        return target
    if not has_classes(lab.loss):
        return replace(target, values=values)
    labels, weights = np.nan_to_num(values).round().clip(0).astype(int), arm.rows.weights
    accuracy = arm.rows.mean(arm.outputs[:, arm.choice[0]].argmax(-1) == labels).mean()
    commonest = np.bincount(labels, weights).max() / weights.sum()
    return replace(target, labels=labels, skill=Skill("accuracy", float(accuracy), float(commonest)))


def _selection(lab: Lab, recipe: Recipe, outcome: Outcome) -> Selection | None:
    """The inputs that still reach the first layer, if the recipe makes that layer sparse."""
    x, model = next(tensors(lab.example().x)), lab.build(0)
    model.load_state_dict(outcome.states[max(outcome.states)])
    for part in (part for part in recipe if isinstance(part, L1 | GroupLasso)):
        weight = part.weight_sites(model, False)[0].parameter.detach()
        if x.ndim == weight.ndim == 2 and weight.shape[1] == x.shape[1]:
            sizes = weight.norm(dim=0).cpu().numpy()
            sizes[sizes < 0.01 * sizes.max()] = 0  # an average of weights keeps a trace of what went to zero
            return findings.selection(part, [f"input {index}" for index in range(len(sizes))], sizes)
    return None
