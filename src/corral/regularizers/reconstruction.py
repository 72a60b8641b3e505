"""An autoencoder that shares the model's encoder, or stays close to it (sections 7.6 and 7.9)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.core import Batch, LossTerm, Population, View, WeightSite, member_sum
from corral.core.precision import widen
from corral.core.selectors import ActivationSite, Selector, select_activations, select_weights
from corral.core.trees import Tree
from corral.errors import CorralError
from corral.regularizers.decay import half_squares
from corral.regularizers.inputs import float_inputs
from corral.regularizers.unlabelled import Transforms, as_tuple, check_transforms


@dataclass(frozen=True)
class Reconstruction(LossTerm):
    """Adds β‖x − decoder(code)‖², as a mean over the labelled and the unlabelled inputs together.

    The decoder is ``objective.state["Reconstruction"].decoder``, and ``attach`` has the optimizer train it.

    Args:
        on: The layer or block whose output is the code.
        decoder: The widths of a perceptron, from the code's size to the input's. Or a module from a
            batch of codes to one of inputs, which is trained in place.
        corrupt: Batch transforms that the decoder must undo: a denoising autoencoder.
        tie: Give the autoencoder its own copy w′ of the weights in ``on=``, and add tie·‖w − w′‖².
            By default they are one and the same. Biases and norm gains stay shared.

    Lasserre et al., "Principled hybrids of generative and discriminative models", 2006.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> objective = corral.Objective(model, corral.Reconstruction(0.1, on="1", decoder=(16, 8)))
        >>> loss = objective(torch.randn(4, 8), torch.randint(3, (4,)), unlabelled=torch.randn(32, 8))
    """

    on: Selector = field(default=None, kw_only=True)
    decoder: Sequence[int] | nn.Module = field(default=(), kw_only=True)
    corrupt: Transforms = field(default=(), kw_only=True)
    tie: float | None = field(default=None, kw_only=True)

    rank = 35
    reads_unlabelled = True

    @property
    def swaps_weights(self) -> bool:  # type: ignore[override]
        return self.tie is not None

    def check(self) -> None:
        widths = self.decoder if isinstance(self.decoder, tuple) else ()
        are_widths = len(widths) > 1 and all(isinstance(width, int) and width > 0 for width in widths)
        if self.on is None or not (are_widths or isinstance(self.decoder, nn.Module)):
            raise CorralError(
                f"Reconstruction needs the code's layer and a decoder, but got on={self.on!r} and "
                f"decoder={self.decoder!r}. Write Reconstruction(0.1, on='encoder', decoder=(32, 784))."
            )
        check_transforms(self, "corrupt", self.corrupt)
        if self.tie is not None:
            self.require_within("tie", "(0, inf)")

    def activation_sites(self, model: nn.Module) -> list[ActivationSite]:
        return select_activations(model, self.on, "output")

    def weight_sites(self, model: nn.Module, stacked: bool) -> list[WeightSite]:
        return [] if self.tie is None else select_weights(model, self.on, stacked)

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> nn.Module:
        decoder = self.decoder if isinstance(self.decoder, nn.Module) else _Perceptron(members, self.decoder)
        if (decoder.size if isinstance(decoder, Population) else 1) != members:
            raise CorralError(
                f"{self!r} needs a decoder for each of {members} member(s). Give its widths, or a Stack."
            )
        copies = nn.ParameterDict({site.key: widen(weight).clone() for site, weight in weights.items()})
        return nn.ModuleDict({"decoder": decoder, "encoder": copies})

    def term(self, view: View, strength: Tensor) -> Tensor:
        weights = view.weights
        copies = {site: view.state.encoder[site.key].to(weight.dtype) for site, weight in weights.items()}
        codes = self._encode(view, view.batch.x, copies) if copies or self.corrupt else view.activations
        errors = self._errors(view, view.batch.x, codes)
        if view.unlabelled is not None:
            others = self._errors(view, view.unlabelled, self._encode(view, view.unlabelled, copies))
            errors = torch.cat([errors, others], 1)
        value = strength * member_sum(errors) / errors.shape[1]
        if self.tie is None:
            return value
        distance = 2 * half_squares(weights[site] - copies[site] for site in copies)
        return value + self.tie * distance * (strength > 0)

    def _encode(self, view: View, x: Tree, weights: dict[WeightSite, Tensor]) -> list[Tensor]:
        corrupted = view.augment(Batch(x, ()), as_tuple(self.corrupt)).x
        return view.trace(corrupted, weights=weights, fresh=True)[1]

    def _errors(self, view: View, x: Tree, codes: list[Tensor]) -> Tensor:
        """``[K, B]``: each example's squared error."""
        target = torch.cat([each[..., None].flatten(2) for each in float_inputs(self, x)], 2).detach()
        decoder = view.state.decoder
        if len(codes) != 1:
            raise CorralError(f"{self!r} needs one code, but on= gave {len(codes)}. Name one layer.")
        code = widen(codes[0])
        if isinstance(self.decoder, tuple) and code.shape[2:].numel() != self.decoder[0]:
            raise self._mismatch(code, target)
        decoded = decoder(code) if isinstance(decoder, Population) else decoder(code[0])[None]
        if decoded.numel() != target.numel():
            raise self._mismatch(code, target)
        return (widen(decoded).reshape(target.shape) - target).square().sum(2)

    def _mismatch(self, code: Tensor, target: Tensor) -> CorralError:
        sizes = code.shape[2:].numel(), target.shape[2]
        return CorralError(
            f"The decoder must go from the code's {sizes[0]} numbers to the input's {sizes[1]}, but that of "
            f"{self!r} does not. Pass decoder={sizes}, with any hidden widths between."
        )


class _Perceptron(Population):
    """One for each member. All start alike, so a member trains as it would alone."""

    def __init__(self, members: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.size, self.weights, self.biases = members, nn.ParameterList(), nn.ParameterList()
        generator = torch.Generator().manual_seed(0)
        for inputs, outputs in pairwise(widths):
            weight = (torch.rand(inputs, outputs, generator=generator, device="cpu") * 2 - 1) / inputs**0.5
            self.weights.append(weight.repeat(members, 1, 1))
            self.biases.append(torch.zeros(members, 1, outputs, device="cpu"))

    def forward(self, code: Tensor) -> Tensor:
        hidden = code.reshape(*code.shape[:2], -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = torch.baddbmm(bias, F.silu(hidden) if depth else hidden, weight)
        return hidden
