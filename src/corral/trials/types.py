"""A trial, its result, and what a kind of model must provide to have its trials run."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import Recipe
from corral.validation.splits import Split

if TYPE_CHECKING:
    from corral.trials.course import Course

State = dict[str, Tensor]

NO_ROWS = np.arange(0)


@dataclass(frozen=True)
class TrialConfig:
    """How to train one network. ``settings`` holds the hyperparameters that only its family knows."""

    recipe: Recipe
    lr: float
    steps: int
    batch_size: int
    settings: Any = None


@dataclass(frozen=True, eq=False)
class Trial:
    """One network to train.

    Attributes:
        training_sample: Training rows to evaluate as well, which shows the generalization gap.
        start: Weights to go on from, in place of new ones.
        keep_states: The snapshots whose weights come back.
        keep_outputs: Whether the outputs come back beside the losses.
    """

    config: TrialConfig
    split: Split
    seed: int
    training_sample: np.ndarray = field(default_factory=lambda: NO_ROWS)
    start: State | None = None
    keep_states: Literal["none", "best", "all"] = "none"
    keep_outputs: bool = False


@dataclass
class Evaluation:
    """A network's results on some rows. Its family and its trial say which fields are filled in.

    Attributes:
        losses: ``[temperatures, rows]``.
        weights: ``[rows]``; 0 where a row has no target.
        metric: The user's metric, signed so that lower is better.
        metric_blocks: Independent estimates of it, for standard errors.
    """

    losses: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    outputs: Any = None
    metric: float | None = None
    metric_blocks: np.ndarray | None = None


@dataclass
class Snapshot:
    """A network's averaged weights at one step, where its training could have stopped."""

    step: int
    validation: Evaluation = field(default_factory=Evaluation)
    training: Evaluation = field(default_factory=Evaluation)
    state: State | None = field(default=None, repr=False)


@dataclass
class TrialResult:
    """A trial's snapshots. There are none if the time ran out, or Ctrl-C came, before it started.

    Attributes:
        seconds: Its share of the time that its stack took.
        step_seconds, snapshot_seconds: What one step and one snapshot of its whole stack took.
        resumed: Whether it came from a checkpoint file.
        model: The trained module, from a family that takes no snapshots.
    """

    snapshots: list[Snapshot] = field(default_factory=list)
    seconds: float = 0.0
    step_seconds: float = 0.0
    snapshot_seconds: float = 0.0
    resumed: bool = False
    model: nn.Module | None = field(default=None, repr=False)

    @property
    def steps(self) -> int:
        return self.snapshots[-1].step if self.snapshots else 0


class ModelFamily(Protocol):
    """A kind of model, with its data. It must pickle, to reach the workers of a cluster."""

    @property
    def device(self) -> torch.device: ...

    @property
    def draws_globally(self) -> bool:
        """Whether a step draws from torch's default generator, which threads share."""

    @property
    def stack_size(self) -> int:
        """How many trials are best trained as one population."""

    def stack_key(self, trial: Trial) -> Hashable:
        """Neighbouring trials with one key can share a population."""

    def cost(self, config: TrialConfig) -> float:
        """In proportion to the time that one trial takes."""

    def memory(self, config: TrialConfig) -> int:
        """The bytes that one trial needs."""

    def train(self, trials: Sequence[Trial], course: "Course") -> list[TrialResult]:
        """Train a stack of trials, or a lone one."""

    def fingerprint(self) -> Iterable[Any]:
        """All that results depend on besides the trials, for ``journal.digest``."""
