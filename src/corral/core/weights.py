"""Reading and writing the weight that a layer uses, which need not be the parameter that it stores.

Weight norm and pruning compute it from parameters, and FSDP2 splits it among processes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from corral.core._torch import WeightNorm
from corral.core.kinds import Update
from corral.core.members import per_member
from corral.core.regularizer import Kind, Regularizer
from corral.core.selectors import WeightSite
from corral.core.sharding import gathered, is_sharded, overwrite
from corral.errors import CorralError

Substitutes = Mapping[WeightSite, Tensor]
"""Values ``[K, ...]`` that stand in for stored parameters."""


@dataclass(frozen=True)
class ComputedSite(WeightSite):
    """A weight that its layer computes from ``sources``, the first of which was selected."""

    sources: tuple[WeightSite, ...] = field(default=(), compare=False)

    @property
    def parameter(self) -> Tensor:
        return self.sources[0].parameter

    def compute(self, stored: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def invert(self, weight: Tensor, stored: Sequence[Tensor]) -> list[Tensor]:
        """Values of the sources, near those ``stored``, from which the layer would compute ``weight``."""
        raise NotImplementedError


class PrunedSite(ComputedSite):
    """w = mask · original."""

    def compute(self, stored: Sequence[Tensor]) -> Tensor:
        return stored[0] * self._mask()

    def invert(self, weight: Tensor, stored: Sequence[Tensor]) -> list[Tensor]:
        return [weight.where(self._mask() != 0, stored[0])]

    def _mask(self) -> Tensor:
        return self.with_members(getattr(self.layer, f"{self.attribute}_mask"))


class NormedSite(ComputedSite):
    """w = g · v / ‖v‖, with v and g as the sources."""

    def compute(self, stored: Sequence[Tensor]) -> Tensor:
        direction, gain = stored[0], per_member(stored[1], stored[0])
        return direction * (gain / _norm(direction, gain))

    def invert(self, weight: Tensor, stored: Sequence[Tensor]) -> list[Tensor]:
        # v keeps its length and g its sign, so that the optimizer's statistics still apply.
        direction, gain = stored[0], per_member(stored[1], stored[0])
        length = _norm(weight, gain).copysign(gain)
        turned = weight * (_norm(direction, gain) / length.where(length != 0, 1))
        return [turned.where(length != 0, direction), length.view_as(stored[1])]


class LazyWeights(Mapping[WeightSite, Tensor]):
    """Detached weights, read only when asked for, as gathering all of a sharded model's may not fit."""

    def __init__(self, sites: Sequence[WeightSite]) -> None:
        self._sites = sites

    def __getitem__(self, site: WeightSite) -> Tensor:
        return read_weight(site).detach()

    def __iter__(self) -> Iterator[WeightSite]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)


def read_weight(site: WeightSite, substitutes: Substitutes | None = None) -> Tensor:
    """``[K, ...]``: the weight that the layer uses. Of an ordinary parameter it is a view."""
    if isinstance(site, ComputedSite):
        return site.compute([read_weight(source, substitutes) for source in site.sources])
    if substitutes and site in substitutes:
        return substitutes[site]
    parameter = gathered(site.parameter)
    if _has_sparse_gradient(site) and torch.is_grad_enabled():
        parameter = _ConvertGradient.apply(parameter, lambda gradient: gradient.to_sparse(1))
    return site.with_members(parameter)


def as_stored(site: WeightSite, weight: Tensor, substitutes: Substitutes | None = None) -> Substitutes:
    """The values of stored parameters that make the layer use ``weight``."""
    if not isinstance(site, ComputedSite):
        return {site: weight}
    stored = [read_weight(source, substitutes) for source in site.sources]
    return dict(zip(site.sources, site.invert(weight, stored), strict=True))


def write_weight(site: WeightSite, weight: Tensor, read: Tensor) -> None:
    """Make the layer use ``weight``, which may be what ``read_weight`` gave, ``read``, changed in place."""
    if weight is not read or isinstance(site, ComputedSite) or is_sharded(site.parameter):
        for source, values in as_stored(site, weight).items():
            overwrite(source.parameter, source.without_members(values))


