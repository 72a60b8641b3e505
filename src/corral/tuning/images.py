"""The search on the built-in convolutional network, sized to an effort or to a time limit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from corral.core import Recipe
from corral.data.atomic import PathLike
from corral.models.convolutional import ImageNetwork, whitening_filters
from corral.regularizers import EMA, Affine, Dropout, LabelSmoothing, Mirror, Shift, WeightDecay
from corral.training.budget import Budget
from corral.training.loop import flat_then_linear
from corral.training.muon import FilterMuon
from corral.tuning.journal import Journal
from corral.tuning.lab import Lab
from corral.tuning.material import Folds, Material, batch_size_for, make_folds
from corral.tuning.planning import Pace, Plan, counted_plan, timed_plan
from corral.tuning.proposals import propose
from corral.tuning.space import Range, Scale, Space
from corral.tuning.study import Study, Trained, identify
from corral.tuning.tables.portfolio import Effort

PROXY_BREADTH = 0.5
"""Recipes are compared, and reports measured, on a network this narrow."""

_BREADTHS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
_FINAL_SHARE, _RACE_REACH = 0.88, 6
_NARROW_SHARE = 0.25  # of the usual length: down to it, a shorter run beats a breadth below 1
_LONGEST = 3.0  # times the usual number of epochs
_ROWS_FOR_TEN_FOLDS = 3000
_CPU_BATCH = 64  # the maps of more images outgrow the caches


class Size(NamedTuple):
    """What an effort buys: ``length`` scales the epochs. Under a time limit, the limit decides instead."""

    breadth: float
    length: float
    rounds: int


SIZES: dict[Effort, Size] = {
    "fast": Size(0.5, 0.3, 1),
    "default": Size(1.0, 0.8, 1),
    "high": Size(2.0, 2.0, 3),
}


@dataclass(frozen=True)
class ImageProblem:
    """Standardised images ``[N, C, H, W]`` with their labels, on the training device."""

    material: Material
    folds: Folds
    patches: Tensor
    classes: int
    workers: int

    @classmethod
    def of(
        cls,
        images: Tensor,
        labels: Tensor,
        classes: int,
        seed: int,
        device: torch.device,
        workers: int,
        mapped: bool = False,
    ) -> "ImageProblem":
        """Images that are ``mapped`` from a file go to an accelerator a batch at a time."""
        streamed = mapped and device.type != "cpu"
        rows = Subset(TensorDataset(images, labels), range(len(images))) if streamed else (images, labels)
        material = Material(rows, device)
        count = 10 if len(images) >= _ROWS_FOR_TEN_FOLDS else 5
        folds = make_folds(material, None, None, _batch_size(material), seed, count)
        return cls(material, folds, whitening_filters(images[material.spread(500)]), classes, workers)

    def lab(self, breadth: float, on_step: Callable[[], None] = lambda: None) -> Lab:
        return Lab(
            partial(ImageNetwork, self.patches, self.classes, breadth),
            self.material,
            "cross_entropy",
            _batch_size(self.material),
            self.workers,
            FilterMuon,
            schedule=partial(flat_then_linear, decay=0.8),
            on_step=on_step,
        )

    @property
    def lr(self) -> float:
        return round(0.08 * (_batch_size(self.material) / 128) ** 0.5, 3)

    @property
    def usual_steps(self) -> int:
        """Beyond this length, time is better spent on breadth."""
        rows = self.material.rows
        epochs = min(max(25_000 / rows**0.75, 4), 60)
        return max(round(epochs * rows / _batch_size(self.material)), 100)

    def decay(self, steps: int) -> WeightDecay:
        """It goes with the length of a run, so a short trial cannot choose it for a long one."""
        return WeightDecay(float(f"{0.3 / self.lr / max(steps, 100) ** 0.5:.2g}"))

    def space(self, lab: Lab, steps: int) -> Space:
        proposed = propose(lab).without(Dropout, EMA)
        return Space(proposed, self.decay(steps), Range(LabelSmoothing(0.2), 0.05, 0.4))


def search_images(
    problem: ImageProblem,
    effort: Effort,
    recipe: Recipe | None,
    seed: int,
    budget: Budget,
    checkpoint: PathLike | None,
    settings: Sequence[object],
    advance: Callable[[float], None],
) -> tuple[Study, Trained, float]:
    """The study, its result and that result's breadth. ``advance`` is told each share of the work done."""
    meter = _Meter(budget, advance)
    proxy, size = problem.lab(PROXY_BREADTH, meter.step), SIZES[effort]
    journal = Journal()
    if checkpoint is not None:
        journal = Journal(checkpoint, identify(proxy, problem.folds, effort, recipe, seed, *settings))
    breadth, steps = size.breadth, round(size.length * problem.usual_steps)
    space = problem.space(proxy, steps) if recipe is None else Space(recipe)
    study = Study(proxy, problem.folds, space, Scale(problem.lr, problem.lr), seed, budget, journal)
    if budget.deadline is None:
        plan = counted_plan(proxy, steps, size.rounds)
        meter.steps = 2 * steps + sum(math.prod(each) for each in plan.ladder) * (recipe is None)
        study.run_race(plan, size.rounds, None, 0.0)
        trained = study.finish(problem.lab(breadth, meter.step), steps)
    else:
        pace = study.pace(proxy, stack=False)
        seconds = (budget.share(_FINAL_SHARE) or 0) / study.final_waves(proxy)
        affordable = {each: seconds / (pace.step * _cost(each)) for each in _BREADTHS}
        needed = {each: problem.usual_steps * (1 if each > 1 else _NARROW_SHARE) for each in _BREADTHS}
        breadth = max((each for each in _BREADTHS if affordable[each] >= needed[each]), default=_BREADTHS[0])
        longest = round(_LONGEST * problem.usual_steps)
        steps = max(min(int(affordable[breadth]), longest), 1)
        final_seconds = steps * pace.step * _cost(breadth) * study.final_waves(proxy)
        plan = timed_plan(proxy, budget, pace, (budget.share(0.98) or 0) - final_seconds, steps, _RACE_REACH)
        breadth, saved = study.remembered("plan", [breadth, asdict(plan)])
        plan = Plan(**saved)
        if recipe is None:
            study = replace(study, space=Space(space, problem.decay(plan.final_steps)))
        study.run_race(plan, len(plan.ladder), pace, final_seconds)
        # After the last checkpoint, the held-out images are scored in several views.
        closing = Pace(pace.step * _cost(breadth), 4 * pace.checkpoint * _cost(breadth))
        trained = study.finish(problem.lab(breadth, meter.step), longest, closing)
    return study, trained, PROXY_BREADTH if trained.lab is proxy else breadth


