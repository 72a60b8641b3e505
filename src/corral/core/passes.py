"""Running the model with a recipe's activation transforms switched on."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from corral.core._torch import is_compiled
from corral.core.backends import uncompiled
from corral.core.bound import BoundRegularizer
from corral.core.checkpointing import BlockRecorder, Edits, watching_blocks
from corral.core.hooks import Hooks, Listener
from corral.core.layout import Layout, may_be_transformer, rehearse_layout, tracing
from corral.core.network import Network
from corral.core.regularizer import Kind
from corral.core.selectors import ActivationSite
from corral.core.trees import Tree
from corral.errors import CorralError, CorralWarning


class Passes:
    """Owns the hooks. Each ``run`` is one forward pass.

    Attributes:
        sites_settled: Whether the first pass, which settles the sites, has run.
        checkpointed: Whether the latest pass with gradients met a checkpointed block.
    """

    def __init__(self, network: Network, parts: Sequence[BoundRegularizer]) -> None:
        self.network = network
        # Loss terms come first, so that they see an activation before the noise that is put on it.
        with_sites = (bound for bound in parts if bound.activation_sites)
        self.parts = sorted(with_sites, key=lambda bound: bound.part.kind is not Kind.LOSS_TERM)
        self._swapped = {
            site.layer: site.name.rpartition(".")[0]
            for bound in parts
            if bound.part.swaps_weights
            for site in bound.weight_sites
        }
        self._install_hooks()
        self.hooked = bool(self._swapped or self._sites)
        self.sites_settled = not self.hooked
        self.checkpointed = False
        self._of_terms = [bound.kind is Kind.LOSS_TERM for bound in self.parts]
        has_terms = any(bound.kind is Kind.LOSS_TERM for bound in parts)
        self._watches_blocks = (self.hooked or has_terms) and not network.stacked

    @property
    def compilable(self) -> bool:
        """Whether the next pass can do without the bookkeeping that a compiled graph cannot hold."""
        return self.sites_settled and not self.checkpointed

    def run(self, x: Tree, substitutes: Mapping[str, Tensor], edits: Edits) -> Tree:
        """Run the model, with ``substitutes`` in place of the tensors that they name."""
        if not self._watches_blocks or torch.compiler.is_compiling():
            return self._run(x, substitutes, edits)
        recorder = BlockRecorder(self.network, edits, self._of_terms, partial(self._rerun, substitutes))
        with watching_blocks(recorder):
            output = self._run(x, substitutes, edits)
        if torch.is_grad_enabled():
            self.checkpointed = recorder.saw_block
        if self.checkpointed:  # any other recomputation belongs to a pass of the bare model
            self.hooks.state.ran_last = False
        return output

    def _run(self, x: Tree, substitutes: Mapping[str, Tensor], edits: Edits) -> Tree:
        if not self.hooked:
            return self.network(x, substitutes)
        if not self.sites_settled:
            return self._first_pass(x, substitutes, edits)
        output = self._run_with(x, substitutes, partial(self._listen, edits))
        if self.parts and not self.hooks.state.heard and is_compiled(self.network.model):
            raise CorralError(
                "torch.compile is running a graph that it built before the objective's hooks were there, so "
                "the recipe would do nothing. Call torch.compiler.reset() after building the objective."
            )
        return output

    def _run_with(self, x: Tree, substitutes: Mapping[str, Tensor], listener: Listener) -> Tree:
        state = self.hooks.state
        state.listener, state.heard, state.ran_last = listener, False, True
        try:
            return self.network(x, substitutes)
        finally:
            state.listener = None

    def _rerun(self, substitutes: Mapping[str, Tensor], edits: Edits, block: Callable[[], Tree]) -> Tree:
        """Recompute one checkpointed block of an earlier pass."""
        state = self.hooks.state
        before, state.listener = state.listener, partial(self._listen, edits)
        try:
            # Batch norm's statistics have already taken this batch in.
            return self.network.holding({**self.network.spare_statistics(), **substitutes}, block)
        finally:
            state.listener = before

    def _listen(self, edits: Edits, site: int, activation: Tensor) -> Tensor:
        for part in self._parts_at[site]:
            if (edit := edits[part]) is not None:
                activation = self.network.across_members(edit, activation)
        return activation

    def _settle_default_sites(self, guessing: Sequence[BoundRegularizer], layout: Layout) -> None:
        """Replace the guesses, which are layers' inputs, by the sites that suit the model's layout."""
        for bound in guessing:
            traced = getattr(bound.part, "traced_sites", None)
            sites = traced(layout) if traced else bound.activation_sites
            if not sites:
                raise _does_nothing(bound)
            bound.activation_sites = sites
        self.hooks.remove()
        self._install_hooks()

    def _first_pass(self, x: Tree, substitutes: Mapping[str, Tensor], edits: Edits) -> Tree:
        """The first pass also settles the default sites, and refuses parts that never ran."""
        guessing = [bound for bound in self.parts if any(s.side == "input" for s in bound.activation_sites)]
        # A branch is known only once it has been added, which is too late for this pass. Other models are
        # traced as they run, so that their own hooks and state see no pass more than they expect.
        if guessing and may_be_transformer(self.network.layers):
            self._settle_default_sites(guessing, rehearse_layout(self.network, x))
            guessing = []
        reached: set[ActivationSite] = set()

        def listen(index: int, activation: Tensor) -> Tensor:
            site = self._sites[index]
            if tracer and site.side == "input" and tracer.reads_raw_input.get(site.layer):
                return activation
            reached.add(site)
            return self._listen(edits, index, activation)

        with uncompiled(), tracing(self.network) if guessing else nullcontext() as tracer:
            output = self._run_with(x, substitutes, listen)
        for bound in self.parts:
            if reached.isdisjoint(bound.activation_sites):
                raise _does_nothing(bound)
            silent = [str(site) for site in bound.activation_sites if site not in reached]
            if silent and bound.part.on is not None:
                warnings.warn(
                    f"{bound.part!r} has sites that the model did not reach: {silent}.",
                    CorralWarning,
                    stacklevel=2,
                )
        if tracer:
            self._settle_default_sites(guessing, tracer.layout())
            self.hooks.state.ran_last = True  # the new hooks answer for this pass's backward too
        self.sites_settled = True
        return output

    def _install_hooks(self) -> None:
        self._sites = list(dict.fromkeys(site for bound in self.parts for site in bound.activation_sites))
        self.hooks = Hooks(self._sites, ((name, layer) for layer, name in self._swapped.items()))
        chosen = [set(bound.activation_sites) for bound in self.parts]
        self._parts_at = [[part for part, own in enumerate(chosen) if site in own] for site in self._sites]


def _does_nothing(bound: BoundRegularizer) -> CorralError:
    return CorralError(
        f"{bound.part!r} would do nothing: of {bound.site_names()}, the model called none as a "
        f"hidden layer. Choose others with on=."
    )
