"""The handwritten digits that ship with scikit-learn."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor

import corral
from corral.guide.experiments.fitting import fresh_seed

SIDE = 10


def off_centre_digits() -> tuple[Tensor, Tensor]:
    """Images ``[rows, 1, SIDE, SIDE]``, each up to a pixel off centre, and their labels, shuffled."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    centred = F.pad(images.float().view(-1, 1, 8, 8)[order] / 16, (1, 1, 1, 1))
    return corral.Shift(1).apply(centred, seed=fresh_seed()), labels[order]
