"""Additive Gaussian noise (sections 7.4 and 7.5)."""

import torch
from torch import Tensor

from corral.core import Batch, BatchTransform, Noise, per_member
from corral.regularizers.inputs import map_float_inputs


class InputNoise(BatchTransform):
    """Adds N(0, σ²) to every floating-point input. For a linear model this is ``L2`` with α = σ².

    Bishop, "Training with noise is equivalent to Tikhonov regularization", 1995.
    """

    rank = 80

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        return batch._replace(x=map_float_inputs(self, lambda x: add_noise(x, strength, noise), batch.x))


def add_noise(values: Tensor, deviation: Tensor, noise: Noise) -> Tensor:
    draws = noise.normal(values.shape, values.dtype)
    return torch.addcmul(values, draws, per_member(deviation.to(values.dtype), values))
