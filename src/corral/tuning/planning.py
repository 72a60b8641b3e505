"""How many rounds a search runs, how wide and how long: by counting, or from a measured speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corral.training.budget import Budget
from corral.tuning.lab import Job, Lab

_LADDERS = ((8, 6, 4), (6, 4), (4,))  # the sizes of rounds, each twice as long as the one before
_REFINING_SIZE, _STACKED_SIZE, _FEW_MEMBERS = 6, 16, 4
_STACKED_LADDER_SHARE = 0.42
_FEWEST_STEPS = 25
_TIMING_SHARE, _LONGEST_TIMING = 0.012, 2.0


class Pace(NamedTuple):
    """Seconds for a step and for a checkpoint, with every lane busy."""

    step: float
    checkpoint: float

    def seconds(self, steps: float) -> float:
        return 1.1 * steps * self.step + self.checkpoint


@dataclass(frozen=True)
class Plan:
    """The size and greatest length of each opening round, and the length of the final training.

    Later rounds refine at the final length, if the ladder has come near it.
    """

    ladder: Sequence[Sequence[int]]
    final_steps: int
    refining_size: int

    def round(self, index: int) -> tuple[int, int] | None:
        if index < len(self.ladder):
            size, steps = self.ladder[index]
            return size, steps
        if not self.ladder:
            return None
        last = self.ladder[-1][1]
        return self.refining_size, self.final_steps if last >= 0.45 * self.final_steps else last


def counted_plan(lab: Lab, steps: int, rounds: int) -> Plan:
    """A ladder up to half of the final length."""
    sizes = _LADDERS[-min(rounds, len(_LADDERS))]
    return _plan(lab, sizes, steps / 2 ** len(sizes), steps)


def timed_plan(
    lab: Lab, budget: Budget, pace: Pace, seconds: float, final_steps: int, reach: int = 16
) -> Plan:
    """The tallest ladder that fits into ``seconds`` with runs long enough to tell anything.

    A run is trusted to speak for one ``reach`` times as long. Stacks leave most of the time to refining,
    since their models are small and so are the differences, which only several folds can show.
    """
    stacked = lab.stack_size > _FEW_MEMBERS
    options = [(_LADDERS[1], _STACKED_LADDER_SHARE)] * stacked + [(each, 1.0) for each in _LADDERS[stacked:]]
    for sizes, share in options:
        waves = [lab.waves(_size(lab, size), budget) for size in sizes]
        per_step = sum(count * 2**index for index, count in enumerate(waves)) * 1.1 * pace.step
        shortest = min(
            (share * seconds - sum(waves) * pace.checkpoint) / per_step, final_steps / 2 ** len(sizes)
        )
        trusted = max(_FEWEST_STEPS, final_steps / reach / 2 ** (len(sizes) - 1))
        if shortest >= min(trusted, final_steps / 2 ** len(sizes)):
            return _plan(lab, sizes, shortest, final_steps)
    return _plan(lab, (), 0, final_steps)


def measure_pace(lab: Lab, job: Job, budget: Budget, stack: bool) -> Pace:
    """Train ``job`` for a moment in as many copies as will later run at once."""
    size = lab.stack_size if stack else 1
    copies = size * min(lab.lanes(budget, size), math.ceil(_size(lab, _LADDERS[0][0]) / size) if stack else 2)
    seconds = min(budget.share(_TIMING_SHARE) or 0, _LONGEST_TIMING)
    outcomes = lab.run([job] * copies, 10**9, budget, seconds=seconds, stack=stack, checkpoints=1)
    step, checkpoint = (sum(each) / copies for each in zip(*(each.pace for each in outcomes), strict=True))
    return Pace(max(step, 1e-6), checkpoint)


def _plan(lab: Lab, sizes: Sequence[int], shortest: float, final_steps: int) -> Plan:
    ladder = [(_size(lab, size), max(round(shortest * 2**index), 1)) for index, size in enumerate(sizes)]
    return Plan(ladder, final_steps, _size(lab, _REFINING_SIZE))


def _size(lab: Lab, in_turn: int) -> int:
    """Members of a stack cost little, so stacked rounds are wider."""
    return _STACKED_SIZE if lab.stack_size > _FEW_MEMBERS else in_turn
