"""The report on a recipe for any module."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from corral.core.losses import SquaredError, main_tensor
from corral.core.network import call
from corral.core.randomness import seeded
from corral.core.scoring import Criterion
from corral.core.trees import Tree, stack, tensors
from corral.errors import CorralError
from corral.families.evaluation import MetricRows, row_losses
from corral.families.module import ModuleFamily, best_snapshot, by_row
from corral.families.profile import has_classes
from corral.regularizers import L1, GroupLasso
from corral.report import findings
from corral.report.ablation import RUNS_ON_HALVES, SWEPT_PARTS, Ablation, variants
from corral.report.arms import Arm, paired
from corral.report.constant import constant_outputs
from corral.report.contents import Effect, Findings, Report, Selection, Skill
from corral.report.wording import number
from corral.training.evaluation import concatenated
from corral.trials.dataset import sample_inputs, shuffled
from corral.trials.runner import TrialRunner
from corral.trials.types import TrialConfig
from corral.validation.calibration import UNCALIBRATED
from corral.validation.estimates import Interval
from corral.validation.splits import Split

_FEWEST_SNAPSHOTS, _MOST_SNAPSHOTS = 4, 8
_LOSS_NAMES = {"cross_entropy": "log loss", "binary_cross_entropy": "log loss", "mse": "squared error"}


class Control(NamedTuple):
    """A simpler way to train the model, such as ``"a plain fine-tune"``."""

    name: str
    config: TrialConfig


@dataclass(frozen=True)
class AblationSpec:
    """A configuration to examine on a split that did not choose it, and the steps that all runs may take.

    Attributes:
        controls: What a pretrained model is compared with. Its runs are dear, so each arm is then one run.
    """

    family: ModuleFamily
    config: TrialConfig
    split: Split
    seed: int
    workers: int
    steps: float
    controls: Sequence[Control] = ()


def module_report(
    spec: AblationSpec,
    title: str,
    code: str,
    notes: Sequence[str],
    estimate: Interval,
    effort: float = 1.0,
    metric: Interval | None = None,
    **known: Any,
) -> Report:
    """Run the ablation. ``metric`` is the delivered model's, and ``known`` fills in fields of ``Target``."""
    if not effort > 0:
        raise CorralError(f"effort must be a number above 0, but got {effort!r}.")
    family, recipe = spec.family.changed(metric=None), spec.config.recipe
    with seeded(spec.seed, family.device), torch.inference_mode(False):
        reader, members = _ModuleReader(family, spec.split), _runs_in_an_arm(spec)
        runs = members * (len(variants(recipe)) + 2 * SWEPT_PARTS) + RUNS_ON_HALVES
        runner = TrialRunner(family, spec.workers)
        whole = Ablation(runner, spec.config, [spec.split] * members, family.units, [reader], (), spec.seed)
        ablation = _with_marks(whole.shortened(effort * spec.steps / (runs * spec.config.steps)))
        selection = _selection(ablation, family)
        (arms,), (halves,) = ablation.run(), ablation.run_on_halves()
        controls = {each.name: _train_control(ablation, whole, each.config) for each in spec.controls}
        target = _target(reader, arms[recipe], estimate)
        if metric is not None and spec.family.metric is not None:
            own = spec.family.metric
            constant = MetricRows(own, reader.constant_outputs, family.batches(reader.rows)).value()
            ends = own.as_loss(metric.low), own.as_loss(metric.high)
            skill = Skill(own.name, metric.value, own.as_loss(constant))
            target = replace(target, skill=skill, beats_constant=bool(max(ends) < constant))
        sample = sample_inputs(family.data, family.setup.batch_size)
    inputs = sample[0].flatten(1) if sample is not None and sample[0].is_floating_point() else None
    found = findings.find(recipe, arms, halves, replace(target, **known))
    found, comparison = _with_controls(found, arms[recipe], controls)
    return Report(
        title,
        [found],
        code,
        findings.constraints(recipe, family.data.rows, family.profile.weights, inputs),
        selection,
        [*comparison, *notes, ablation.describe(whole)],
    )


