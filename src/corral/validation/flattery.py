"""Warning that a score flatters, when validation that respects a dependence is clearly worse."""

from collections.abc import Callable

import numpy as np

from corral.validation.dependence import Dependence
from corral.validation.splits import RowStructure

# Forward validation trains on fewer rows, which alone costs a few percent.
_LEAST_INCREASE = 0.15
_STANDARD_ERRORS = 2
_FEWEST_UNITS = 3


def flattery_warning(
    dependence: Dependence,
    usual_losses: np.ndarray,
    strict_losses: np.ndarray,
    *,
    figure: Callable[[float], str] = "loss {:.3g}".format,
    weights: np.ndarray | None = None,
    heeded: bool = False,
) -> str | None:
    """The warning, if one model's losses are clearly higher on the dependence's splits than on the usual.

    Args:
        dependence: What the strict splits respect.
        usual_losses: Each row's validation loss on the usual splits, or NaN if it was not validated.
        strict_losses: The same on the splits of ``dependence.structure``.
        figure: Turns a mean loss into the text to show, such as ``"RMSE 11.8"``.
        weights: Each row's weight.
        heeded: Whether the reported score already respects the dependence.
    """
    weights = np.ones(len(usual_losses)) if weights is None else weights
    paired = np.isfinite(usual_losses) & np.isfinite(strict_losses) & (weights > 0)
    units = dependence.structure(RowStructure(np.arange(len(paired)))).independent_units
    units = np.unique(units[paired], return_inverse=True)[1]
    sizes, usual, strict = (
        np.bincount(units, weights[paired] * values)
        for values in (1, usual_losses[paired], strict_losses[paired])
    )
    if len(sizes) < _FEWEST_UNITS or not _is_clearly_worse(usual, strict, sizes):
        return None
    rows, remedy = _remedy(dependence)
    figures = (
        f"A quick model has {figure(usual.sum() / sizes.sum())} on random rows, but "
        f"{figure(strict.sum() / sizes.sum())} on {rows}."
    )
    if heeded:
        return (
            f"Random rows would give too good a score: {dependence.description}. {figures} "
            f"The score is for {rows}. To say so yourself, {remedy}."
        )
    return (
        f"The score may be too good: {dependence.description}. {figures} "
        f"If you will predict for {rows}, {remedy}."
    )


def _is_clearly_worse(usual: np.ndarray, strict: np.ndarray, sizes: np.ndarray) -> bool:
    """From each unit's total loss under both kinds of split, and its total weight."""
    increase = strict - usual
    if increase.sum() <= _LEAST_INCREASE * abs(usual.sum()):
        return False
    # A few units with huge losses widen the standard error, so relative increases are tested as well.
    relative = increase / np.maximum(np.abs(strict) + np.abs(usual), np.finfo(float).tiny)
    return _is_positive(increase, sizes) or _is_positive(relative * sizes, sizes)


def _is_positive(totals: np.ndarray, sizes: np.ndarray) -> bool:
    deviations = totals - sizes * totals.sum() / sizes.sum()
    return totals.sum() > _STANDARD_ERRORS * np.sqrt(len(totals)) * deviations.std(ddof=1)


def _remedy(dependence: Dependence) -> tuple[str, str]:
    """The rows that the strict figure is for, and how to ask for it."""
    name = dependence.column
    if dependence.kind == "groups":
        if name is None:
            return "new groups", "pass each row's group as groups= (--group COLUMN on the command line)"
        return "new groups", f"pass groups=X[{name!r}] (--group {name!r} on the command line)"
    if dependence.kind == "windows":
        return "later rows", f"pass each window's position as times=, with embargo={dependence.embargo:.0f}"
    if name is None:
        return (
            "later rows",
            "pass each row's time or position as times= (--time-column COLUMN on the command line)",
        )
    return "later rows", f"pass times=X[{name!r}] (--time-column {name!r} on the command line)"
