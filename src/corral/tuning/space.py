"""The recipes that a search may try."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corral.core import Recipe, Regularizer
from corral.errors import CorralError


class Scale(NamedTuple):
    """Values between two ends, as positions from 0 to 1: geometric, unless an end is zero."""

    first: float
    last: float

    def value(self, position: float) -> float:
        """Rounded, so that recipes read well and near duplicates are tried once."""
        position = min(max(position, 0.0), 1.0)
        if min(self):
            exact = self.first * (self.last / self.first) ** position
        else:
            exact = self.first + (self.last - self.first) * position
        digits = 3 if max(self) < 1.5 * min(self) else 2
        return min(max(float(f"{exact:.{digits}g}"), min(self)), max(self))

    def position(self, value: float) -> float:
        if self.first == self.last:
            return 1.0
        if min(self):
            return math.log(value / self.first) / math.log(self.last / self.first)
        return (value - self.first) / (self.last - self.first)


@dataclass(frozen=True, repr=False)
class Range:
    """A regularizer whose strength is searched from ``low`` to ``high``, or switched off.

    With ``low == high`` it is a switch, which stays on unless it clearly does harm.

    Args:
        part: The regularizer, at the strength to start from.
        usual: Whether it is on in the first recipe. If not, the search tries adding it.

    Example:
        >>> corral.Range(corral.Dropout(0.2), 0.05, 0.5)
        corral.Range(corral.Dropout(0.2), 0.05, 0.5)
    """

    part: Regularizer
    low: float
    high: float
    usual: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.part, Regularizer) or not isinstance(self.part.strength, float):
            raise CorralError(
                f"A Range takes a regularizer with one number as its strength, but got {self.part!r}. "
                f"Write Range(corral.Dropout(0.2), 0.05, 0.5)."
            )
        self.part.at([self.low, self.high])  # refuses ends that the regularizer does not allow
        if not 0 <= self.low <= self.start <= self.high < math.inf or self.part.is_off:
            raise CorralError(
                f"A Range needs finite ends around a starting strength that is not off, but got {self!r}. "
                f"Move the ends or the strength."
            )

    @property
    def start(self) -> float:
        return self.part.strengths_at(0)[0]

    @property
    def scale(self) -> Scale:
        """From the weakest strength to the strongest. A bound is stronger the lower it is."""
        return Scale(self.high, self.low) if self.part.off > self.high else Scale(self.low, self.high)

    @property
    def is_switch(self) -> bool:
        return self.low == self.high

    def __repr__(self) -> str:
        return f"corral.Range({self.part!r}, {self.low}, {self.high}{'' if self.usual else ', usual=False'})"


class Space:
    """Ranges to search, and regularizers that every recipe holds as they are.

    An entry takes the place of those of its class in any ``Space`` given beside it, so
    ``Space(proposed, corral.Dropout(0.3))`` fixes dropout and searches the rest.

    Attributes:
        notes: Plain sentences on how the space was proposed.

    Example:
        >>> space = corral.Space(corral.Range(corral.Dropout(0.2), 0.05, 0.5), corral.MaxNorm(3.0))
        >>> space.without(corral.Dropout)
        corral.Space(
            corral.MaxNorm(3.0),
        )
    """

    def __init__(self, *entries: "Range | Regularizer | Recipe | Space", notes: Sequence[str] = ()) -> None:
        own: list[Range | Regularizer] = []
        for entry in entries:
            if not isinstance(entry, Range | Regularizer | Recipe | Space):
                raise CorralError(f"A Space holds ranges, regularizers and other spaces, but got {entry!r}.")
            if not isinstance(entry, Space):
                own += entry if isinstance(entry, Recipe) else [entry]
        spaces = [entry for entry in entries if isinstance(entry, Space)]
        replaced = {type(_part(entry)) for entry in own}
        kept = [entry for space in spaces for entry in space if type(_part(entry)) not in replaced]
        self.ranges = tuple(entry for entry in kept + own if isinstance(entry, Range))
        self.fixed = Recipe(*(entry for entry in kept + own if not isinstance(entry, Range)))
        self.notes: tuple[str, ...] = (*(note for space in spaces for note in space.notes), *notes)

    def __iter__(self) -> Iterator[Range | Regularizer]:
        return iter((*self.ranges, *self.fixed))

    def __repr__(self) -> str:
        return "corral.Space(\n" + "".join(f"    {entry!r},\n" for entry in self) + ")"

    def without(self, *classes: type[Regularizer]) -> "Space":
        """The space less every entry of these classes."""
        return Space(*(entry for entry in self if not isinstance(_part(entry), classes)), notes=self.notes)

    def only(self, *classes: type[Regularizer]) -> "Space":
        """The entries of these classes alone."""
        return Space(*(entry for entry in self if isinstance(_part(entry), classes)), notes=self.notes)

    def recipe(self, strengths: Sequence[float | None]) -> Recipe:
        """The recipe with one strength for each range, where ``None`` is off."""
        pairs = zip(self.ranges, strengths, strict=True)
        parts = [each.part.at(strength) for each, strength in pairs if strength is not None]
        return Recipe(self.fixed, *(part for part in parts if not part.is_off))


def _part(entry: Range | Regularizer) -> Regularizer:
    return entry.part if isinstance(entry, Range) else entry