def by_name(substitutes: Substitutes) -> dict[str, Tensor]:
    """The substitutes as the model takes them."""
    named = {}
    for site, values in substitutes.items():
        named[site.name] = site.without_members(values)
        if _has_sparse_gradient(site):  # few operations can be differentiated for a sparse gradient
            named[site.name] = _ConvertGradient.apply(named[site.name], Tensor.to_dense)
    return named


def sites_of(part: Regularizer, model: nn.Module, stacked: bool) -> list[WeightSite]:
    """The part's weights. Where it is about their size or their values, those that the layers compute."""
    sites = part.weight_sites(model, stacked)
    shrinks = part.decays or isinstance(part, Update)
    if not shrinks and part.kind not in (Kind.WEIGHTS, Kind.PROJECTION):
        return sites
    sites = [_computed(site, model) or site for site in sites]
    if not part.is_off:
        for site in sites:
            _check_site(part, site)
    gains = {site.sources[1] for site in sites if isinstance(site, NormedSite)}
    return [site for site in sites if site not in gains]


def _computed(site: WeightSite, model: nn.Module) -> ComputedSite | None:
    def sibling(attribute: str) -> WeightSite:
        return replace(site, name=site.name.removesuffix(site.attribute) + attribute, attribute=attribute)

    layer = site.layer
    if isinstance(layer, ParametrizationList):
        if site.attribute != "original1" or len(layer) != 1 or not isinstance(layer[0], WeightNorm):
            return None
        *path, _, attribute, _ = site.name.split(".")
        owner = model.get_submodule(".".join(path))
        return NormedSite(site.name, owner, attribute, site.stacked, sources=(site, sibling("original0")))
    attribute, _, suffix = site.attribute.rpartition("_")
    if attribute not in vars(layer):  # where torch's older wrappers put the weight that they compute
        return None
    if suffix == "v" and hasattr(layer, f"{attribute}_g"):
        return NormedSite(
            site.name, layer, attribute, site.stacked, sources=(site, sibling(f"{attribute}_g"))
        )
    if suffix == "orig" and hasattr(layer, f"{attribute}_mask"):
        return PrunedSite(site.name, layer, attribute, site.stacked, sources=(site,))
    return None


def _check_site(part: Any, site: WeightSite) -> None:
    """Refuse a part whose promise about the layer's weight would not hold."""
    is_proximal = part.kind is Kind.UPDATE and part.needs_step_size
    if isinstance(site, NormedSite):
        if is_proximal:
            raise CorralError(
                f"{part!r} needs the optimizer's step on each weight, but {site.name} is weight-normed. "
                f"Pass proximal=False, or leave it out with on=."
            )
        if not isinstance(getattr(part, "anchor", None), str | None):
            raise CorralError(
                f"{type(part).__name__} cannot read the weight-normed {site.name} from another model. "
                f"Use anchor='initial', or leave it out with on=."
            )
    is_opaque = isinstance(site.layer, ParametrizationList) and site.attribute != "original0"
    is_opaque |= site.attribute.endswith("_orig") and site.attribute.removesuffix("_orig") in vars(site.layer)
    if is_opaque and (is_proximal or part.kind is Kind.PROJECTION):
        raise CorralError(
            f"{part!r} sets the weights that a layer uses, but the layer computes its own from {site.name}, "
            f"as spectral norm does. Leave it out with on=."
        )


def _norm(values: Tensor, gain: Tensor) -> Tensor:
    axes = [axis for axis in range(1, values.ndim) if gain.shape[axis] == 1]
    return torch.linalg.vector_norm(values, dim=axes, keepdim=True) if axes else values.abs()


def _has_sparse_gradient(site: WeightSite) -> bool:
    return isinstance(site.layer, nn.Embedding | nn.EmbeddingBag) and site.layer.sparse


class _ConvertGradient(torch.autograd.Function):
    """The identity, with the gradient converted to another layout on the way back."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, convert: Any) -> Tensor:
        ctx.convert = convert
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.convert(gradient), None
