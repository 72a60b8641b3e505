"""The linear members of a table's ensemble, and the rows that they read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SparseRows(NamedTuple):
    """A sparse matrix in compressed rows, as plain tensors."""

    columns: Tensor
    offsets: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: Any) -> "SparseRows":
        """From a SciPy matrix."""
        rows = matrix.tocsr()
        columns, offsets = (torch.from_numpy(each).long() for each in (rows.indices, rows.indptr))
        return cls(columns, offsets, torch.from_numpy(rows.data).float())

    def times(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns,
            dense.contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


class LinearInputs(NamedTuple):
    """Rows for a linear model.

    Attributes:
        numbers: As in ``Features``: scaled and bounded, but not softly clipped.
        flags: As in ``Encoded``.
        sparse: A SciPy matrix of compressed rows, or ``None``: the levels of large categories, then n-grams.
    """

    numbers: np.ndarray
    flags: np.ndarray
    sparse: Any = None

    def take(self, rows: np.ndarray | slice) -> "LinearInputs":
        sparse = None if self.sparse is None else self.sparse[rows]
        return LinearInputs(self.numbers[rows], self.flags[rows], sparse)

    def tensors(self) -> tuple[Tensor, SparseRows | None]:
        """The dense columns, with the median for a missing value, and the sparse ones."""
        dense = np.hstack([np.where(np.isnan(self.numbers), 0, self.numbers), self.flags], dtype=np.float32)
        return torch.from_numpy(dense), None if self.sparse is None else SparseRows.of(self.sparse)


class LinearOrigin(NamedTuple):
    """One point of a path: the penalty l1·‖w‖₁ + ½·l2·‖w‖² on standardised inputs, and what it read."""

    l1: float
    l2: float
    reads_text: bool

    def __str__(self) -> str:
        penalty = f"L1 {self.l1:.2g} and L2 {self.l2:.2g}" if self.l1 else f"L2 {self.l2:.2g}"
        return f"linear model{' with n-grams' if self.reads_text else ''}, under {penalty}"


def linear_outputs(weight: Tensor, bias: Tensor, dense: Tensor, sparse: SparseRows | None) -> Tensor:
    """``[rows, outputs]`` in float64, as collinear inputs have large weights that cancel."""
    width = dense.shape[1]
    outputs = torch.addmm(bias.double(), dense.double(), weight[:width].double())
    return outputs if sparse is None else outputs + sparse.times(weight[width:])


class LinearMembers(nn.Module):
    """All the linear members of an ensemble. Their weighted mean is itself one linear map.

    Args:
        weight: ``[inputs, outputs]``, with the dense inputs first and the targets' heads side by side.
        ensemble_weights: ``[targets, origins]``.
    """

    weight: Tensor
    bias: Tensor
    ensemble_weights: Tensor

    def __init__(
        self, weight: Tensor, bias: Tensor, ensemble_weights: Tensor, origins: Sequence[LinearOrigin]
    ) -> None:
        super().__init__()
        self.origins = list(origins)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("ensemble_weights", ensemble_weights)

    def forward(self, dense: Tensor, sparse: SparseRows | None = None) -> Tensor:
        return linear_outputs(self.weight, self.bias, dense, sparse)
