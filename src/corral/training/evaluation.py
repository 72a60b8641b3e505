"""A model's loss on held-out data."""

from collections.abc import Iterable

import torch
from torch import Tensor

from corral.core import Labels, Objective
from corral.core.modes import evaluating
from corral.core.network import Network
from corral.errors import CorralError
from corral.training.batches import Examples


@torch.no_grad()
def mean_loss(objective: Objective, batches: Iterable[Examples]) -> Tensor:
    """The data loss in eval mode, as if all batches were one. For a population it is ``[K]``."""
    network = Network(objective.model)
    totals: dict[str, Tensor] = {}
    with evaluating(objective.model):
        for batch in batches:
            x, y, weight = network.with_members(batch)
            for task, pair in objective.criterion.totals(network(x), [Labels(y, weight)]).items():
                totals[task] = torch.stack(pair) + totals.get(task, 0)
    means = [total / count for total, count in totals.values() if count.any()]
    if not means:
        raise CorralError("The data to evaluate on must hold a labelled example, but it holds none.")
    return network.without_members(torch.stack(means).sum(0))
