"""What ``on=`` means: which weights and which activations a regularizer acts on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

from torch import Tensor, nn

from corral.core._torch import NormBase
from corral.core.printing import as_code
from corral.errors import CorralError

_OneSelector: TypeAlias = type[nn.Module] | nn.Module | str
Selector: TypeAlias = _OneSelector | Sequence[_OneSelector] | None
Side: TypeAlias = Literal["input", "output"]

_NORMS = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class WeightSite:
    """One selected parameter. Its methods take values with the member axis, ``[K, ...]``.

    A tied weight goes by its first name, so two sites of one parameter are equal.
    """

    name: str
    layer: nn.Module = field(compare=False)
    attribute: str = field(compare=False)
    stacked: bool = field(compare=False)

    @property
    def parameter(self) -> Tensor:
        """The parameter as the model holds it; looked up anew, as loading may replace it."""
        return getattr(self.layer, self.attribute)

    @property
    def key(self) -> str:
        """Its name in a form that a module accepts for a buffer."""
        return self.name.replace(".", "/")

    def with_members(self, values: Tensor) -> Tensor:
        """View a tensor shaped like the parameter as ``[K, ...]``."""
        return values if self.stacked else values.unsqueeze(0)

    def without_members(self, values: Tensor) -> Tensor:
        """The inverse of ``with_members``."""
        return values if self.stacked else values.squeeze(0)

    @property
    def exempt(self) -> bool:
        """Biases, norm gains and other vectors are left alone unless they are asked for."""
        is_vector = self.parameter.ndim - self.stacked < 2
        is_gain = isinstance(self.layer, _NORMS) or self.attribute in ("weight_g", "original0")
        return is_vector or is_gain or "bias" in self.attribute

    def sum_per_unit(self, values: Tensor) -> Tensor:
        """Sum over each unit's incoming weights. The result broadcasts against ``values``."""
        return self._sum_per(values, first_axis=not self._inputs_first)

    def sum_per_input(self, values: Tensor) -> Tensor:
        """Sum over the weights that read each input feature. The result broadcasts likewise."""
        return self._sum_per(values, first_axis=self._inputs_first)

    def unit_rows(self, values: Tensor) -> Tensor:
        """``[K, units, inputs]``: the weight as a matrix."""
        values = values.transpose(1, 2) if self._inputs_first and values.ndim > 2 else values
        return values.reshape(len(values), values.shape[1] if values.ndim > 1 else 1, -1)

    def from_unit_rows(self, matrices: Tensor, like: Tensor) -> Tensor:
        """The inverse of ``unit_rows``."""
        if self._inputs_first and like.ndim > 2:
            return matrices.reshape(like.transpose(1, 2).shape).transpose(1, 2)
        return matrices.reshape(like.shape)

    @property
    def _inputs_first(self) -> bool:
        return getattr(self.layer, "transposed", False) is True or _is_transposed_linear(self.layer)

    def _sum_per(self, values: Tensor, first_axis: bool) -> Tensor:
        if values.ndim < 3:
            return values
        if first_axis:
            return values.sum(tuple(range(2, values.ndim)), keepdim=True)
        groups = getattr(self.layer, "groups", 1)
        if groups == 1:
            return values.sum((1, *range(3, values.ndim)), keepdim=True)
        # Along the second axis, each group of a convolution has channels of its own.
        grouped = values.unflatten(1, (groups, -1))
        sums = grouped.sum((2, *range(4, grouped.ndim)))
        sums = sums.view(*sums.shape, *[1] * (values.ndim - 3))
        return sums.repeat_interleave(grouped.shape[2], 1)


@dataclass(frozen=True)
class ActivationSite:
    """The input or the output of one selected layer."""

    name: str = field(compare=False)
    layer: nn.Module
    side: Side

    def __str__(self) -> str:
        return f"{self.side} of {self.name or 'the model'}"


def select_weights(model: nn.Module, on: Selector, stacked: bool, frozen: bool = False) -> list[WeightSite]:
    """The weights that ``on`` names, a tied one only once. Only trainable ones, unless ``frozen``."""
    sites = [
        WeightSite(f"{path}.{attribute}".lstrip("."), layer, attribute, stacked)
        for path, layer in model.named_modules(remove_duplicate=False)
        for attribute, parameter in layer.named_parameters(recurse=False)
        if parameter.requires_grad or frozen
    ]
    undecayed = _named_by_no_weight_decay(model)
    usual = {id(site) for site in sites if not site.exempt and id(site.parameter) not in undecayed}
    chosen: dict[int, WeightSite] = {}
    for selector in _each(on):
        if selector is None:
            matches = [site for site in sites if id(site) in usual]
        else:
            layers = {inner for layer in _match_layers(model, selector).values() for inner in layer.modules()}
            named = [
                site
                for site in sites
                if site.layer in layers or (isinstance(selector, str) and fnmatchcase(site.name, selector))
            ]
            matches = [site for site in named if id(site) in usual] or named
        if not matches:
            raise _no_match(selector, "trainable weight", [site.name for site in sites])
        for site in matches:
            chosen.setdefault(id(site.parameter), site)
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [replace(site, name=first_names[key]) for key, site in chosen.items()]


