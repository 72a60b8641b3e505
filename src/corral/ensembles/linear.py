"""The linear members of a table's ensemble: how far they may extrapolate, and their weighted mean."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.models.heads import Regression, Task, head_sizes
from corral.models.linear import LinearMembers, LinearOrigin
from corral.trials.types import Snapshot
from corral.validation.splits import Split

_EDGE = 0.05  # the share of targets, at each end, on which extrapolation is tried
_TIES_AT_A_CAP = 3


class LinearCandidate(NamedTuple):
    """One point of a path, with a snapshot for each split."""

    snapshots: Sequence[Snapshot]
    reads_text: bool


def extrapolating(
    task: Regression,
    target: Tensor,
    splits: Sequence[Split],
    head: str,
    candidates: Sequence[LinearCandidate],
) -> Regression:
    """``task``, free to leave its range at each end where the best linear model showed that it can.

    The test pretends that each split's range ended at its outer twentieth. A value that several rows share
    at the very end, such as 100%, is taken for a cap.
    """
    validated = [at for at, split in enumerate(splits) if len(split.validation)]
    truth = torch.cat([target[splits[at].validation] for at in validated])
    outputs = (
        torch.cat([each.snapshots[at].validation.outputs[head][:, 0] for at in validated])
        for each in candidates
    )
    best = min(outputs, key=lambda output: float((output - truth).square().nansum()))
    edges = torch.cat(
        [_edges(target[splits[at].train]).expand(len(splits[at].validation), 2) for at in validated]
    )
    errors = (best - truth).square()
    gains = [
        float(((clipped - truth).square() - errors).nansum())
        for clipped in (best.maximum(edges[:, 0]), best.minimum(edges[:, 1]))
    ]
    ends = task.encode(np.array([task.low, task.high]))
    below, above = (
        gain >= 0 and max(gains) > 0 and int((target == end).sum()) < _TIES_AT_A_CAP
        for gain, end in zip(gains, ends, strict=True)
    )
    return task.widened(below, above)


def _edges(values: Tensor) -> Tensor:
    present = values[~values.isnan()].numpy()
    return torch.from_numpy(
        np.quantile(present, [_EDGE, 1 - _EDGE]) if len(present) else np.array([-np.inf, np.inf])
    ).float()


def merge_linear(
    tasks: Sequence[Task], candidates: Sequence[LinearCandidate], weights: Tensor, predicting: Sequence[int]
) -> LinearMembers | None:
    """One map for the candidates that have any of ``weights`` ``[targets, candidates]``."""
    used = weights.any(0)
    kept, weights = (
        [each for each, is_used in zip(candidates, used, strict=True) if is_used],
        weights[:, used],
    )
    if not kept:
        return None
    shares = F.normalize(weights, p=1, dim=1)[np.repeat(np.arange(len(tasks)), head_sizes(tasks))]
    states = [[each.snapshots[split].state or {} for split in predicting] for each in kept]
    weight = shares.new_zeros(max(len(own[0]["weight"]) for own in states), len(shares)).float()
    bias = shares.new_zeros(len(shares))
    for own, share in zip(states, shares.T / len(predicting), strict=True):
        for state in own:
            weight[: len(state["weight"])] += state["weight"] * share.float()
            bias += state["bias"] * share
    strengths = [own[0]["strengths"].tolist() for own in states]
    origins = [LinearOrigin(l1, l2, each.reads_text) for (l1, l2), each in zip(strengths, kept, strict=True)]
    return LinearMembers(weight, bias, weights, origins)
