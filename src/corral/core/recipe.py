"""A set of regularizers, held in the order in which they run."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import nn

from corral.core.regularizer import Kind, Regularizer
from corral.core.selectors import name_modules
from corral.core.serialization import parts_from_json, parts_to_json
from corral.errors import CorralError


class Recipe:
    """Regularizers that act together. The order given does not matter, save for two of one class.

    Example:
        >>> recipe = corral.Recipe(corral.WeightDecay(0.05), corral.Dropout(0.2, on=nn.ReLU))
        >>> corral.Recipe.from_json(recipe.to_json()) == recipe
        True
    """

    def __init__(self, *parts: "Regularizer | Recipe") -> None:
        flat = [each for part in parts for each in (part if isinstance(part, Recipe) else [part])]
        for part in flat:
            if not isinstance(part, Regularizer) or not hasattr(part, "kind"):
                raise CorralError(
                    f"A recipe holds regularizers, but got {part!r}. "
                    f"Write Recipe(corral.Dropout(0.2), corral.WeightDecay(0.01))."
                )
        self.parts = tuple(sorted(flat, key=lambda part: (part.kind, part.rank, type(part).__name__)))
        if len(averages := [part for part in self if part.kind is Kind.AVERAGE and not part.is_off]) > 1:
            raise CorralError(f"A recipe keeps one average of the weights, but got {averages}. Remove one.")

    def __iter__(self) -> Iterator[Regularizer]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(tuple(map(type, self.parts)))

    def __repr__(self) -> str:
        line = f"corral.Recipe({', '.join(map(repr, self))})"
        return (
            line
            if len(line) <= 80
            else "corral.Recipe(\n" + "".join(f"    {part!r},\n" for part in self) + ")"
        )

    @property
    def reads_unlabelled(self) -> bool:
        """Whether a part learns from the inputs passed as ``unlabelled=``."""
        return any(part.reads_unlabelled for part in self)

    def without(self, unwanted: Regularizer | type[Regularizer]) -> "Recipe":
        """The recipe less one part, or less every part of a class."""
        if isinstance(unwanted, type):
            return Recipe(*(part for part in self if not isinstance(part, unwanted)))
        return Recipe(*(part for part in self if part != unwanted))

    @staticmethod
    def stack(recipes: Sequence["Recipe"]) -> "Recipe":
        """One recipe for a population, in which member k follows ``recipes[k]``."""
        columns: list[tuple[Regularizer, dict[int, Any]]] = []
        for member, recipe in enumerate(recipes):
            for part in recipe:
                if isinstance(part.strength, tuple):
                    raise CorralError(f"stack takes each member's own recipe, but {part!r} is for several.")
                blank = part.at(part.off)
                strengths = next(
                    (found for key, found in columns if key == blank and member not in found), None
                )
                if strengths is None:
                    columns.append((blank, {member: part.strength}))
                else:
                    strengths[member] = part.strength
        members = range(len(recipes))
        return Recipe(*(part.at([found.get(k, part.off) for k in members]) for part, found in columns))

    def member(self, index: int) -> "Recipe":
        """What member ``index`` of a population follows, less the parts that are off for it."""
        parts = (part.at(part.strength[index]) if isinstance(part.strength, tuple) else part for part in self)
        return Recipe(*(part for part in parts if not part.is_off))

    def named_in(self, model: nn.Module) -> "Recipe":
        """The recipe with each ``on=module`` replaced by that module's qualified name in ``model``."""

        def named(part: Regularizer) -> Regularizer:
            selectors = [field.name for field in fields(part) if field.name in ("on", "to")]
            return replace(part, **{name: name_modules(model, getattr(part, name)) for name in selectors})

        return Recipe(*map(named, self))

    def to_json(self, model: nn.Module | None = None) -> str:
        """The recipe as JSON. ``model`` is needed to name the modules in any ``on=module``."""
        return parts_to_json(self if model is None else self.named_in(model))

    @staticmethod
    def from_json(text: str) -> "Recipe":
        """The inverse of ``to_json``. It imports nothing, so define your own classes first."""
        return Recipe(*parts_from_json(text))
