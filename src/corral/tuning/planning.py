"""How many rounds a search runs, how wide and how long: by counting, or from a measured speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_RUNG_SIZES = ((8, 6, 4), (6, 4), (4,))  # each round is twice as long as the one before
_REFINING_SIZE = 6
_STACKED_SIZE = 16  # members of a stack cost little, so stacked rounds are wider
_STACKED_OPENING_SHARE = 0.42
_FEWEST_STEPS = 25


class Speed(NamedTuple):
    """Seconds for a step and for a snapshot, with every worker busy."""

    step: float
    snapshot: float

    @property
    def seconds_a_step(self) -> float:
        """With room for the snapshots along the way."""
        return 1.1 * self.step

    def seconds(self, steps: float) -> float:
        return steps * self.seconds_a_step + self.snapshot


@dataclass(frozen=True)
class RacePlan:
    """The size and greatest length of each opening round, and the length of the final training.

    Later rounds refine at the final length, if the rungs have come near it.
    """

    rungs: Sequence[Sequence[int]]
    final_steps: int
    refining_size: int

    def round(self, index: int) -> tuple[int, int] | None:
        """How many trials a round has, and their steps."""
        if index < len(self.rungs):
            size, steps = self.rungs[index]
            return size, steps
        if not self.rungs:
            return None
        last = self.rungs[-1][1]
        return self.refining_size, self.final_steps if last >= 0.45 * self.final_steps else last


def counted_plan(steps: int, rounds: int, stacked: bool) -> RacePlan:
    """Rungs up to half of the final length."""
    sizes = _RUNG_SIZES[-min(rounds, len(_RUNG_SIZES))]
    return _plan(sizes, steps / 2 ** len(sizes), steps, stacked)


def timed_plan(
    speed: Speed,
    seconds: float,
    final_steps: int,
    stacked: bool,
    runs_in_turn: Callable[[int], int],
    reach: int = 16,
    fewest_steps: int = _FEWEST_STEPS,
) -> RacePlan:
    """The most rungs that fit into ``seconds`` with runs long enough to tell anything.

    A run is trusted to speak for one ``reach`` times as long. Stacks leave most of the time to refining,
    since their models are small and so are the differences, which only several folds can show.
    """
    options = [(sizes, 1.0) for sizes in _RUNG_SIZES]
    if stacked:
        options[0] = _RUNG_SIZES[1], _STACKED_OPENING_SHARE
    for sizes, share in options:
        runs = [runs_in_turn(_STACKED_SIZE if stacked else size) for size in sizes]
        per_step = sum(count * 2**index for index, count in enumerate(runs)) * speed.seconds_a_step
        longest = final_steps / 2 ** len(sizes)
        shortest = min((share * seconds - sum(runs) * speed.snapshot) / per_step, longest)
        trusted = max(fewest_steps, final_steps / reach / 2 ** (len(sizes) - 1))
        if shortest >= min(trusted, longest):
            return _plan(sizes, shortest, final_steps, stacked)
    return _plan((), 0, final_steps, stacked)


def _plan(sizes: Sequence[int], shortest: float, final_steps: int, stacked: bool) -> RacePlan:
    rungs = [
        (_STACKED_SIZE if stacked else size, max(round(shortest * 2**k), 1)) for k, size in enumerate(sizes)
    ]
    return RacePlan(rungs, final_steps, _STACKED_SIZE if stacked else _REFINING_SIZE)
