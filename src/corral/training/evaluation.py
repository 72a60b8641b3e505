"""A model's loss and metric on validation data."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from corral.core import Labels, Objective
from corral.core.losses import IGNORED_LABEL
from corral.core.modes import evaluating
from corral.core.network import Network
from corral.core.trees import Tree, map_tensors, select, tensors
from corral.errors import CorralError
from corral.training.batches import Examples
from corral.validation.metrics import Metric


class Evaluation(NamedTuple):
    """Each figure is a scalar, or ``[K]`` for a population."""

    loss: Tensor
    metric: Tensor | None


@torch.no_grad()
def evaluate(objective: Objective, batches: Iterable[Examples], metric: Metric | None = None) -> Evaluation:
    """The data loss and the metric in eval mode, as if all batches were one."""
    network = Network(objective.model)
    totals: dict[str, Tensor] = {}
    outputs: list[list[Tree]] = [[] for _ in range(network.members)]
    labels = []
    with evaluating(objective.model):
        for batch in batches:
            x, y, weight = network.with_members(batch)
            output = network(x)
            for task, pair in objective.criterion.totals(output, [Labels(y, weight)]).items():
                totals[task] = torch.stack(pair) + totals.get(task, 0)
            if metric is not None:
                labels.append(select(Labels(y, weight), 0))
                for member, own in enumerate(outputs):
                    own.append(metric.condensed(select(output, member), labels[-1].y))
    means = [total / count for total, count in totals.values() if count.any()]
    if not means:
        raise CorralError("The data to evaluate on must hold a labelled example, but it holds none.")
    loss = torch.stack(means).sum(0)
    if metric is None:
        return Evaluation(network.without_members(loss), None)
    targets = concatenated([each.y for each in labels], missing=True)
    weights = concatenated([each.weight for each in labels])
    values = [
        metric(concatenated(own), targets, weights) if finite else math.nan
        for own, finite in zip(outputs, loss.isfinite().tolist(), strict=True)
    ]
    return Evaluation(
        *network.without_members((loss, torch.tensor(values, dtype=torch.float64, device="cpu")))
    )


def concatenated(batches: Sequence[Tree], missing: bool = False) -> Tree:
    """Batches of one form as one. Short sequences are padded with zeros, or with ``missing`` targets."""
    columns = zip(*map(tensors, batches), strict=True)
    return map_tensors(lambda _: _padded_cat(next(columns), missing), batches[0])


def _padded_cat(parts: Sequence[Tensor], missing: bool) -> Tensor:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(torch.atleast_1d(list(parts)))
    fill = (math.nan if parts[0].is_floating_point() else IGNORED_LABEL) if missing else 0
    widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    whole = parts[0].new_full((sum(map(len, parts)), *widest), fill)
    for part, rows in zip(parts, whole.split(list(map(len, parts))), strict=True):
        rows[tuple(map(slice, part.shape))] = part
    return whole
