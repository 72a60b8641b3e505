"""The linear probe: a pretrained model's last layer, fitted to the features that the rest of it gives."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import Labels
from corral.core.dict_batches import holds_causal_model
from corral.core.modes import evaluating
from corral.core.network import call
from corral.core.outputs import main_tensor
from corral.core.scoring import Criterion
from corral.core.trees import map_tensors, tensors
from corral.families.evaluation import row_losses
from corral.families.profile import has_classes
from corral.families.template import Template
from corral.training.batches import Examples, for_members, take
from corral.training.budget import Budget
from corral.training.evaluation import concatenated
from corral.trials.dataset import IndexedData
from corral.trials.types import State
from corral.validation.calibration import INVERSE_TEMPERATURES, UNCALIBRATED
from corral.validation.estimates import cross_fitting_parts

_PENALTIES = (30.0, 3.0, 0.3, 0.03, 0.003)  # for features of norm 1, against the sum of the losses
_SOLVER_STEPS = 40
_MOST_EXAMPLES = 5000
_BATCHES_AT_ONCE = 16
_BIAS_PENALTY = 0.1  # it keeps the logit of an absent class finite


class _Features(NamedTuple):
    """An entry for each row or, where tokens are labelled, for each token.

    Attributes:
        offset: The output of a last layer that is itself pretrained, which the probe corrects; else zero.
    """

    inputs: Tensor
    offset: Tensor
    y: Tensor
    weight: Tensor | None
    rows: Tensor


@dataclass(frozen=True, eq=False)
class Probe:
    """The features are computed once, and a head is then fitted on any rows.

    Attributes:
        layer: The name of the last layer.
    """

    template: Template
    layer: str
    loss: Any
    features: _Features

    @property
    def rows(self) -> np.ndarray:
        """Those whose features were computed."""
        return self.features.rows.unique().numpy()

    def head(self, rows: np.ndarray, penalty: float) -> State:
        """The last layer's weights after a fit on ``rows``."""
        weight, bias = self._fit(self._features_of(rows), penalty)
        layer = self._linear
        if f"{self.layer}.weight" not in self.template.new:
            weight = weight + layer.weight.detach().cpu()
            bias = bias if layer.bias is None else bias + layer.bias.detach().cpu()
        fitted = {"weight": weight, "bias": bias}
        return {f"{self.layer}.{name}": fitted[name].to(own.dtype) for name, own in layer.named_parameters()}

    def best_penalty(self, rows: np.ndarray, units: np.ndarray, budget: Budget) -> float:
        """By cross-validation within ``rows``, after calibration, on as many folds as ``budget`` allows."""
        rows = np.intersect1d(rows, self.rows)
        parts = cross_fitting_parts(units[rows])
        grid = INVERSE_TEMPERATURES if has_classes(self.loss) else UNCALIBRATED
        totals = np.zeros((len(_PENALTIES), len(grid)))
        for part in np.unique(parts):
            train, validation = self._features_of(rows[parts != part]), self._features_of(rows[parts == part])
            if budget.spent or not len(train.y):
                break
            for own, penalty in zip(totals, _PENALTIES, strict=True):
                output = _output(validation, *self._fit(train, penalty))
                batch = Examples(None, validation.y, validation.weight)
                losses, weights = row_losses(self._criterion, output[None], batch, grid)
                own += losses[0] @ weights
        return _PENALTIES[int(totals.min(1).argmin()) if totals.any() else len(_PENALTIES) // 2]

    @cached_property
    def _criterion(self) -> Criterion:
        return Criterion(self.loss if self.features.y.is_floating_point() else _on_rows(self.loss))

    @property
    def _linear(self) -> Any:
        return self.template.model.get_submodule(self.layer)

    def _features_of(self, rows: np.ndarray) -> _Features:
        chosen = np.flatnonzero(np.isin(self.features.rows.numpy(), rows))
        return take(self.features, torch.from_numpy(chosen))

    @torch.enable_grad()
    def _fit(self, features: _Features, penalty: float) -> tuple[Tensor, Tensor]:
        """L-BFGS on centred features of norm 1, with the centre and the scale then folded in."""
        has_bias = self._linear.bias is not None
        weight = features.inputs.new_zeros(self._linear.weight.shape, requires_grad=True)
        bias = features.inputs.new_zeros(len(weight), requires_grad=has_bias)
        if not len(features.y):
            return weight.detach(), bias.detach()
        centre = features.inputs.mean(0) if has_bias else torch.zeros_like(features.inputs[0])
        scale = float((features.inputs - centre).square().sum(1).mean().sqrt()) or 1.0
        scaled = features._replace(inputs=(features.inputs - centre) / scale)
        labels = [for_members(Labels(features.y, features.weight), 1)]
        bias_penalty = _BIAS_PENALTY if has_classes(self.loss) else 0.0

        def closure() -> Tensor:
            optimizer.zero_grad()
            squares = weight.square().sum() + bias_penalty * bias.square().sum()
            loss = self._criterion(_output(scaled, weight, bias)[None], labels)[""].sum()
            total = loss + penalty / 2 / len(features.y) * squares
            total.backward()
            return total

        optimizer = torch.optim.LBFGS(
            [weight, bias] if has_bias else [weight],
            max_iter=_SOLVER_STEPS,
            history_size=10,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(closure)
        return weight.detach() / scale, bias.detach() - weight.detach() @ centre / scale


def _on_rows(loss: Any) -> Any:
    """Tokens become rows, so the classes lie on the last axis whatever the model's own loss says."""
    return "cross_entropy" if getattr(loss, "class_axis", None) else loss


def _output(features: _Features, weight: Tensor, bias: Tensor) -> Tensor:
    return features.offset + features.inputs @ weight.T + bias


def find_probe(
    template: Template, data: IndexedData, loss: Any, batch_size: int, budget: Budget
) -> Probe | None:
    """``None`` unless the output is that of one trainable linear layer. A language model has no probe."""
    criterion, model = Criterion(loss), template.model
    if list(criterion.tasks) != [""] or criterion.reads_own_loss or holds_causal_model(model):
        return None
    last: list[Any] = []
    hooks = [
        layer.register_forward_hook(lambda _, args, output, name=name: last.append((name, args[0], output)))
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and all(weight.requires_grad for weight in layer.parameters())
    ]
    hooks += [
        layer.register_forward_pre_hook(lambda *_: last.clear())
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    pieces: list[_Features] = []
    order, size = data.sample(_MOST_EXAMPLES), _BATCHES_AT_ONCE * batch_size
    try:
        with evaluating(model), torch.no_grad():
            for pool in np.array_split(order, math.ceil(len(order) / size)):
                pool = data.by_length(pool)
                for rows in np.array_split(pool, math.ceil(len(pool) / batch_size)):
                    (batch,) = data.batches(rows, len(rows))
                    output = call(model, batch.x)
                    if not last or (piece := _read(template, batch, rows, output, *last[-1])) is None:
                        return None
                    pieces.append(piece)
                    if budget.spent or sum(len(each.y) for each in pieces) > _MOST_EXAMPLES:
                        return Probe(template, last[-1][0], loss, concatenated(pieces))
    finally:
        for hook in hooks:
            hook.remove()
    return Probe(template, last[-1][0], loss, concatenated(pieces))


def _read(
    template: Template,
    batch: Examples,
    rows: np.ndarray,
    output: Any,
    layer: str,
    inputs: Tensor,
    own: Tensor,
) -> _Features | None:
    """One batch's features, if the model's output is ``own``, which ``layer`` gave for ``inputs``."""
    is_new, y = f"{layer}.weight" in template.new, batch.y
    if not isinstance(y, Tensor) or not any(
        each.numel() == own.numel() and torch.equal(each.flatten(), own.flatten()) for each in tensors(output)
    ):
        return None
    offset = torch.zeros_like(own) if is_new else own
    features = _Features(inputs.float(), offset.float(), y, batch.weight, torch.from_numpy(rows))
    features = map_tensors(Tensor.cpu, features)
    if inputs.ndim == 2 and len(inputs) == len(rows) and main_tensor(output).shape == own.shape:
        return features
    if not (is_new and inputs.ndim == 3 and y.shape == inputs.shape[:2] and not y.is_floating_point()):
        return None
    row, token = (features.y >= 0).nonzero(as_tuple=True)
    by_token = (each[row, token] for each in features[:3])
    return _Features(*by_token, *take(features[3:], row))