@dataclass(frozen=True, eq=False)
class _ModuleReader:
    """Outputs are a list of batches."""

    family: ModuleFamily
    split: Split

    @property
    def rows(self) -> np.ndarray:
        return self.split.validation

    @property
    def has_classes(self) -> bool:
        return has_classes(self.family.loss)

    @cached_property
    def constant_outputs(self) -> list[Tree]:
        training_rows = shuffled(self.split.train, 0)[: 4 * len(self.rows)]
        return constant_outputs(self.family, training_rows, self.family.batches(self.rows))

    def losses(
        self, outputs: Any, rows: np.ndarray, grid: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        criterion, grid = Criterion(self.family.loss), self.family.grid if grid is None else grid
        pairs = zip(outputs, self.family.batches(rows), strict=True)
        losses, weights = zip(
            *(row_losses(criterion, stack([each]), batch, grid) for each, batch in pairs), strict=True
        )
        return np.concatenate(losses, -1)[0], np.concatenate(weights)

    def constant(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, weights = self.losses(self.constant_outputs, rows, UNCALIBRATED)
        return losses[0], weights

    def truth(self, rows: np.ndarray) -> np.ndarray | None:
        if not self._has_one_vector_a_row:
            return None
        return concatenated([batch.y.flatten() for batch in self.family.batches(rows)]).cpu().double().numpy()

    def vectors(self, outputs: Any) -> np.ndarray:
        """A single logit becomes two."""
        joined = torch.cat([each.reshape(len(each), -1) for each in map(main_tensor, outputs)]).cpu().float()
        binary = self.has_classes and joined.shape[1] == 1
        return (torch.cat([-joined / 2, joined / 2], 1) if binary else joined).numpy()

    @cached_property
    def _has_one_vector_a_row(self) -> bool:
        loss, batch = Criterion(self.family.loss).tasks.get(""), self.family.example
        if not (self.has_classes or isinstance(loss, SquaredError)) or batch.y.numel() != len(batch.y):
            return False
        with torch.no_grad():
            return main_tensor(by_row(call(self.family.build(0).eval(), batch.x))).ndim <= 2


def _runs_in_an_arm(spec: AblationSpec) -> int:
    if spec.controls:
        return 1
    return 4 if spec.family.stack_size > 1 else 2


def _train_control(ablation: Ablation, whole: Ablation, config: TrialConfig) -> Arm:
    """On the ablation's rows, and shortened as much as that was."""
    steps = math.ceil(config.steps * ablation.config.steps / whole.config.steps)
    (arms,) = replace(ablation, config=replace(config, steps=steps)).train([config.recipe])
    return arms[config.recipe]


def _with_controls(found: Findings, full: Arm, controls: dict[str, Arm]) -> tuple[Findings, list[str]]:
    """With an effect for each control, and a sentence that gives their losses."""
    gains = {name: paired(full.rows, arm.stopped, full.stopped) for name, arm in controls.items()}
    if not gains:
        return found, []
    effects = [Effect(f"Going beyond {name}", gain) for name, gain in gains.items()]
    others = " and ".join(
        f"{name} has {number(found.ablated_loss + gain.value)}" for name, gain in gains.items()
    )
    note = (
        f"On the report's rows, fine-tuning as searched has a {found.loss_name} of "
        f"{number(found.ablated_loss)}, while {others}."
    )
    return replace(found, effects=[*effects, *found.effects]), [note]


def _with_marks(ablation: Ablation) -> Ablation:
    """Evaluating a row costs about a third of training on it."""
    affordable = ablation.config.steps * ablation.config.batch_size // (2 * len(ablation.validation))
    count = min(max(affordable, _FEWEST_SNAPSHOTS), _MOST_SNAPSHOTS)
    return replace(ablation, marks=[(index / count) ** 1.5 for index in range(1, count + 1)])


def _target(reader: _ModuleReader, arm: Arm, estimate: Interval) -> findings.Target:
    loss = reader.family.loss
    name = (
        _LOSS_NAMES.get(loss, "loss")
        if isinstance(loss, str)
        else "log loss"
        if reader.has_classes
        else "loss"
    )
    target = findings.Target("", name, estimate)
    if arm.outputs is None or (values := reader.truth(reader.rows)) is None:
        return target
    if not reader.has_classes:
        return replace(target, values=values)
    labels, weights = np.nan_to_num(values).round().clip(0).astype(int), arm.rows.weights
    accuracy = arm.rows.mean(arm.outputs[:, arm.choice[0]].argmax(-1) == labels).mean()
    commonest = np.bincount(labels, weights).max() / weights.sum()
    return replace(target, labels=labels, skill=Skill("accuracy", float(accuracy), float(commonest)))


def _selection(ablation: Ablation, family: ModuleFamily) -> Selection | None:
    """The inputs that still reach the first layer, if the recipe makes that layer sparse."""
    x, recipe = next(tensors(family.example.x)), ablation.config.recipe
    if x.ndim != 2 or not (lassos := [part for part in recipe if isinstance(part, L1 | GroupLasso)]):
        return None
    trial = replace(ablation.trials([recipe])[0], keep_states="best", keep_outputs=False)
    (result,) = ablation.runner.run([trial], ablation.marks)
    model = family.build(trial.seed, result.snapshots[best_snapshot(result)].state)
    for part in lassos:
        weight = part.weight_sites(model, False)[0].parameter.detach()
        if weight.ndim == 2 and weight.shape[1] == x.shape[1]:
            sizes = weight.norm(dim=0).cpu().numpy()
            sizes[sizes < 0.01 * sizes.max()] = 0  # an average of weights keeps a trace of what went to zero
            return findings.selection(part, [f"input {index}" for index in range(len(sizes))], sizes)
    return None
