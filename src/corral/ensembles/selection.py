"""Greedy ensemble selection. Caruana et al., "Ensemble selection from libraries of models", 2004."""

from collections.abc import Callable

import torch
from torch import Tensor

from corral.errors import CorralError


def greedy_shares(predictions: Tensor, loss: Callable[[Tensor], Tensor], rounds: int = 20) -> Tensor:
    """Each candidate's share ``[C]`` of an average built by adding whichever helps most, with repeats.

    Args:
        predictions: ``[C, ...]``, on rows that the candidates did not train on.
        loss: From ``[C, ...]`` to ``[C]``. A candidate whose loss is not finite is never chosen.

    Example:
        >>> errors = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [5.0, 5.0]])
        >>> corral.greedy_shares(errors, lambda mean: mean.square().mean(1)).tolist()
        [0.5, 0.5, 0.0]
    """
    counts = torch.zeros(len(predictions), dtype=torch.float64)
    mean = torch.zeros_like(predictions[0])
    for size in range(1, rounds + 1):
        averages = mean.lerp(predictions, 1 / size)
        lowest, best = loss(averages).nan_to_num(torch.inf, torch.inf).min(0)
        if lowest.isinf():
            raise CorralError("No candidate has a finite loss. Check the predictions for NaN.")
        counts[best] += 1
        mean = averages[best]
    return counts / rounds
