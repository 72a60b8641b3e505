"""Greedy ensemble selection. Caruana et al., "Ensemble selection from libraries of models", 2004."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from corral.core.losses import LossSpec
from corral.core.trees import map_tensors
from corral.ensembles.combined import Ensemble, check_models
from corral.ensembles.members import check_count, in_memory
from corral.ensembles.outputs import Outputs
from corral.errors import CorralError
from corral.training.batches import Data
from corral.training.outputs import outputs_of


def select_models(
    models: Sequence[nn.Module], valid: Data, *, loss: LossSpec = "cross_entropy", rounds: int = 20
) -> Ensemble:
    """The trained ``models`` that ``greedy_shares`` gives a share, going by rows that none trained on.

    Example:
        >>> models, x = [nn.Linear(4, 1) for _ in range(3)], torch.randn(50, 4)
        >>> list(corral.select_models(models, (x, models[1](x)), loss="mse").members) == [models[1]]
        True
    """
    check_models(models)
    outputs, examples = Outputs(loss), in_memory(valid)
    raw = outputs_of(models, examples.x)
    examples = map_tensors(lambda values: values.detach().to(raw.device), examples)
    shares = greedy_shares(
        outputs.to_predictions(raw), lambda means: outputs.losses(outputs.to_outputs(means), examples), rounds
    )
    kept = shares.nonzero().flatten().tolist()
    return Ensemble([models[index] for index in kept], outputs.loss, shares[kept])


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
    check_count("rounds", rounds)
    counts = torch.zeros(len(predictions), dtype=torch.float64, device="cpu")
    mean = torch.zeros_like(predictions[0])
    for size in range(1, rounds + 1):
        averages = mean.lerp(predictions, 1 / size)
        lowest, best = loss(averages).nan_to_num(torch.inf, torch.inf).min(0)
        if lowest.isinf():
            raise CorralError("No candidate has a finite loss. Check the predictions for NaN.")
        counts[int(best)] += 1
        mean = averages[best]
    return counts / rounds
