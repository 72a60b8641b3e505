"""Telling whether a factory gives pretrained weights, and which."""

import gc
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.errors import CorralError
from corral.families.module import MakeModel, check_independent, new_model
from corral.families.template import Template

_VALUES_COMPARED = 4096
_LARGE_BYTES = 2**25
_MATRICES_TESTED = 8
_SIDE_TESTED = 256
_ABOVE_CHANCE = 1.15


def load_model(
    make_model: MakeModel, device: torch.device, pretrained: Any = None
) -> tuple[nn.Module, Template | None]:
    """A model and, if it is pretrained, its template. The factory is called twice, with different seeds."""
    if not (pretrained is None or isinstance(pretrained, bool)):
        raise CorralError(f"pretrained must be True, False, or None to find out, but got {pretrained!r}.")
    other = new_model(make_model, 1, device)
    others, large = _samples(other), _is_large(other)
    references = [weakref.ref(weight) for weight in other.parameters()]
    del other  # so that two are never in memory
    if large:
        gc.collect()
    model = new_model(make_model, 0, device)
    check_independent(nn.ParameterList(each for ref in references if (each := ref()) is not None), model)
    if pretrained is False:
        return model, None
    samples = _samples(model)
    constant = {name for name, values in samples.items() if (values == values[:1]).all()}
    differing = {name for name in samples if name not in others or not samples[name].equal(others[name])}
    differing |= dict(model.named_parameters()).keys() - samples.keys()  # those of lazy layers
    if pretrained is None and not _mostly_agree(model, set(samples) - constant, differing):
        return model, None
    template = Template(model, _new_parameters(model, constant, differing))
    if pretrained or differing or not template.tunable or not _looks_untrained(model):
        return model, template
    try:
        template()
    except CorralError:  # a search from scratch needs no copies
        return model, None
    return model, replace(template, looks_untrained=True)


def free_copies(model: nn.Module) -> None:
    """Hooks tie a discarded copy of ``model`` into cycles, which would hold its memory for long."""
    if _is_large(model):
        gc.collect()


def _is_large(model: nn.Module) -> bool:
    return sum(each.nbytes for each in _weights(model).values()) > _LARGE_BYTES


def _weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if not nn.parameter.is_lazy(each)}


def _samples(model: nn.Module) -> dict[str, Tensor]:
    """Values from all over each parameter, the last among them, since tokens are added at the end."""
    samples = {}
    for name, weight in _weights(model).items():
        values = weight.detach().reshape(-1)
        samples[name] = torch.cat([values[:: len(values) // _VALUES_COMPARED + 1], values[-1:]]).cpu()
    return samples


def _mostly_agree(model: nn.Module, varied: set[str], differing: set[str]) -> bool:
    """Embedding tables do not count: a new network over pretrained word vectors trains from scratch."""
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    sizes = {name: each.numel() for name, each in _weights(model).items() if id(each) not in tables}
    agreeing = sum(sizes.get(name, 0) for name in varied - differing)
    return agreeing > sum(sizes.get(name, 0) for name in differing)


def _new_parameters(model: nn.Module, constant: set[str], differing: set[str]) -> frozenset[str]:
    """A constant matrix is new, as LoRA's second is. A constant vector is new if its layer is."""
    weights = dict(model.named_parameters())
    if hasattr(model, "peft_config"):
        return frozenset(name for name, weight in weights.items() if weight.requires_grad)
    new = differing | {name for name in constant if weights[name].ndim > 1}
    layers = {name.rpartition(".")[0] for name in new}
    return frozenset(new | {name for name in constant if name.rpartition(".")[0] in layers})


def _looks_untrained(model: nn.Module) -> bool:
    """Independent draws give an m × n matrix a largest singular value near σ(√m + √n). Training raises it."""
    matrices = [each.detach().flatten(1) for each in model.parameters() if each.ndim > 1]
    matrices = [each for each in matrices if each.is_floating_point()]
    ratios = []
    for matrix in matrices[:: len(matrices) // _MATRICES_TESTED + 1]:
        block = matrix[:_SIDE_TESTED, :_SIDE_TESTED].cpu().double().nan_to_num()
        block = block - block.mean()
        if chance := float(block.square().mean().sqrt()) * sum(side**0.5 for side in block.shape):
            ratios.append(float(torch.linalg.matrix_norm(block, 2)) / chance)
    return not ratios or bool(np.median(ratios) < _ABOVE_CHANCE)
