"""How much more a search may train. Work is counted in steps of the whole model."""

from dataclasses import dataclass

from corral.training.budget import Budget

_CLOSING_SHARE = 0.02  # of the time limit: kept for building the result


@dataclass
class Allowance:
    """With a time limit, the work that fits at the speed so far. Without, the clock decides nothing.

    Attributes:
        work: All that a search without a time limit may do.
    """

    budget: Budget
    work: float
    spent: float = 0.0
    _timed_work: float = 0.0
    _timed_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._closing = self.budget.seconds_left(_CLOSING_SHARE) or 0.0

    @property
    def left(self) -> float:
        if (seconds := self.budget.seconds_left()) is None:
            return self.work - self.spent
        return max(seconds - self._closing, 0.0) / self.seconds(1.0)

    def seconds(self, work: float) -> float:
        return work * max(self._timed_seconds / (self._timed_work or 1.0), 1e-6)

    def time_limit(self, work: float) -> float | None:
        """For a run that must not do more than ``work``."""
        return None if self.budget.deadline is None else max(self.seconds(min(work, self.left)), 0.01)

    def measure(self, work: float, seconds: float) -> None:
        self._timed_work += work
        self._timed_seconds += seconds
