"""Choosing snapshots by their held-out opinions, and an honest score for that choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.ensembles.selection import greedy_shares
from corral.tuning.tables.problem import Problem
from corral.tuning.tables.tasks import Task

_ROUNDS = 8
_PARTS = 4
_NEWCOMERS_SHARES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Score:
    """The estimated loss on new rows, beside that of always predicting the training average.

    Attributes:
        loss_name: ``"log loss"`` or ``"RMSE"``.
        interval: The loss, two standard errors down and up.
        skill_name: ``"accuracy"`` or ``"R²"``.
        rows: How many held-out rows the estimate rests on.
    """

    loss_name: str
    loss: float
    interval: tuple[float, float]
    constant_loss: float
    skill_name: str
    skill: float
    constant_skill: float
    rows: int

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Score":
        return replace(cls(**saved), interval=tuple(saved["interval"]))


class Judge:
    """One target's held-out rows, and the ``opinions`` ``[snapshots, judged rows, k]`` on them.

    The first opinion must be the task's default, so that a table with no signal gets that.
    A pool holds at most ``most_kept`` of the others.
    """

    def __init__(self, problem: Problem, index: int, opinions: Tensor, most_kept: int = _ROUNDS) -> None:
        self.task, self.most_kept = problem.tasks[index], most_kept
        labelled = self.task.present(problem.targets[index][problem.judged]).numpy()
        rows = problem.judged[labelled]
        self.opinions = opinions if labelled.all() else opinions[:, labelled]
        self.target, self.values = problem.targets[index][rows], problem.values[index][rows]
        self.weights = torch.from_numpy(problem.weights[rows]).float()
        self.softenings = torch.tensor(self.task.softenings, dtype=torch.float64)
        softened = (self.opinions * factor for factor in self.task.softenings)
        self.evidence = torch.stack([self.task.evidence(each, self.target) for each in softened])
        self.parts = _parts(problem)[labelled]

    def pool(self, rows: np.ndarray | slice = slice(None)) -> tuple[Tensor, float]:
        """Each snapshot's share, and the factor that calibrates their pool, going by ``rows`` alone."""
        weights = self.weights[rows]
        if not len(weights):
            return torch.eye(len(self.opinions), dtype=torch.float64)[0], 1.0

        def loss(evidence: Tensor) -> Tensor:
            return self.task.evidence_loss(evidence) @ weights

        evidence = self.evidence[:, :, rows]
        best = loss(evidence).argmin(0)
        softened = evidence[best, torch.arange(len(best))]
        shares = greedy_shares(softened, loss, _ROUNDS)
        if shares[1:].count_nonzero() > self.most_kept:
            kept = F.pad(shares[1:].argsort(descending=True, stable=True)[: self.most_kept] + 1, (1, 0))
            shares = torch.zeros_like(shares).put_(kept, greedy_shares(softened[kept], loss, _ROUNDS))
        shares *= self.softenings[best]
        shares /= shares.sum()
        if shares[0] == 1:
            return shares, 1.0
        return shares, self.task.calibrate(self._mix(shares, rows), self.target[rows], weights)

    def cross_fitted(self) -> np.ndarray:
        """A prediction for each row, from a pool that was chosen and calibrated without that row."""
        return self.task.predict(self.cross_fitted_opinion)

    @cached_property
    def cross_fitted_opinion(self) -> Tensor:
        opinion = torch.empty_like(self.opinions[0])
        for part in np.unique(self.parts):
            shares, sharpness = self.pool(self.parts != part)
            opinion[self.parts == part] = self._mix(shares, self.parts == part) * sharpness
        return opinion

    def score(self, predictions: np.ndarray | None = None) -> Score | None:
        """Of ``predictions``, or else the cross-fitted ones. ``None`` if no held-out row has this target."""
        if not len(self.values):
            return None
        predictions = self.cross_fitted() if predictions is None else predictions
        return score_predictions(self.task, predictions, self.values, self.weights.double().numpy())

    def _mix(self, shares: Tensor, rows: np.ndarray | slice) -> Tensor:
        used = shares.nonzero().flatten().tolist()
        return torch.stack([self.opinions[each, rows] * float(shares[each]) for each in used]).sum(0)


class Pool(NamedTuple):
    """Each opinion's share, the default's first, with the factor that calibrates their mean."""

    shares: Tensor
    sharpness: float
    score: Score | None


def choose_pool(judge: Judge, newcomers: Judge | None = None) -> Pool:
    """The judge's pool. The ``newcomers`` get the share that helps most, if by two standard errors.

    With few labels, one selection over both would follow the noise in the held-out rows.
    """
    shares, sharpness = judge.pool()
    unused = 0 if newcomers is None else len(newcomers.opinions) - 1
    alone = Pool(F.pad(shares, (0, unused)), sharpness, judge.score())
    if newcomers is None or alone.score is None:
        return alone
    task, weights = judge.task, judge.weights.double().numpy()
    losses = task.row_losses(judge.cross_fitted(), judge.values)

    def together(offer: float) -> np.ndarray:
        return task.predict(judge.cross_fitted_opinion.lerp(newcomers.cross_fitted_opinion, offer))

    def sure_gain(offer: float) -> float:
        gains = losses - task.row_losses(together(offer), judge.values)
        gain, error = _mean_and_error(gains, weights / weights.sum())
        return gain if gain > 2 * error else 0.0

    offer = max(_NEWCOMERS_SHARES, key=sure_gain)
    if not sure_gain(offer):
        return alone
    others, factor = newcomers.pool()
    own, others = shares * sharpness * (1 - offer), others * factor * offer
    shares = torch.cat([own[:1] + others[:1], own[1:], others[1:]])
    return Pool(shares / shares.sum(), float(shares.sum()), judge.score(together(offer)))


def _mean_and_error(values: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    mean = float(shares @ values)
    return mean, float(np.linalg.norm(shares * (values - mean)))


def score_predictions(task: Task, predictions: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Score:
    """Score predictions on rows that all have the target."""
    weights = weights / weights.sum()
    constant = task.predict(task.default_opinion().expand(len(values), -1))
    mean, error = _mean_and_error(task.row_losses(predictions, values), weights)
    margin = 2 * error
    return Score(
        task.loss_name,
        task.from_mean_loss(mean),
        (task.from_mean_loss(max(mean - margin, 0.0)), task.from_mean_loss(mean + margin)),
        task.from_mean_loss(float(weights @ task.row_losses(constant, values))),
        task.skill_name,
        task.skill(predictions, values, weights),
        task.skill(constant, values, weights),
        len(values),
    )


def _parts(problem: Problem) -> np.ndarray:
    """Whole folds where there are several, so that a group never both selects and scores."""
    parts = np.zeros(len(problem.judged), int)
    for member, places in enumerate(problem.judged_by):
        parts[places] = member % _PARTS
    return parts if len(np.unique(parts)) > 1 else np.arange(len(parts)) * _PARTS // max(len(parts), 1)
