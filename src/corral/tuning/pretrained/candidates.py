"""The fine-tunes that a search tries. Each changes one thing in the leader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from corral.families.pretrained import FineTuning, PretrainedFamily
from corral.trials.types import TrialConfig
from corral.tuning.pretrained.defaults import plain_rate
from corral.tuning.rates import Rates, usual_rates
from corral.tuning.space import Space

_RATE_FACTOR = 2.5
_LAYER_DECAY = 0.8
_STRENGTH_FACTOR = 2.0
_GUARD_RATE = 5.0  # times the plain one, at least


@dataclass(frozen=True)
class Candidate:
    """``strengths`` has one entry for each range of the space, which is ``None`` where the part is off."""

    lr: float
    steps: int
    settings: FineTuning
    strengths: tuple[float | None, ...]

    @property
    def is_probe(self) -> bool:
        return not self.steps


Move = Callable[[Candidate], Candidate]


@dataclass(frozen=True)
class Candidates:
    """Makes the controls, the first candidate and the moves.

    Attributes:
        rates: The user's, if any were given.
        steps: The length of the first trials, and ``most_steps`` that of the longest.
    """

    family: PretrainedFamily
    space: Space
    rates: Rates | None
    steps: int
    most_steps: int

    def config(self, candidate: Candidate) -> TrialConfig:
        recipe = self.space.recipe(candidate.strengths)
        return TrialConfig(
            recipe, candidate.lr, candidate.steps, self.family.setup.batch_size, candidate.settings
        )

    def plain(self) -> Candidate:
        """What a careful user would run."""
        off = (None,) * len(self.space.ranges)
        return Candidate(self._allowed(plain_rate(self.family)), self.steps, FineTuning(), off)

    def probe(self) -> Candidate | None:
        if self.family.probe is None:
            return None
        return replace(self.plain(), steps=0, settings=FineTuning(self.family.blocks, head="probe"))

    def guard(self) -> Candidate:
        """The whole model, at a rate that suits random weights."""
        rates = usual_rates(self.family.setup.optimizer, self.family.profile.weights, recurrent=False)
        rate = max(rates.first or rates.scale.value(0.5), _GUARD_RATE * plain_rate(self.family))
        return replace(self.plain(), lr=float(f"{rate:.1g}"), settings=FineTuning(frozen_blocks=None))

    def first(self) -> Candidate:
        """From the probe, the upper half trains. It bears a higher rate than the whole model does."""
        usual = tuple(each.start if each.usual else None for each in self.space.ranges)
        first = replace(self.plain(), strengths=usual)
        if self.family.probe is None:
            return first
        first = replace(first, settings=FineTuning(head="probe"))
        halved = self._frozen(self.family.blocks // 2, first)
        return halved if halved == first else self._faster(_RATE_FACTOR, halved)

    def moves(self, regularizers: bool) -> Iterator[list[Move]]:
        """Lists of alternatives. A move that wins is repeated, and the rest of its list is dropped."""
        if not regularizers:
            yield [partial(self._faster, _RATE_FACTOR), partial(self._faster, 1 / _RATE_FACTOR)]
            yield [self._deeper, partial(self._frozen, self.family.blocks * 3 // 4)]
            yield [partial(self._longer, 2.0), partial(self._longer, 0.5)]
            return
        indices = range(len(self.space.ranges))
        for index in sorted(indices, key=lambda index: self.space.ranges[index].usual):
            factors = _STRENGTH_FACTOR, 1 / _STRENGTH_FACTOR, None
            yield [partial(self._stronger, index, factor) for factor in factors]

    def _allowed(self, rate: float) -> float:
        rate = float(f"{rate:.2g}")
        return rate if self.rates is None else min(max(rate, self.rates.scale.first), self.rates.scale.last)

    def _faster(self, factor: float, candidate: Candidate) -> Candidate:
        return replace(candidate, lr=self._allowed(candidate.lr * factor))

    def _longer(self, factor: float, candidate: Candidate) -> Candidate:
        return replace(candidate, steps=min(max(round(candidate.steps * factor), 1), self.most_steps))

    def _frozen(self, blocks: int, candidate: Candidate) -> Candidate:
        if not self.family.template.tunable:
            return candidate
        return replace(candidate, settings=replace(candidate.settings, frozen_blocks=blocks))

    def _deeper(self, candidate: Candidate) -> Candidate:
        """Every block trains, the lower ones more slowly."""
        if not self.family.template.tunable:
            return candidate
        # A deep model's lowest block gets about the same share of the rate as a shallow one's.
        decay = round(_LAYER_DECAY ** min(6 / max(self.family.blocks, 1), 1), 2)
        return replace(candidate, settings=replace(candidate.settings, frozen_blocks=0, layer_decay=decay))

    def _stronger(self, index: int, factor: float | None, candidate: Candidate) -> Candidate:
        """A part that is off comes on at its starting strength. A factor of ``None`` switches it off."""
        within, strengths = self.space.ranges[index], list(candidate.strengths)
        strength = strengths[index]
        if factor is None:
            strengths[index] = None
        elif strength is None:
            strengths[index] = within.start
        else:
            strengths[index] = min(max(float(f"{strength * factor:.2g}"), within.low), within.high)
        return replace(candidate, strengths=tuple(strengths))
