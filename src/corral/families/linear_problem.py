"""Penalised linear and logistic regression on several splits at once, as one convex problem."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.models.heads import Regression, Task
from corral.models.linear import LinearInputs, SparseRows
from corral.trials.types import State

_LEAST_DEVIATION = 0.5  # so that a rare flag is not blown up
_LEAST_CURVATURE = 1e-6
_MOST_DIRECTIONS = 192
_ROUNDING_ERROR = 1e-11  # as a share of the largest eigenvalue


class LinearProblem:
    """The splits share their rows, and differ in the rows' weights. So one product serves them all.

    Coefficients are ``[inputs, splits, outputs]``. The inputs are a constant, the standardised dense
    columns and the sparse ones. Coefficients of zero give the constant prediction.

    Args:
        targets: For each of ``tasks``, as it encodes them.
        training, validation: ``[splits, rows]``: each row's weight, which is 0 outside that part.
    """

    def __init__(
        self,
        inputs: LinearInputs,
        tasks: Sequence[Task],
        targets: Sequence[Tensor],
        training: Tensor,
        validation: Tensor,
    ) -> None:
        dense, self.sparse = inputs.tensors()
        trained_on = dense[training.any(0)]
        self.centre = trained_on.mean(0)
        self.scale = (trained_on - self.centre).square().mean(0).sqrt().clamp_min(_LEAST_DEVIATION)
        self.dense = F.pad((dense - self.centre) / self.scale, (1, 0), value=1.0)
        self.width, self.training = self.dense.shape[1], _normalised(training)
        self.sparse_variances = dense.new_zeros(0)
        if inputs.sparse is not None:
            self.transposed = SparseRows.of(inputs.sparse.T)
            squares = self.transposed._replace(values=self.transposed.values.square())
            self.sparse_variances = squares.times(self.training.mean(0)[:, None])[:, 0]
        self.heads = [
            _Head(task, target, training, validation) for task, target in zip(tasks, targets, strict=True)
        ]
        self.prior = torch.cat([head.prior for head in self.heads])
        self.shape = (self.width + len(self.sparse_variances), len(training), len(self.prior))
        self.penalised = F.pad(dense.new_ones(self.shape[0] - 1), (1, 0))[:, None, None]

    @property
    def total_variance(self) -> float:
        return float(self.training.mean(0) @ self.dense.square().sum(1) + self.sparse_variances.sum())

    def objective(self, coefficients: Tensor, l2: float) -> tuple[float, Tensor]:
        """The sum of each split's mean training loss and L2 penalty, and its gradient."""
        value, slopes = 0.0, []
        for head, outputs in self._outputs(coefficients):
            losses, errors = head.losses_and_errors(outputs)
            value += float((losses * head.training).sum())
            slopes.append(errors.mul_(head.training[:, None]))
        by_row = (torch.cat(slopes, 1) if len(slopes) > 1 else slopes[0]).flatten(0, 1).T
        gradient = self.dense.T @ by_row
        if self.sparse is not None:
            gradient = torch.cat([gradient, self.transposed.times(by_row)])
        gradient, weights = gradient.view(self.shape), coefficients[1:]
        gradient[1:].add_(weights, alpha=l2)
        return value + l2 / 2 * float(weights.flatten() @ weights.flatten()), gradient

    def assess(self, coefficients: Tensor) -> tuple[np.ndarray, Tensor]:
        """Each head's validation loss, and the mean curvature of the training loss in each output."""
        losses, curvatures = [], []
        for head, outputs in self._outputs(coefficients):
            losses.append(float((head.losses_and_errors(outputs)[0] * head.validation).sum()))
            curvatures.append(head.curvature(outputs))
        return np.array(losses), torch.cat(curvatures).clamp_min(_LEAST_CURVATURE)

    def preconditioner(self, curvatures: Tensor, l2: float) -> Callable[[Tensor], Tensor]:
        """Roughly the inverse Hessian. For squared error on a few dense columns it is exact."""
        directions, variances, other_variance = self._spectrum
        elsewhere = 1 / (other_variance * curvatures + l2)
        along = 1 / (variances[..., None] * curvatures + l2) - elsewhere
        sparse = 1 / (self.sparse_variances[:, None, None] * curvatures + l2)

        def precondition(gradient: Tensor) -> Tensor:
            dense = gradient[: self.width].transpose(0, 1).double()
            dense = torch.baddbmm(dense * elsewhere, directions, along * (directions.mT @ dense))
            return torch.cat([dense.transpose(0, 1).float(), gradient[self.width :] * sparse])

        return precondition

    @property
    def least_variance(self) -> float:
        """Of the inputs in any direction that varies. A penalty far below it changes nothing."""
        variances = self._spectrum[1]
        varying = variances[variances > _ROUNDING_ERROR * variances.max()]
        return float(torch.cat([varying, self.sparse_variances[self.sparse_variances > 0]]).min())

    def state(self, coefficients: Tensor, split: int) -> State:
        """One split's ``weight`` and ``bias``, for the inputs as they come."""
        weight = coefficients[1:, split].clone(memory_format=torch.contiguous_format)
        weight[: self.width - 1] /= self.scale[:, None]
        shift = self.centre.double() @ weight[: self.width - 1].double()
        return {"weight": weight, "bias": self.prior + coefficients[0, split] - shift}

    def _outputs(self, coefficients: Tensor) -> list[tuple["_Head", Tensor]]:
        """Each head with its outputs ``[splits, k, rows]``."""
        flat = coefficients.flatten(1)
        outputs = flat[: self.width].T @ self.dense.T
        if self.sparse is not None:
            outputs += self.sparse.times(flat[self.width :]).T
        outputs = outputs.view(*self.shape[1:], -1).add_(self.prior[:, None])
        return list(zip(self.heads, outputs.split([len(head.prior) for head in self.heads], 1), strict=True))

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor, Tensor]:
        """By split: the dense columns' main directions, the variance along each, and that along the rest."""
        dense, spectra = self.dense.double(), []
        count = min(int(self.training.count_nonzero(1).min()), _MOST_DIRECTIONS)
        for weights in self.training.double():
            rows = dense[weights > 0] * weights[weights > 0, None].sqrt()
            if self.width <= _MOST_DIRECTIONS:
                variances, directions = torch.linalg.eigh(rows.T @ rows)
                spectra.append((directions, variances.clamp_min(0), variances[-1]))
                continue
            basis = torch.linalg.qr(rows[np.linspace(0, len(rows) - 1, count, dtype=int)].T).Q
            projected = rows @ basis
            variances, directions = torch.linalg.eigh(projected.T @ projected)
            rest = (rows.square().sum() - variances.sum()) / max(min(rows.shape) - count, 1)
            spectra.append((basis @ directions, variances.clamp_min(0), rest.clamp_min(0)))
        directions, variances, other_variance = map(torch.stack, zip(*spectra, strict=True))
        return directions, variances, other_variance[:, None, None]


