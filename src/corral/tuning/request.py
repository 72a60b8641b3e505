"""What a caller asks of ``search``, beyond the model, the data and the folds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from corral.core import Recipe, Regularizer
from corral.data.atomic import PathLike
from corral.families.module import ModuleFamily
from corral.trials.fingerprints import digest
from corral.trials.journal import Journal
from corral.tuning.folds import Folds
from corral.tuning.progress import SearchProgress
from corral.tuning.rates import Rates
from corral.tuning.space import Space
from corral.validation.metrics import Metric


@dataclass(frozen=True)
class Request:
    """See ``search`` for the other fields.

    Attributes:
        chose_batch: Whether the batch size is the search's choice, and not the user's.
        warnings: Collects sentences on why the estimate may flatter.
    """

    space: Space | None
    fixed: Recipe | Regularizer
    rates: Rates | None
    seed: int
    time_limit: float | None
    epochs: int | None
    rounds: int | None
    chose_batch: bool
    told_pretrained: bool
    checkpoint: PathLike | None
    callback: Callable[[dict[str, Any]], Any] | None
    verbose: bool
    workers: int
    warnings: list[str] = field(default_factory=list)

    def journal(self, family: ModuleFamily, folds: Folds, space: Space, rates: Rates | None) -> Journal:
        if self.checkpoint is None:
            return Journal()
        settings = [folds.scoring, *folds.racing, repr(space), rates, self.seed, self.time_limit, self.epochs]
        return Journal(self.checkpoint, digest([*family.fingerprint(), *settings]))

    def announce(self, trial: dict[str, Any], progress: SearchProgress, metric: Metric | None) -> None:
        """Show a finished trial, and pass it to the callback."""
        progress.show(trial, metric)
        if self.callback is not None:
            self.callback(trial)
