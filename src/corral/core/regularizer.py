"""What every regularizer has: a strength, the value that switches it off, and a place in the order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum, auto
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeAlias

from torch import Tensor, nn

from corral.core.printing import PrintsAsCode
from corral.core.schedules import Schedule
from corral.core.selectors import ActivationSite, WeightSite
from corral.errors import CorralError

MemberStrength: TypeAlias = float | Callable[[int], float]
Strength: TypeAlias = MemberStrength | Sequence[MemberStrength]


class Kind(IntEnum):
    """When a regularizer acts. Kinds run in this order, whatever the order of the recipe."""

    BATCH = auto()
    WEIGHTS = auto()
    ACTIVATIONS = auto()
    TARGETS = auto()
    LOSS_TERM = auto()
    UPDATE = auto()
    PROJECTION = auto()
    AVERAGE = auto()


@dataclass(frozen=True)
class Regularizer(PrintsAsCode):
    """A frozen description that takes values and returns values. Subclass one of the kinds.

    Attributes:
        strength: A number, a schedule, or one of these for each member of a population.
        off: The strength at which the regularizer does nothing.
        allowed: The strengths that it accepts, as an interval such as ``"[0, 1)"``.
        rank: Its place within its kind, lowest first.
        decays: It shrinks weights as an optimizer's ``weight_decay`` does, so having both warns.
        reads_unlabelled: It learns from the inputs passed as ``unlabelled=``.
        swaps_weights: It runs the model at other values of its weights.
    """

    strength: Strength

    kind: ClassVar[Kind]
    off: ClassVar[float] = 0.0
    allowed: ClassVar[str] = "[0, inf)"
    rank: ClassVar[int] = 50
    decays: ClassVar[bool] = False
    reads_unlabelled: ClassVar[bool] = False
    swaps_weights: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _frozen(getattr(self, field.name)))
        object.__setattr__(self, "strength", self._read_strength(self.strength))
        self.check()

    def check(self) -> None:
        """Refuse bad arguments other than the strength."""

    def require_choice(self, name: str, choices: Sequence[Any]) -> None:
        """Refuse a field that is none of ``choices``."""
        if (value := getattr(self, name)) not in choices:
            raise CorralError(f"{name} of {type(self).__name__} must be one of {choices}, but got {value!r}.")

    def require_within(self, name: str, interval: str, whole: bool = False) -> None:
        """Refuse a field that is not a number in ``interval``, such as ``"(0, 1]"``."""
        value = getattr(self, name)
        if not _lies_in(value, interval) or (whole and not isinstance(value, Integral)):
            wanted = "whole number" if whole else "number"
            raise CorralError(
                f"{name} of {type(self).__name__} must be a {wanted} in {interval}, but got {value!r}."
            )

    def for_tasks(self, tasks: Sequence[str]) -> Self:
        """The part as it applies to a loss with these tasks; a single task is named ``""``."""
        return self

    def weight_sites(self, model: nn.Module, stacked: bool) -> list[WeightSite]:
        """The weights that it reads or changes."""
        return []

    def activation_sites(self, model: nn.Module) -> list[ActivationSite]:
        """The activations that it reads or changes."""
        return []

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> nn.Module | None:
        """What it keeps between steps, if anything. The objective holds, moves and saves it."""
        return None

    def change_weight(
        self, change: Callable[[Tensor], Tensor], weight: Tensor, site: WeightSite, state: nn.Module | None
    ) -> Tensor:
        """Run ``change``, which is its ``update``, ``project`` or ``perturb``, on one of its weights."""
        return change(weight)

    @property
    def member_strengths(self) -> tuple[MemberStrength, ...]:
        """The strengths as a tuple: of one, if all members share it."""
        return self.strength if isinstance(self.strength, tuple) else (self.strength,)

    @property
    def is_off(self) -> bool:
        """Whether it does nothing to any member at any step."""
        return all(strength == self.off for strength in self.member_strengths)

    def at(self, strength: Strength) -> Self:
        """The same regularizer with another strength."""
        return replace(self, strength=strength)

    def strengths_at(self, step: int) -> list[float]:
        """``member_strengths`` with the schedules read at ``step``."""
        return [
            self._check_strength(_plain(each(step))) if callable(each) else each
            for each in self.member_strengths
        ]

    def frozen_at(self, step: int) -> Self:
        """The same regularizer with its schedules stopped at ``step``."""
        strengths = self.strengths_at(step)
        return self.at(strengths if isinstance(self.strength, tuple) else strengths[0])

    def _read_strength(self, strength: Any, nested: bool = False) -> Any:
        strength = _plain(strength)
        if isinstance(strength, tuple | list) and strength and not nested:
            return tuple(self._read_strength(each, nested=True) for each in strength)
        if isinstance(strength, Schedule):
            self._check_strength(strength.start)
            self._check_strength(strength.end)
        if callable(strength) and not isinstance(strength, type | nn.Module):
            return strength
        return self._check_strength(strength)

    def _check_strength(self, strength: Any) -> float:
        if not _lies_in(strength, self.allowed):
            raise CorralError(
                f"The strength of {type(self).__name__} must lie in {self.allowed}, but got {strength!r}. "
                f"Give a number, a schedule, or one for each member; {self.off:g} switches it off."
            )
        return float(strength)


def _frozen(value: Any) -> Any:
    """Lists and NumPy's values as tuples and numbers, which print, compare and go into JSON."""
    if type(value).__module__ == "numpy":
        value = _plain(value)
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _lies_in(value: Any, interval: str) -> bool:
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    number, (low, high) = float(value), map(float, interval[1:-1].split(","))
    above = number >= low if interval[0] == "[" else number > low
    return above and (number <= high if interval[-1] == "]" else number < high)


class State(nn.Module):
    """Named tensors that a regularizer keeps: ``State(anchor=weight.clone())``."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values)
