"""Dict batches that hold their labels, as Hugging Face's collators make them.

Whether a model shifts its labels, and which loss it computes, is found by running it once and
comparing its own loss with the losses that Corral knows.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.core._torch import NormBase, without_compile_wrapper
from corral.core.backends import uncompiled
from corral.core.batch import Labels
from corral.core.losses import IGNORED_LABEL, CrossEntropy, LossSpec
from corral.core.members import Population, per_member
from corral.core.modes import in_modes
from corral.core.network import Network
from corral.core.outputs import main_tensor, own_loss_of
from corral.core.randomness import RandomState
from corral.core.scoring import Criterion
from corral.core.trees import Tree, map_tensors, stack, tensors
from corral.errors import CorralError

_LABEL_KEYS = ("labels", "label")
_SHIFTED_KEY = "shift_labels"  # from collators that pack several sequences into a row
_TRIAL_ROWS = 8
_TRIAL_LABELS = 512  # fewer rows are tried if they hold more, as a language model's logits are large


class _Convention(NamedTuple):
    """How a model scores its labels."""

    loss: str
    shifts: bool = False
    class_axis: int | None = None

    def as_spec(self) -> LossSpec:
        return CrossEntropy(self.class_axis) if self.class_axis else self.loss


_conventions: WeakKeyDictionary[nn.Module, _Convention] = WeakKeyDictionary()


def split_batch(model: nn.Module, batch: Mapping[str, Any]) -> tuple[Tree, Tree]:
    """The ``x`` and ``y`` for ``objective(x, y)`` that a dict with ``"labels"`` stands for.

    Labels are shifted if ``model`` shifts them, as a causal language model does. They stay in ``x``
    too where the model cannot run without them. ``y`` is ``None`` for a model whose own loss reads
    other entries, such as ``"start_positions"``.
    """
    convention, head = _convention(model, batch), _head(model)
    x, y = _without_labels(batch)
    if y is not None and (convention.loss == "model" or _needs_labels(head)):
        x["labels"] = y
    if convention.shifts and isinstance(y, Tensor):
        y = x.get(_SHIFTED_KEY, _shifted(y))
    if len(x) == 1 and not _takes(head, *x):  # timm calls its images "x"
        return next(iter(x.values())), y
    return x, y


def own_loss(model: nn.Module, batch: Mapping[str, Any]) -> LossSpec:
    """The loss that gives ``model(**batch).loss`` on ``split_batch(model, batch)``.

    It is a named loss where one matches, so that every regularizer works, and otherwise ``"model"``.
    A model that computes no loss gets cross-entropy.
    """
    return _convention(model, batch).as_spec()


def count_labels(y: Tree, weight: Tensor | None = None) -> Tensor:
    """How many targets are present, each counted by its example's weight. With no ``y``, 1."""
    counts = []
    for labels in tensors(y):
        present = ~labels.isnan() & (labels.float() != IGNORED_LABEL)
        counts.append((present if weight is None else present * per_member(weight, present)).sum())
    return torch.stack(counts).sum() if counts else torch.ones(())


def refuse_copying(x: Tree, y: Tree) -> None:
    """Refuse targets that are a causal language model's own input, padding aside."""
    inputs = x.get("input_ids") if isinstance(x, Mapping) else next(tensors(x), None)
    if not _repeats(y, inputs):
        return
    # A sequence of one repeated token is its own shift.
    if not _repeats(y[..., :-1], inputs[..., 1:]) and (y != IGNORED_LABEL).any():  # type: ignore[index]
        raise CorralError(
            "y must be the next token at each position, but it equals this causal model's input_ids, which "
            "would teach it to copy. Pass y shifted one place to the left with −100 last or, if the model "
            "takes labels=, call objective(batch) with the labels in the batch."
        )


def holds_causal_model(model: nn.Module) -> bool:
    """Whether ``model`` is a decoder-only language model, or wraps one."""
    return not _is_encoder_decoder(_head(model)) and any(map(_is_causal, model.modules()))


def _convention(model: nn.Module, batch: Mapping[str, Any]) -> _Convention:
    if not isinstance(batch, Mapping):
        raise CorralError(
            f"A batch without y must be a dict that holds 'labels', but got {type(batch).__name__}. "
            f"Pass the inputs and the targets as x and y."
        )
    if model not in _conventions:
        _conventions[model] = _find_convention(model, batch)
    convention = _conventions[model]
    if convention.loss != "model" and _without_labels(batch)[1] is None:
        raise _no_labels(batch)
    return convention


