"""Following one training loop from start to end, with snapshots along the way."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from corral.core.modes import evaluating
from corral.training.budget import Budget
from corral.training.loop import Loop
from corral.trials.types import TrialResult


@dataclass(frozen=True)
class Course:
    """What the runner allows one stack of trials.

    Attributes:
        marks: The progress, above 0 and up to 1, at which to take each snapshot.
        seconds: The time in which to run the whole learning-rate schedule, if the steps would take longer.
    """

    marks: Sequence[float]
    seconds: float | None
    budget: Budget
    on_step: Callable[[], None]

    def follow(
        self, loop: Loop, members: int, add_snapshot: Callable[[list[TrialResult]], None]
    ) -> list[TrialResult]:
        """Run ``loop``. At each mark, ``add_snapshot`` sees the averaged weights, in eval mode."""
        results = [TrialResult() for _ in range(members)]

        def stop() -> bool:
            self.on_step()
            return self.budget.interrupted

        opened, evaluating_seconds = time.monotonic(), 0.0
        try:
            loop.advance(stop=lambda: loop.step > 0)  # the first step sets much up, so it is timed apart
            started = time.monotonic()
            for mark in self.marks:
                loop.advance(mark, stop)
                if loop.step > results[0].steps:
                    paused = time.monotonic()
                    with loop.objective.averaged() as model, evaluating(model), torch.no_grad():
                        add_snapshot(results)
                    evaluating_seconds += time.monotonic() - paused
        finally:
            loop.objective.remove()
        later_steps = time.monotonic() - started - evaluating_seconds
        for result in results:
            result.step_seconds = later_steps / (loop.step - 1) if loop.step > 1 else started - opened
            result.snapshot_seconds = evaluating_seconds / len(result.snapshots)
        return results
