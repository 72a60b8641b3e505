"""Bagging. Breiman, "Bagging predictors", 1996."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import per_member
from corral.core.losses import LossSpec
from corral.core.trees import map_tensors
from corral.ensembles.combined import Ensemble
from corral.ensembles.members import check_count, in_memory, member_seeds, train_members
from corral.ensembles.outputs import Outputs
from corral.errors import CorralError
from corral.families.module import MakeModel
from corral.training.batches import Data, Examples, take
from corral.training.outputs import outputs_of
from corral.trials.structure import arrays_of
from corral.trials.types import NO_ROWS
from corral.validation.splits import RowStructure, Split


@dataclass(frozen=True)
class OutOfBag:
    """Each training row, as predicted by only those members that never saw it.

    Attributes:
        loss: The mean loss of those predictions.
        accuracy: For classes; otherwise ``None``.
        rows: How many rows had such a member. The predictions of the rest are NaN.
    """

    loss: float
    accuracy: float | None
    rows: int
    predictions: Tensor = field(repr=False)


class Bagged(Ensemble):
    """What ``bag`` returns.

    Attributes:
        samples: ``[members, rows]``: the rows that each member trained on, with repeats.
        out_of_bag: An estimate of the loss on new rows that needs no validation set.
    """

    def __init__(
        self, members: Sequence[nn.Module], loss: LossSpec, samples: Tensor, out_of_bag: OutOfBag
    ) -> None:
        super().__init__(members, loss)
        self.samples, self.out_of_bag = samples, out_of_bag


def bag(
    make_model: MakeModel,
    data: Data,
    *,
    members: int = 16,
    loss: LossSpec = "cross_entropy",
    seed: int = 0,
    groups: Any = None,
    times: Any = None,
    embargo: Any = None,
    **options: Any,
) -> Bagged:
    """Train each member on a bootstrap sample of its own, drawn once, and average their predictions.

    Small dense networks train as one population, and others in turn. Copies of a row are drawn together, so
    that no out-of-bag row has been seen.

    Args:
        groups: One for each row. The rows of a group are drawn together.
        times: Each row's time. Blocks of time are drawn, each at least as long as ``embargo``.
        options: For ``train``, such as ``epochs``, ``lr``, ``recipe`` and ``valid``.

    Example:
        >>> x = torch.randn(100, 4)
        >>> ensemble = corral.bag(lambda: nn.Linear(4, 1), (x, x.sum(1)), loss="mse", epochs=40, lr=0.1)
        >>> ensemble.out_of_bag.loss < 0.01
        True
    """
    check_count("members", members)
    if options.get("refit"):
        raise CorralError("A bagged member trains on its sample alone, but refit= would add rows. Remove it.")
    outputs, examples = Outputs(loss), in_memory(data)
    structure = arrays_of(examples).structure(None, members, groups=groups, times=times, embargo=embargo)
    sampling, *seeds = member_seeds(seed, members + 1)
    samples = _bootstrap(structure.independent_units, members, sampling)
    splits = [Split(sample.numpy(), NO_ROWS) for sample in samples]
    models = train_members(make_model, examples, splits, seeds, outputs.loss, options)
    unseen = torch.from_numpy(np.stack([_unseen(structure, split.train) for split in splits]))
    return Bagged(models, outputs.loss, samples, _out_of_bag(models, outputs, examples, unseen))


def _bootstrap(units: np.ndarray, members: int, seed: int) -> Tensor:
    """``[members, rows]``: whole units, drawn with replacement until there are as many rows as before."""
    sizes, generator = np.bincount(units), torch.Generator().manual_seed(seed)
    draws = torch.randint(len(sizes), (members, len(units)), generator=generator, device="cpu")
    if len(sizes) == len(units):
        return draws
    rows_of = np.split(units.argsort(kind="stable"), sizes.cumsum()[:-1])
    enough = [own[: sizes[own].cumsum().searchsorted(len(units)) + 1] for own in draws.numpy()]
    return torch.from_numpy(
        np.stack([np.concatenate([rows_of[k] for k in own])[: len(units)] for own in enough])
    )


def _unseen(structure: RowStructure, sample: np.ndarray) -> np.ndarray:
    """Whether a member saw nothing of each row's unit, and no row within the embargo of it."""
    units = structure.independent_units
    unseen = ~np.isin(units, units[sample])
    if structure.times is not None and structure.embargo:
        seen, times = np.sort(structure.times[sample]), structure.times
        unseen &= seen.searchsorted(times - structure.embargo) == seen.searchsorted(
            times + structure.embargo, "right"
        )
    return unseen


def _out_of_bag(
    models: Sequence[nn.Module], outputs: Outputs, examples: Examples, unseen: Tensor
) -> OutOfBag:
    total = torch.zeros((), device="cpu")
    for model, own in zip(models, unseen, strict=True):  # one at a time, to bound memory
        prediction = outputs.to_predictions(outputs_of([model], examples.x))[0].cpu()
        total = total + prediction.where(per_member(own, prediction), 0)
    predictions = total / per_member(unseen.sum(0), total)
    scored = unseen.any(0).nonzero().flatten()
    if not len(scored):
        return OutOfBag(torch.nan, None, 0, predictions)
    output, rows = outputs.to_outputs(predictions[scored]), take(map_tensors(Tensor.cpu, examples), scored)
    accuracy = 1 - outputs.error_rate(output, rows) if outputs.has_classes else None
    return OutOfBag(outputs.losses(output[None], rows).item(), accuracy, len(scored), predictions)
