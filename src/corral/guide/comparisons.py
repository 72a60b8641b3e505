"""A prediction of the theory beside what an experiment measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, SupportsFloat


@dataclass(frozen=True)
class Comparison:
    """One row of a section's results.

    Attributes:
        name: The key of its label in the section's text.
        relation: How the measured value should stand to the predicted one.
        settings: Numbers to fill the label with.
    """

    name: str
    relation: Literal["=", "<", ">"]
    predicted: float
    measured: float
    tolerance: float
    settings: Mapping[str, float]

    @property
    def agrees(self) -> bool:
        excess = self.measured - self.predicted
        return {"=": abs(excess) <= self.tolerance, "<": excess < 0, ">": excess > 0}[self.relation]

    @property
    def prediction(self) -> str:
        """The predicted value as it is shown."""
        if self.relation != "=":
            return f"{self.relation} {self.predicted:.4g}"
        return f"{self.predicted:.4g}" + (f" ± {self.tolerance:.2g}" if self.tolerance else "")


def close(
    name: str, predicted: SupportsFloat, measured: SupportsFloat, within: SupportsFloat, **settings: float
) -> Comparison:
    return Comparison(name, "=", float(predicted), float(measured), float(within), settings)


def below(name: str, bound: SupportsFloat, measured: SupportsFloat, **settings: float) -> Comparison:
    return Comparison(name, "<", float(bound), float(measured), 0, settings)


def above(name: str, bound: SupportsFloat, measured: SupportsFloat, **settings: float) -> Comparison:
    return Comparison(name, ">", float(bound), float(measured), 0, settings)
