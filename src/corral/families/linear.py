"""Penalised linear models as a family. A trial follows a path of strengths, with a snapshot at each."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe
from corral.data.cells import spread_rows
from corral.families.linear_problem import LinearProblem
from corral.models.heads import Task, head_sizes
from corral.models.linear import LinearInputs, linear_outputs
from corral.training.budget import Budget
from corral.training.convex import minimize_smooth, minimize_with_l1
from corral.trials.course import Course
from corral.trials.types import Evaluation, Snapshot, Trial, TrialConfig, TrialResult

_RIDGE_POINTS = 20
_RIDGE_RATIO = 10**-0.5
_STRONGEST_RIDGE = 30  # the ratio of noise to signal for which the path's first point is right
_NEGLIGIBLE_RIDGE = 0.03  # as a share of the least curvature
_L1_POINTS = 10
_L1_RATIO = 0.55
_L2_FOR_EACH_L1 = 0.1
_RIDGE_OVERSHOOT = 1.25  # of the lowest validation loss; on collinear inputs it can rise and fall again
_POINTS_KEPT = 4  # for each target
_TEXT_LEAST_GAIN = 3e-3  # steps on n-grams are slow, and the last ones change no prediction

_ROWS_AN_INPUT = 100  # with more rows than this, the coefficients hardly change
_MOST_ROWS_AN_INPUT_FOR_L1 = 20
_AMPLE_ROWS = 3000
_FEWEST_SAMPLED = 1000
_MOST_TEXT_ROWS = 200_000
_MOST_PRODUCTS = 20_000_000  # for one split's outputs on its rows
_LOSS_COST = 40  # of one output's loss, in products
_WORKING_COPIES = 24  # coefficients, gradients, L-BFGS's history and the points kept
_ROWS_AT_ONCE = 4096

PathPoint = tuple[float, float, Tensor, np.ndarray]
"""The L1 and L2 strengths, the coefficients under them, and each head's validation loss."""


@dataclass(frozen=True)
class LinearSettings:
    """Whether the penalty is the elastic net or L2 alone, and whether the model reads the n-grams."""

    elastic_net: bool = False
    reads_text: bool = False


@dataclass(frozen=True, eq=False)
class LinearFamily:
    """A table for linear models, which train on the CPU. Evaluations hold outputs ``[rows, k]`` by head.

    A snapshot's state holds ``weight`` and ``bias``, as ``linear_outputs`` takes them, and ``strengths``.

    Attributes:
        ngrams: How many of the sparse columns, at their end, are n-grams.
        heads, targets: The tasks that vary and their encoded targets, by the name of their head.
    """

    inputs: LinearInputs
    ngrams: int
    heads: dict[str, Task]
    targets: dict[str, Tensor]
    weights: np.ndarray
    stack_size: int = 2**20
    draws_globally: bool = False

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def configs(self, rows: int, text_only: bool = False) -> list[TrialConfig]:
        """The paths that are worth their time on so many training rows, the quickest first."""
        settings, plain = [], LinearSettings()
        width = self._width(plain)
        if width and not text_only and self._most_rows(plain) >= min(rows, _FEWEST_SAMPLED):
            settings.append(plain)
            if width > 1 and rows <= min(_MOST_ROWS_AN_INPUT_FOR_L1 * self._dense_width, _AMPLE_ROWS):
                settings.append(LinearSettings(elastic_net=True))
        if self.ngrams:
            settings.append(LinearSettings(reads_text=True))
        return [
            TrialConfig(Recipe(), 0.0, _L1_POINTS if each.elastic_net else _RIDGE_POINTS, rows, each)
            for each in settings
        ]

    def stack_key(self, trial: Trial) -> Hashable:
        return trial.config.settings

    def cost(self, config: TrialConfig) -> float:
        return self._width(config.settings)

    def memory(self, config: TrialConfig) -> int:
        rows = min(len(self.weights), self._most_rows(config.settings))
        return 4 * sum(self._sizes) * (_WORKING_COPIES * self._width(config.settings) + 4 * rows)

    def fingerprint(self) -> Iterable[Any]:
        numbers, flags, sparse = self.inputs
        entries = () if sparse is None else (sparse.data, sparse.indices, sparse.indptr)
        return numbers, flags, entries

    def train(self, trials: Sequence[Trial], course: Course) -> list[TrialResult]:
        settings, own_time = trials[0].config.settings, Budget(course.seconds)

        def stop() -> bool:
            return own_time.spent or course.budget.interrupted

        with torch.no_grad():
            problem = self._problem(trials)
            path = (
                _elastic_net_path(problem, stop)
                if settings.elastic_net
                else _ridge_path(problem, stop, settings.reads_text)
            )
            points = _best_points(path, _RIDGE_OVERSHOOT if settings == LinearSettings() else 1.0, stop)
            return [self._result(problem, points, split, trial) for split, trial in enumerate(trials)]

    @cached_property
    def _sizes(self) -> list[int]:
        return head_sizes(self.heads.values())

    @property
    def _dense_width(self) -> int:
        return self.inputs.numbers.shape[1] + self.inputs.flags.shape[1]

    def _width(self, settings: LinearSettings) -> int:
        width = self._dense_width + (0 if self.inputs.sparse is None else self.inputs.sparse.shape[1])
        return width if settings.reads_text else width - self.ngrams

    def _most_rows(self, settings: LinearSettings) -> int:
        """A large table is sampled. Networks do better there, so a linear model must cost next to nothing."""
        if settings.reads_text:
            return _MOST_TEXT_ROWS
        affordable = _MOST_PRODUCTS // (sum(self._sizes) * (self._dense_width + _LOSS_COST))
        return min(max(_ROWS_AN_INPUT * self._width(settings), _AMPLE_ROWS), affordable)

    def _read(self, rows: np.ndarray, settings: LinearSettings) -> LinearInputs:
        inputs, sparse_width = self.inputs.take(rows), self._width(settings) - self._dense_width
        return inputs._replace(sparse=inputs.sparse[:, :sparse_width] if sparse_width else None)

    def _problem(self, trials: Sequence[Trial]) -> LinearProblem:
        settings = trials[0].config.settings
        in_part = np.zeros((2, len(trials), len(self.weights)), bool)
        for split, trial in enumerate(trials):
            in_part[0, split, trial.split.train] = in_part[1, split, trial.split.validation] = True
        trained_on, most = in_part[0].any(0), self._most_rows(settings)
        kinds = np.flatnonzero(trained_on), np.flatnonzero(in_part[1].any(0) & ~trained_on)
        rows = np.concatenate([each[spread_rows(len(each), most)] for each in kinds])
        training, validation = torch.from_numpy(in_part[:, :, rows] * self.weights[rows]).float().contiguous()
        targets = [target[rows] for target in self.targets.values()]
        inputs = self._read(rows, settings)
        return LinearProblem(inputs, list(self.heads.values()), targets, training, validation)

    def _result(
        self, problem: LinearProblem, points: dict[int, PathPoint], split: int, trial: Trial
    ) -> TrialResult:
        rows = trial.split.validation
        states = [problem.state(coefficients, split) for _, _, coefficients, _ in points.values()]
        weight, bias = (torch.cat([state[name] for state in states], -1) for name in ("weight", "bias"))
        blocks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        outputs = [
            linear_outputs(weight, bias, *self._read(block, trial.config.settings).tensors()).float()
            for block in blocks
        ]
        result = TrialResult()
        for index, (step, (l1, l2, _, _)) in enumerate(points.items()):
            validation = Evaluation()
            if outputs:
                own = torch.cat([block.chunk(len(points), 1)[index] for block in outputs])
                validation.outputs = dict(zip(self.heads, own.split(self._sizes, 1), strict=True))
            state = states[index] | {"strengths": torch.from_numpy(np.array([l1, l2]))}
            result.snapshots.append(Snapshot(step, validation, state=state))
        return result


