"""From a table's features to what its linear members read."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from corral.data.encoding import Layout
from corral.data.features import Features
from corral.models.linear import LinearInputs

_LEVEL_VALUE = 2.0  # as much as a flag counts once it is standardised


def linear_inputs(
    features: Features,
    flags: np.ndarray,
    codes: np.ndarray,
    layout: Layout,
    ngrams: Sequence[sparse.csr_array],
) -> LinearInputs:
    """``flags`` and ``codes`` are those of the encoded rows."""
    blocks = [_one_hot(*column) for column in zip(codes.T, layout.level_counts, strict=True)]
    blocks += ngrams
    return LinearInputs(features.numbers, flags, sparse.hstack(blocks, "csr") if blocks else None)


def _one_hot(codes: np.ndarray, count: int) -> sparse.csr_array:
    values = np.full(len(codes), _LEVEL_VALUE, np.float32)
    return sparse.csr_array((values, codes, np.arange(len(codes) + 1)), shape=(len(codes), count))
