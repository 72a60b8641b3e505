"""The networks behind a table's report: several recipes as one population, on the same rows and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe
from corral.core.modes import evaluating
from corral.core.scoring import Criterion
from corral.training.batches import Examples, take
from corral.training.loop import Loop
from corral.training.parallel import run_side_by_side
from corral.tuning.ablation import Arm, Rows
from corral.tuning.scoring import SHARPNESS, row_losses
from corral.tuning.tables.candidates import Candidate, start_loop
from corral.tuning.tables.problem import Problem, Split
from corral.tuning.tables.tasks import Classes

FOLDS = 5
"""One more than the most members, so that some rows are in every member's training."""

_CHECKPOINTS = (0.08, 0.2, 0.35, 0.55, 0.8, 1.0)
_MOST_HELD, _FEWEST_HELD, _HELD_CELLS, _SEEN = 3000, 300, 40_000, 256


def member_splits(splits: Sequence[Split], members: int) -> list[Split]:
    """A fold for each member or, forward in time or with few groups, the last split for all."""
    judging = [split for split in splits if len(split.held)]
    return judging[:members] if len(judging) > members and judging[-1].serves else judging[-1:] * members


@dataclass(frozen=True)
class Bench:
    """A problem whose splits are the members of each arm, and the candidate that arms vary.

    Attributes:
        units: For each of the problem's rows, a number that the rows of one group share.
    """

    problem: Problem
    candidate: Candidate
    units: np.ndarray
    seed: int
    workers: int

    @cached_property
    def held(self) -> np.ndarray:
        cells = sum(len(task.default_opinion()) for task in self.problem.tasks)
        most = min(max(_HELD_CELLS // cells, _FEWEST_HELD), _MOST_HELD)
        return np.random.default_rng(0).permutation(self.problem.judged)[:most]

    @cached_property
    def seen(self) -> np.ndarray:
        """Rows that every member trains on."""
        rows = self.problem.splits[0].train
        for split in self.problem.splits[1:]:
            rows = shared if len(shared := np.intersect1d(rows, split.train)) else rows
        return np.random.default_rng(0).permutation(rows)[:_SEEN]

    @cached_property
    def targets(self) -> list[int]:
        """The positions of the targets that vary, and that held-out and training rows both have."""
        problem = self.problem
        present = {
            int(name): task.present(problem.targets[int(name)]) for name, task in problem.learned.items()
        }
        return [index for index, rows in present.items() if rows[self.held].any() and rows[self.seen].any()]

    def start(self, recipes: Sequence[Recipe]) -> Loop:
        seeds = np.random.SeedSequence([self.seed, 1]).generate_state(len(self.problem.splits)).tolist()
        candidates = [replace(self.candidate, recipe=recipe) for recipe in recipes]
        return start_loop(self.problem, candidates, seeds * len(recipes))

    def train(self, recipes: Sequence[Recipe]) -> list[list[Arm]]:
        """For each recipe, an arm for each of ``targets``."""
        half = (len(recipes) + 1) // 2
        jobs = [partial(self._train_together, group) for group in (recipes[:half], recipes[half:]) if group]
        return [arms for group in run_side_by_side(jobs, self.workers) for arms in group]

    def train_on_halves(self, recipe: Recipe) -> dict[int, Sequence[Arm]]:
        """By target, the plain arm and the recipe's, from two members that share no training row."""
        train, held, _ = self.problem.splits[0]
        places = np.random.default_rng(self.seed).permutation(self.units.max() + 1)[self.units[train]]
        splits = [Split(half, held) for half in np.array_split(train[places.argsort(kind="stable")], 2)]
        candidate = replace(self.candidate, steps=(self.candidate.steps + 1) // 2)
        halves = replace(self, problem=replace(self.problem, splits=splits), candidate=candidate)
        if len(train) < 2 or not halves.targets:
            return {}
        return dict(zip(halves.targets, zip(*halves.train([Recipe(), recipe]), strict=True), strict=True))

    @torch.no_grad()
    def opinions(self, loop: Loop, rows: np.ndarray) -> dict[int, Tensor]:
        """By target, ``[members, rows, k]``."""
        problem = self.problem
        with loop.objective.averaged() as network, evaluating(network):
            chunks = torch.from_numpy(rows).to(problem.device).split(256)
            outputs = [network(*take(problem.inputs, chunk[None])) for chunk in chunks]
        return {
            index: problem.tasks[index].opinion(torch.cat([each[str(index)] for each in outputs], 1)).cpu()
            for index in self.targets
        }

    def losses(
        self, index: int, opinions: Tensor, rows: np.ndarray, sharpness: Sequence[float] = (1.0,)
    ) -> tuple[np.ndarray, np.ndarray]:
        """``[members, sharpness, rows]`` for one target, and the rows' weights."""
        loss = "cross_entropy" if isinstance(self.problem.tasks[index], Classes) else "mse"
        batch = Examples(
            None, self.problem.targets[index][rows], torch.from_numpy(self.problem.weights[rows])
        )
        return row_losses(Criterion(loss), opinions, batch, sharpness)

    def _train_together(self, recipes: Sequence[Recipe]) -> list[list[Arm]]:
        loop, steps, history = self.start(recipes), [], []
        for progress in _CHECKPOINTS:
            if loop.advance(progress) is not None:
                steps.append(loop.step)
                history.append(self.opinions(loop, np.concatenate([self.held, self.seen])))
        by_target = [
            self._arms(index, steps, torch.stack([each[index] for each in history], 1))
            for index in self.targets
        ]
        return [list(arms) for arms in zip(*by_target, strict=True)]

    def _arms(self, index: int, steps: list[int], opinions: Tensor) -> list[Arm]:
        """From ``[recipes × members, checkpoints, held and seen rows, k]``."""
        splits, classes = self.problem.splits, isinstance(self.problem.tasks[index], Classes)
        sharpness, arms = SHARPNESS if classes else (1.0,), []
        holders = np.array([np.isin(self.held, split.held) for split in splits])
        default = self.problem.tasks[index].default_opinion().expand(1, len(self.held), -1)
        constant = self.losses(index, default, self.held)[0][0, 0]
        for own in opinions.split(len(splits)):
            held, seen = own.split([len(self.held), len(self.seen)], dim=2)
            with_mean = torch.cat([held, held.mean(0, keepdim=True)]).flatten(0, 1)
            losses, weights = self.losses(index, with_mean, self.held, sharpness)
            losses = losses.reshape(len(splits) + 1, len(steps), *losses.shape[1:])
            training, seen_weights = self.losses(index, seen.flatten(0, 1), self.seen, sharpness)
            training = (
                (training @ seen_weights / seen_weights.sum()).reshape(len(splits), len(steps), -1).mean(0)
            )
            right = seen[:, -1].argmax(-1) == self.problem.targets[index][self.seen]
            separates = classes and bool(right[:, seen_weights > 0].all())
            rows = Rows(weights, self.units[self.held], holders, constant)
            arms.append(
                Arm(rows, steps, sharpness, losses[:-1], training, losses[-1], held.numpy(), separates)
            )
        return arms
