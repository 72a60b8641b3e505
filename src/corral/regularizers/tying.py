"""Weights that stay close, and weights that are one (section 7.9)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from corral.core import LossTerm, OnWeights, View, WeightSite
from corral.core._torch import parameter_table, set_parameter_table
from corral.core.selectors import Selector, name_modules, select_weights
from corral.errors import CorralError
from corral.regularizers.decay import half_squares


@dataclass(frozen=True)
class Tie(OnWeights, LossTerm):
    """Adds α‖w − w′‖², with no ½, between the weights in ``on=`` and those in ``to=``, paired in order.

    Gradients reach both sides, unless one is frozen.

    Args:
        to: A selector within the model, or another model.
        transposed: Compare with the transpose of each of its matrices.

    Lasserre et al., "Principled hybrids of generative and discriminative models", 2006.

    Example:
        >>> corral.Tie(0.1, on="encoder", to="decoder", transposed=True)
        corral.Tie(0.1, on='encoder', to='decoder', transposed=True)
    """

    to: Selector = None
    transposed: bool = False

    rank = 20

    def check(self) -> None:
        if self.to is None:
            raise CorralError(
                "Tie needs weights to tie to, but to= is missing. Give a layer or another model."
            )

    def weight_sites(self, model: nn.Module, stacked: bool) -> list[WeightSite]:
        """One side's weights, then their partners."""
        if isinstance(self.to, nn.Module) and self.to not in set(model.modules()):
            found = select_weights(self.to, None, stacked=False, frozen=True)
            partners = [replace(site, name=f"<other>.{site.name}") for site in found]
        else:
            partners = select_weights(model, self.to, stacked, frozen=True)
        taken = {id(site.parameter) for site in partners}
        own = [
            s for s in select_weights(model, self.on, stacked, frozen=True) if id(s.parameter) not in taken
        ]
        shapes, wanted = (
            [list(site.parameter.shape[site.stacked :]) for site in sites] for sites in (own, partners)
        )
        if self.transposed:
            wanted = [shape[::-1] if len(shape) == 2 else shape for shape in wanted]
        if shapes != wanted:
            raise CorralError(
                f"Tie pairs distinct weights of one shape, in order, but on= gives {shapes} and to= gives "
                f"{wanted}. Narrow the selectors, or pass transposed=True."
            )
        return own + partners

    def term(self, view: View, strength: Tensor) -> Tensor:
        weights = list(view.weights.values())
        pairs = zip(weights[: len(weights) // 2], weights[len(weights) // 2 :], strict=True)
        return (
            2
            * strength
            * half_squares(a - (b.mT if self.transposed and b.ndim == 3 else b) for a, b in pairs)
        )


def share(
    model: nn.Module, source: nn.Module | str, target: nn.Module | str, transposed: bool = False
) -> None:
    """Make ``target`` use ``source``'s weight, or its transpose. Call it before building the optimizer.

    The model keeps its class and its ``state_dict`` keys and shapes. The sharing survives copying,
    pickling, ``.to()`` and loading; a checkpoint in which the two differ is refused.

    Args:
        source: A layer of ``model``, its name, or the name of a parameter. So is ``target``.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
        >>> corral.share(model, "0", "2", transposed=True)
        >>> torch.equal(model[2].weight, model[0].weight.T)
        True
    """
    link = _Link(_parameter_name(model, source), _parameter_name(model, target), transposed)
    original, own = model.get_parameter(link.source), model.get_parameter(link.target)
    if (
        link.source == link.target
        or (transposed and original.ndim != 2)
        or link.view(original).shape != own.shape
    ):
        raise CorralError(
            f"share needs two weights of one shape, or two matrices if transposed, but {link.source} is "
            f"{list(original.shape)} and {link.target} is {list(own.shape)}. Check transposed={transposed}."
        )
    if transposed:
        layer, name = _owner(model, link.target)
        table = parameter_table(layer)
        del table[name]
        if not isinstance(table, _WithTransposes):
            table = _WithTransposes(table)
            set_parameter_table(layer, table)
        table.sources[name] = _owner(model, link.source)
        model.register_state_dict_post_hook(partial(_Link.add_to_state, link))
    link.tie(model)
    model.register_load_state_dict_pre_hook(link.check_state)
    model.register_load_state_dict_post_hook(link.tie)


@dataclass(frozen=True)
class _Link:
    """The hooks that keep one sharing through saving and loading."""

    source: str
    target: str
    transposed: bool

    def view(self, values: Tensor) -> Tensor:
        return values.mT if self.transposed else values

    def tie(self, model: nn.Module, *_: Any) -> None:
        if not self.transposed:  # loading with assign=True makes two parameters of one
            setattr(*_owner(model, self.target), model.get_parameter(self.source))

    def add_to_state(self, model: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
        state[prefix + self.target] = self.view(state[prefix + self.source]).contiguous()

    def check_state(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        source, target = prefix + self.source, prefix + self.target
        copy = state.pop(target, None)
        if copy is not None:
            original = self.view(state.setdefault(source, self.view(copy)))
            if original.shape != copy.shape or not original.allclose(copy, 0, 0, equal_nan=True):
                raise CorralError(
                    f"{target} shares {source}, but they differ in the checkpoint. Load it before calling "
                    f"share, or delete {target} from it."
                )
        if source in state and not self.transposed:
            state[target] = state[source]


class _WithTransposes(dict[str, Any]):
    """A layer's parameters, plus names that read another layer's, transposed.

    Lookups see those names and iteration does not, so the weight is always live yet optimized once.
    A parametrization would do as much, but changes the layer's class and keys and forbids pickling.
    """

    def __init__(self, *parameters: Any) -> None:
        super().__init__(*parameters)
        self.sources: dict[str, tuple[nn.Module, str]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self.sources or super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        if name in self.sources:
            layer, attribute = self.sources[name]
            return getattr(layer, attribute).mT
        return super().__getitem__(name)


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _parameter_name(model: nn.Module, choice: nn.Module | str) -> str:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    path = name_modules(model, choice)
    for name in (path, f"{path}.weight".lstrip(".")):
        if isinstance(name, str) and name in names:
            return name
    raise CorralError(
        f"share needs a layer of the model with a weight, but got {choice!r}. Choose from {names}."
    )