@torch.no_grad()
def mean_logits(networks: Sequence[nn.Module], recipe: Recipe, images: Tensor) -> Tensor:
    """Over the networks, each mirror image that they were trained on, and a shift if they know shifts."""
    mirrored = [images]
    for part in (part for part in recipe if isinstance(part, Mirror) and not part.is_off):
        mirrored += [view.flip(-2 if part.vertical else -1) for view in mirrored]
    shifts = any(isinstance(part, Shift | Affine) and not part.is_off for part in recipe)
    logits = []
    for index, network in enumerate(networks):
        views = list(mirrored)
        if shifts and network.design != 1:
            # One pixel moves every pooling window; each network looks its own way.
            margins = (1, -1, 1, -1) if index % 2 else (-1, 1, -1, 1)
            views += [F.pad(view.float(), margins, "replicate") for view in mirrored]
        logits += [torch.cat([network(some) for some in view.split(_CPU_BATCH)]) for view in views]
    return torch.stack(logits).mean(0)


def _batch_size(material: Material) -> int:
    size = batch_size_for(material.rows)
    return min(size, _CPU_BATCH) if material.device.type == "cpu" else size


def _cost(breadth: float) -> float:
    """The time of a step, relative to the proxy's."""
    ratio = breadth / PROXY_BREADTH
    return 0.1 + 0.6 * ratio + 0.3 * ratio**2


class _Meter:
    """Turns steps into shares of the whole: by the clock if there is a limit, else by count."""

    def __init__(self, budget: Budget, advance: Callable[[float], None]) -> None:
        self.seconds, self.advance = budget.share(1), advance
        self.steps, self._last = 1, time.monotonic()

    def step(self) -> None:
        before, self._last = self._last, time.monotonic()
        self.advance((self._last - before) / self.seconds if self.seconds else 1 / self.steps)