def trainable_weights(model: nn.Module, stacked: bool) -> list[WeightSite]:
    """Every parameter that training changes, biases and gains too."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return [_site_named(model, name, stacked) for name in names]


def running_statistics(model: nn.Module, stacked: bool) -> list[WeightSite]:
    """Batch norm's means and variances, which training changes too."""
    sites = (_site_named(model, name, stacked) for name, _ in model.named_buffers())
    return [site for site in sites if site.attribute in ("running_mean", "running_var")]


def select_activations(model: nn.Module, on: Selector, side: Side) -> list[ActivationSite]:
    """The inputs or outputs of the layers that ``on`` names."""
    # Attention reads its output projection's weight without calling that layer.
    uncalled = {layer.out_proj for layer in model.modules() if isinstance(layer, nn.MultiheadAttention)}
    chosen: dict[Any, str] = {}
    for selector in _each(on):
        matches = {
            layer: name for name, layer in _match_layers(model, selector).items() if layer not in uncalled
        }
        if not matches:
            raise _no_match(
                selector, "layer that is called", [name for name, _ in model.named_modules() if name]
            )
        chosen |= matches
    return [ActivationSite(name, layer, side) for layer, name in chosen.items()]


def dense_layers(model: nn.Module) -> dict[nn.Module, str]:
    """The linear and attention layers, with their names. A layer and its adapter count as one."""
    found: dict[nn.Module, str] = {}
    inner: set[nn.Module] = set()
    for name, layer in model.named_modules():
        if layer not in inner and (_is_dense(layer) or _is_adapted(layer)):
            found[layer] = name
            inner.update(layer.modules())
    return found


def dense_inputs(model: nn.Module) -> list[ActivationSite]:
    """The inputs of the linear layers."""
    return [
        ActivationSite(name, layer, "input")
        for layer, name in dense_layers(model).items()
        if not isinstance(layer, nn.MultiheadAttention)
    ]


def name_modules(model: nn.Module, on: Any) -> Any:
    """``on`` with each module of ``model`` replaced by its qualified name."""
    names: dict[Any, Any] = {layer: name for name, layer in model.named_modules()}
    if isinstance(on, tuple):
        return tuple(names.get(item, item) for item in on)
    return names.get(on, on) if isinstance(on, nn.Module) else on


def _site_named(model: nn.Module, name: str, stacked: bool) -> WeightSite:
    path, _, attribute = name.rpartition(".")
    return WeightSite(name, model.get_submodule(path), attribute, stacked)


def _is_transposed_linear(layer: nn.Module) -> bool:
    """Hugging Face's Conv1D is a Linear that stores the transpose."""
    return any(base.__name__ == "Conv1D" for base in type(layer).__mro__)


def _is_dense(layer: object) -> bool:
    return isinstance(layer, nn.Module) and (
        isinstance(layer, nn.Linear | nn.MultiheadAttention) or _is_transposed_linear(layer)
    )


def _is_adapted(layer: nn.Module) -> bool:
    """Whether it is peft's wrapper of a dense layer, or holds a frozen one and a low-rank change to it."""
    if _is_dense(getattr(layer, "base_layer", None)):
        return True
    if isinstance(layer, nn.Sequential) or not any(map(_is_dense, layer.children())):
        return False
    axes = max(weight.ndim for weight in layer.parameters())  # one more in a population
    matrices = [weight for weight in layer.parameters() if weight.ndim == axes]
    frozen = [sorted(weight.shape[-2:]) for weight in matrices if not weight.requires_grad]
    factors = sorted(sorted(weight.shape[-2:]) for weight in matrices if weight.requires_grad)
    if len(frozen) != 1 or len(factors) != 2:
        return False
    rank = factors[0][0]
    return factors == [[rank, side] for side in frozen[0]]


def _named_by_no_weight_decay(model: nn.Module) -> set[int]:
    """The ids of the parameters that the model, or a part of it, exempts as timm's models do."""
    found = set()
    for layer in model.modules():
        if callable(getattr(layer, "no_weight_decay", None)):
            patterns = list(layer.no_weight_decay())  # type: ignore[operator]
            for name, parameter in layer.named_parameters(remove_duplicate=False):
                if any(fnmatchcase(name, each) or name.startswith(f"{each}.") for each in patterns):
                    found.add(id(parameter))
    return found


def _each(on: Any) -> Sequence[Any]:
    return on if isinstance(on, tuple | list) and on else [on]


def _match_layers(model: nn.Module, selector: object) -> dict[str, nn.Module]:
    layers: list[tuple[str, Any]] = list(model.named_modules(remove_duplicate=False))
    if isinstance(selector, type):
        return {name: layer for name, layer in layers if issubclass(type(layer), selector)}
    if isinstance(selector, nn.Module):
        return {name: layer for name, layer in layers if layer is selector}
    if isinstance(selector, str):
        # The model itself has the empty name, which "*" should not match.
        return {
            name: layer for name, layer in layers if fnmatchcase(name, selector) and (name or not selector)
        }
    raise CorralError(f"on= takes a module type, a module, a glob or a tuple of these, but got {selector!r}.")


def _no_match(selector: object, wanted: str, names: list[str]) -> CorralError:
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return CorralError(f"on={as_code(selector)} matches no {wanted}. Choose from: {listed or 'nothing'}.")
