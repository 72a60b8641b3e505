"""Linear probes: logistic regressions with an L2 penalty on a backbone's frozen features."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core import Recipe
from corral.models.heads import Classification
from corral.regularizers import L2
from corral.training.budget import Budget
from corral.trials.course import Course
from corral.trials.types import Evaluation, Snapshot, State, Trial, TrialConfig, TrialResult

_PENALTIES = (2.0, 0.5, 0.15, 0.04, 0.01, 0.001)  # on the sum of the rows' losses
_MOST_STEPS = 100
_STEPS_AT_ONCE = 8  # between looks at the clock and at the gain
_LEAST_GAIN = 2e-3  # as a share of the objective
_CURVATURE = 0.1  # of a typical row's loss, over the number of classes
_LEAST_VARIANCE = 1e-5  # of a principal direction, as a share of the largest


class Components(NamedTuple):
    """Some of the features, standardised to a total variance of 1 and turned to their principal axes.

    An L2 penalty does not depend on the axes, and along these ones the solver needs far fewer steps.

    Attributes:
        values: ``[rows, axes]``, which is ``(features - mean) @ projection``.
    """

    values: Tensor
    mean: Tensor
    projection: Tensor

    @classmethod
    def of(cls, features: Tensor, columns: slice) -> "Components":
        mean, chosen = features.mean(0), features[:, columns]
        deviation = chosen.std(0)
        varies = deviation > 1e-5 * mean[columns].abs()
        scale = torch.where(varies, 1 / (deviation * chosen.shape[1] ** 0.5), 0)
        scaled = (chosen - mean[columns]).mul_(scale)
        is_wide = scaled.shape[1] > len(scaled)
        squares, vectors = torch.linalg.eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
        kept = squares > _LEAST_VARIANCE * squares[-1]
        axes = vectors[:, kept]
        if is_wide:
            axes = scaled.T @ axes / squares[kept].sqrt()
        projection = features.new_zeros(features.shape[1], axes.shape[1])
        projection[columns] = scale[:, None] * axes
        return cls(scaled @ axes, mean, projection)


@dataclass(frozen=True, eq=False)
class ProbeFamily:
    """A trial's ``settings`` names its inputs. Those of one split form a stack, solved from warm starts.

    Its one snapshot holds the validation rows' logits, and the state of a linear layer on all the features.
    """

    inputs: Mapping[str, Components]
    labels: np.ndarray
    classes: int
    device: torch.device

    draws_globally = False
    stack_size = len(_PENALTIES)

    def configs(self) -> list[TrialConfig]:
        """For each set of inputs, from the strongest penalty to the weakest."""
        rows = len(self.labels)
        return [
            TrialConfig(Recipe(L2(float(f"{penalty / rows:.2g}"))), 1.0, _MOST_STEPS, rows, name)
            for name in self.inputs
            for penalty in _PENALTIES
        ]

    def stack_key(self, trial: Trial) -> Hashable:
        return trial.config.settings, id(trial.split)

    def cost(self, config: TrialConfig) -> float:
        return self.inputs[config.settings].values.numel()

    def memory(self, config: TrialConfig) -> int:
        return 4 * (int(self.cost(config)) // self.stack_size + len(self.labels) * self.classes)

    def fingerprint(self) -> Iterable[Any]:
        return [self.labels, *(each.values for each in self.inputs.values())]

    def train(self, trials: Sequence[Trial], course: Course) -> list[TrialResult]:
        components, (train, validation) = self.inputs[trials[0].config.settings], trials[0].split
        prior = Classification.fit(self.labels[train], np.ones(len(train)), self.classes).constant_output()
        prior = prior.to(self.device)
        x = F.pad(components.values[train], (0, 1), value=1).to(self.device)
        y = torch.from_numpy(self.labels[train]).long().to(self.device)
        weights, clock, results = x.new_zeros(x.shape[1], self.classes), Budget(course.seconds), []
        for position, trial in enumerate(trials):
            (penalty,) = trial.config.recipe
            own_time = Budget(clock.seconds_left(1 / (len(trials) - position)))
            weights, steps = _solve(x, y, prior, penalty.strengths_at(0)[0], weights, own_time)
            slopes, bias = weights[:-1].cpu(), (weights[-1] + prior).cpu()
            evaluation = Evaluation(outputs=components.values[validation] @ slopes + bias)
            state = None if trial.keep_states == "none" else _linear_state(components, slopes, bias)
            results.append(TrialResult([Snapshot(steps, evaluation, state=state)]))
        return results


def _solve(
    x: Tensor, y: Tensor, prior: Tensor, strength: float, start: Tensor, budget: Budget
) -> tuple[Tensor, int]:
    """The weights that L-BFGS finds, in units in which the loss curves about equally every way."""
    scale = (_CURVATURE / len(prior) * x.square().mean(0)[:, None] + strength).rsqrt()
    scaled = start / scale
    optimizer = torch.optim.LBFGS(
        [scaled], max_iter=_STEPS_AT_ONCE, history_size=10, line_search_fn="strong_wolfe"
    )
    rows = torch.arange(len(y), device=y.device)

    def objective() -> Tensor:
        weights = scaled * scale
        log_probabilities = torch.addmm(prior, x, weights).log_softmax(1)
        errors = log_probabilities.exp()
        errors[rows, y] -= 1
        scaled.grad = scale * ((errors.T @ x).T / len(y) + strength * weights).contiguous()
        return F.nll_loss(log_probabilities, y) + strength / 2 * weights.square().sum()

    steps = 0
    while steps < _MOST_STEPS:
        before, after = float(optimizer.step(objective)), float(objective())
        steps += _STEPS_AT_ONCE
        if before - after <= _LEAST_GAIN * after or budget.spent:
            break
    return scaled * scale, steps


def _linear_state(components: Components, slopes: Tensor, bias: Tensor) -> State:
    weight = (components.projection @ slopes).T
    return {"weight": weight, "bias": bias - weight @ components.mean}
