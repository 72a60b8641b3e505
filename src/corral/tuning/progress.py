"""A search's progress: by the clock if there is a time limit, and otherwise by its steps."""

from typing import Any

from corral.training.budget import Budget
from corral.training.progress import ProgressBar
from corral.tuning.planning import RacePlan
from corral.validation.metrics import Metric


class SearchProgress:
    """Moves a bar, and shows the best score of the current round beside it."""

    def __init__(self, bar: ProgressBar, budget: Budget) -> None:
        self._bar, self._budget, self._seconds = bar, budget, budget.seconds_left()
        self._scores: dict[int, list[float]] = {}
        bar.update(total=self._seconds)

    def expect(self, plan: RacePlan, rounds: int) -> None:
        """For a search without a time limit."""
        planned = filter(None, map(plan.round, range(rounds)))
        self._bar.update(total=2 * plan.final_steps + sum(size * steps for size, steps in planned))

    def advance(self, steps: int) -> None:
        if self._seconds is None:
            self._bar.advance(steps)
        else:
            self._bar.update(self._seconds - (self._budget.seconds_left() or 0))

    def show(self, trial: dict[str, Any], metric: Metric | None) -> None:
        scores = self._scores.setdefault(trial["round"], [])
        scores.append(trial["score"])
        best = max(scores) if metric is not None and metric.higher_is_better else min(scores)
        count, name = sum(map(len, self._scores.values())), "loss" if metric is None else metric.name
        self._bar.update(note=f"{count} trials; best {name} in round {trial['round'] + 1}: {best:.4g}")
