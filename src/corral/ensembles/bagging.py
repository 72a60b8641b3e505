"""Bagging. Breiman, "Bagging predictors", 1996."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import per_member
from corral.core.losses import LossSpec
from corral.core.trees import map_tensors, tensors
from corral.ensembles.combined import Ensemble, outputs_of
from corral.ensembles.members import MakeModel, check_count, in_memory, member_seeds, train_members
from corral.ensembles.outputs import Outputs
from corral.errors import CorralError
from corral.training.batches import Data, Examples, take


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
    **options: Any,
) -> Bagged:
    """Train each member on a bootstrap sample of its own, drawn once, and average their predictions.

    Dense networks train as one population. Convolutional and recurrent ones train in turn.

    Args:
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
    rows = len(next(tensors(examples)))
    sampling, *seeds = member_seeds(seed, members + 1)
    samples = torch.randint(rows, (members, rows), generator=torch.Generator().manual_seed(sampling))
    models = train_members(make_model, examples, list(samples), seeds, outputs.loss, options)
    return Bagged(models, outputs.loss, samples, _out_of_bag(models, outputs, examples, samples))


def _out_of_bag(
    models: Sequence[nn.Module], outputs: Outputs, examples: Examples, samples: Tensor
) -> OutOfBag:
    unseen = torch.ones_like(samples, dtype=torch.bool).scatter_(1, samples, False)
    total = torch.zeros(())
    for model, own in zip(models, unseen, strict=True):  # one at a time, to bound memory
        prediction = outputs.to_predictions(outputs_of([model], examples.x))[0].cpu()
        total = total + prediction.where(per_member(own, prediction), 0)
    predictions = total / per_member(unseen.sum(0), total)
    judged = unseen.any(0).nonzero().flatten()
    if not len(judged):
        return OutOfBag(torch.nan, None, 0, predictions)
    output, held = outputs.to_outputs(predictions[judged]), take(map_tensors(Tensor.cpu, examples), judged)
    accuracy = 1 - outputs.error_rate(output, held) if outputs.has_classes else None
    return OutOfBag(outputs.losses(output[None], held).item(), accuracy, len(judged), predictions)