def _ridge_path(problem: LinearProblem, stop: Callable[[], bool], reads_text: bool) -> Iterator[PathPoint]:
    coefficients = problem.dense.new_zeros(problem.shape)
    curvatures = problem.assess(coefficients)[1]
    rows = float(problem.training.count_nonzero(1).max())
    l2 = _STRONGEST_RIDGE * float(curvatures.max()) * problem.total_variance / rows
    minimize = partial(minimize_smooth, least_gain=_TEXT_LEAST_GAIN) if reads_text else minimize_smooth
    for _ in range(_RIDGE_POINTS):
        objective = partial(problem.objective, l2=l2)
        coefficients = minimize(objective, coefficients, problem.preconditioner(curvatures, l2), stop)
        losses, curvatures = problem.assess(coefficients)
        yield 0.0, l2, coefficients, losses
        if not reads_text and l2 < _NEGLIGIBLE_RIDGE * float(curvatures.mean()) * problem.least_variance:
            return
        l2 *= _RIDGE_RATIO


def _elastic_net_path(problem: LinearProblem, stop: Callable[[], bool]) -> Iterator[PathPoint]:
    coefficients = problem.dense.new_zeros(problem.shape)
    l1 = float(problem.objective(coefficients, 0.0)[1][1:].abs().amax((0, 2)).mean())  # keeps no input
    for _ in range(_L1_POINTS):
        l1 *= _L1_RATIO
        objective = partial(problem.objective, l2=_L2_FOR_EACH_L1 * l1)
        coefficients = minimize_with_l1(objective, coefficients, l1 * problem.penalised, stop)
        yield l1, _L2_FOR_EACH_L1 * l1, coefficients, problem.assess(coefficients)[0]


def _best_points(
    path: Iterator[PathPoint], overshoot: float, stop: Callable[[], bool]
) -> dict[int, PathPoint]:
    """Follow a path until every head overfits. Each head's best points are kept, by their step."""
    points: dict[int, PathPoint] = {}
    for step, point in enumerate(path, 1):
        points[step] = point
        steps, losses = np.array(list(points)), np.array([each[3] for each in points.values()])
        kept = np.unique(steps[losses.argsort(0, kind="stable")[:_POINTS_KEPT]])
        points = {each: points[each] for each in kept.tolist()}
        if stop() or (step > 1 and (losses[-1] >= overshoot * losses[:-1].min(0)).all()):
            break
    return points
