"""Noise on inputs, activations and weights (sections 7.4 and 7.5)."""

import torch
from torch import Tensor

from corral.core import ActivationTransform, Batch, BatchTransform, Noise, WeightTransform, per_member
from corral.core.trees import features, map_features
from corral.errors import CorralError
from corral.regularizers.inputs import map_float_inputs
from corral.regularizers.pixels import is_channels_last


class InputNoise(BatchTransform):
    """Adds N(0, σ²) to every floating-point input.

    For a linear model under ``"mse"`` this is ``L2`` with α = 2σ².

    Bishop, "Training with noise is equivalent to Tikhonov regularization", 1995.
    """

    rank = 80

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        return batch._replace(x=map_float_inputs(self, lambda x: add_noise(x, strength, noise), batch.x))


class SwapNoise(BatchTransform):
    """Replaces each cell of a table, with probability p, by that column's value in a random row.

    Every value stays one that the column can take, so it suits category codes too.

    Yoon et al., "VIME: extending the success of self- and semi-supervised learning to tabular domain", 2020.
    """

    allowed = "[0, 1]"
    rank = 45

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        if not any(values.ndim in (2, 3) for values in features(batch.x)):
            shapes = [list(values.shape[1:]) for values in features(batch.x)]
            raise CorralError(
                f"{self!r} needs a table [batch, columns], but got {shapes}. Flatten the inputs."
            )

        def swap(table: Tensor) -> Tensor:
            if table.ndim not in (2, 3):
                return table
            # A draw that falls below p is uniform there too, so it also picks the row.
            draws = noise.uniform(table.shape) / per_member(strength, table)
            rows = (draws.nan_to_num(1).clamp_(max=1) * table.shape[1]).long().clamp_(max=table.shape[1] - 1)
            return table.gather(1, rows).where(draws < 1, table)

        return batch._replace(x=map_features(swap, batch.x))


class ActivationNoise(ActivationTransform):
    """Adds N(0, σ²) to hidden activations.

    Poole et al., "Analyzing noise in autoencoders and deep networks", 2014.
    """

    rank = 50

    def apply(self, activation: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        return add_noise(activation, strength, noise)


class WeightNoise(WeightTransform):
    """Runs each batch at w + N(0, σ²), and applies the gradient to the clean w. Works on recurrent layers.

    Graves, "Practical variational inference for neural networks", 2011.
    """

    rank = 50

    def perturb(self, weight: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        return add_noise(weight, strength, noise)


def add_noise(values: Tensor, deviation: Tensor, noise: Noise) -> Tensor:
    if is_channels_last(values):
        draws = noise.normal(values.movedim(2, -1).shape, values.dtype).movedim(-1, 2)
    else:
        draws = noise.normal(values.shape, values.dtype)
    # Scaled first, so that the backward pass keeps no copy of the draws.
    return torch.add(values, draws.mul_(per_member(deviation.to(values.dtype), values)))