def _find_convention(model: nn.Module, batch: Mapping[str, Any]) -> _Convention:
    head = _head(model)
    causal, has_labels = _is_causal(head), _without_labels(batch)[1] is not None
    if isinstance(model, Population) or (has_labels and not _takes(head, "labels")):
        return _Convention("cross_entropy", causal)
    x, y = _trial_batch(batch, next(model.parameters()).device)
    try:
        output = _run_aside(model, x if y is None else x | {"labels": y})
    except (TypeError, ValueError) as error:
        if y is None:  # the targets may be there under another name, which the model does not take
            raise _no_labels(batch) from error
        raise
    loss = own_loss_of(output)
    if loss is None and y is None:
        raise _no_labels(batch)
    if loss is None or not math.isfinite(expected := float(loss)):
        return _Convention("cross_entropy", causal)
    # Within rounding of each other, the likelier convention wins.
    rounding = 2 * torch.finfo(loss.dtype).eps * abs(expected)
    errors = {
        each: max(abs(value - expected), rounding) for each, value in _known_losses(output, x, y, causal)
    }
    if errors and min(errors.values()) <= max(rounding, 1e-5 * abs(expected)):
        return min(errors, key=errors.__getitem__)
    return _Convention("model", causal)


def _known_losses(
    output: Tree, x: dict[str, Any], y: Tree, causal: bool
) -> Iterator[tuple[_Convention, float]]:
    """Each convention that fits the shapes, the likeliest first, with the loss that it gives."""
    if not isinstance(y, Tensor):
        return
    shifts = (causal, not causal) if y.ndim > 1 and not y.is_floating_point() else (False,)
    candidates = [_Convention("cross_entropy", shift, axis) for shift in shifts for axis in (-1, 1)]
    others = [_Convention("mse"), _Convention("binary_cross_entropy")]
    candidates = others + candidates if y.is_floating_point() else candidates + others
    for each in candidates:
        target = x.get(_SHIFTED_KEY, _shifted(y)) if each.shifts else y
        try:
            losses = Criterion(each.as_spec())(stack([output]), [Labels(target[None])])
        except CorralError:
            continue
        logits = main_tensor(output)
        if logits.amin() < logits.amax():  # on constant logits, many other losses agree with these
            yield each, float(losses[""])


def _trial_batch(batch: Mapping[str, Any], device: torch.device) -> tuple[dict[str, Any], Tree]:
    """A few rows, as ``batch`` may be a whole data set. Their labels differ, so that class weights show."""
    x, y = _without_labels(batch)
    lengths = {len(each) if isinstance(each, Tensor) and each.ndim else 0 for each in batch.values()}
    if len(lengths) == 1 and (length := lengths.pop()):
        labels = torch.zeros(length, 1) if y is None else y.reshape(length, -1)
        count = min(length, _TRIAL_ROWS, max(2, _TRIAL_LABELS // labels.shape[1]))
        places = torch.linspace(0, length - 1, count, device=labels.device).round().long()
        rows = labels.float().sum(1).argsort()[places]
        x, y = map_tensors(lambda values: values[rows.to(values.device)], (x, y))
    return map_tensors(lambda values: values.to(device), (x, y))


@torch.no_grad()
def _run_aside(model: nn.Module, x: Tree) -> Tree:
    """A training pass, where losses may have extra terms, that leaves buffers and the random state alone."""
    network = Network(model)
    modes = {layer: not isinstance(layer, NormBase) for layer in model.modules()}
    with in_modes(modes), uncompiled(), RandomState(network.first_parameter().device).replayed():
        output = network.run(x, network.spare_buffers())
    torch.clear_autocast_cache()  # casts made without gradients must not be reused
    return output


def _without_labels(batch: Mapping[str, Any]) -> tuple[dict[str, Any], Tree]:
    x = dict(batch)
    key = next((key for key in _LABEL_KEYS if key in x), None)
    return x, None if key is None else x.pop(key)


def _shifted(labels: Tensor) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


def _repeats(y: Tree, inputs: Tensor | None) -> bool:
    if not isinstance(y, Tensor) or inputs is None or y.shape != inputs.shape or y.is_meta:
        return False
    return bool(((y == inputs) | (y == IGNORED_LABEL)).all())


def _head(model: nn.Module) -> nn.Module:
    """The module whose ``forward`` names the arguments, inside a population's, compile's or peft's."""
    model = without_compile_wrapper(model)
    if isinstance(model, Population):
        model = model.layers
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def _is_causal(module: nn.Module) -> bool:
    """Whether it declares itself a decoder-only language model, by its methods or its name."""
    if _is_encoder_decoder(module):
        return False
    can_generate = getattr(module, "can_generate", None)
    return bool(can_generate()) if callable(can_generate) else "CausalLM" in type(module).__name__


def _takes(head: nn.Module, name: str) -> bool:
    parameters = inspect.signature(head.forward).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _needs_labels(head: nn.Module) -> bool:
    """An encoder-decoder makes its decoder's input from them."""
    labels = inspect.signature(head.forward).parameters.get("labels")
    return labels is not None and (labels.default is labels.empty or _is_encoder_decoder(head))


def _is_encoder_decoder(head: nn.Module) -> bool:
    return bool(getattr(getattr(head, "config", None), "is_encoder_decoder", False))


def _no_labels(batch: Mapping[str, Any]) -> CorralError:
    return CorralError(
        f"A batch without y must hold 'labels', or what the model needs to return a loss of its own, but it "
        f"holds {list(batch)}. Add 'labels', or pass the targets as y."
    )