class _Head:
    """One target's loss on outputs ``[splits, k, rows]``: half the squared error, or the log loss."""

    def __init__(self, task: Task, target: Tensor, training: Tensor, validation: Tensor) -> None:
        present = task.present(target)
        self.prior, self.is_amount = task.head(1)[0], isinstance(task, Regression)
        self.training, self.validation = _normalised(training * present), validation * present
        target = torch.where(present, target, 0)
        if len(self.prior) == 1:
            self.truth = target.float()[None]
        else:
            self.truth = training.new_zeros(len(self.prior), len(target)).scatter_(0, target[None], 1.0)

    def losses_and_errors(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The losses ``[splits, rows]``, and their gradients in the outputs."""
        if self.is_amount:
            errors = outputs - self.truth
            return errors[:, 0].square() / 2, errors
        if len(self.prior) == 1:
            return (F.softplus(outputs) - outputs * self.truth)[:, 0], outputs.sigmoid() - self.truth
        logs = outputs.log_softmax(1)
        return -(logs * self.truth).sum(1), logs.exp_().sub_(self.truth)

    def curvature(self, outputs: Tensor) -> Tensor:
        if self.is_amount:
            return outputs.new_ones(1)
        probabilities = outputs.sigmoid() if len(self.prior) == 1 else outputs.softmax(1)
        return (probabilities * (1 - probabilities) * self.training[:, None]).sum(2).mean(0)


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp_min(1e-30)
