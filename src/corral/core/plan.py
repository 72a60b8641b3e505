"""A recipe bound to a model: which parts act, in what order, and what they need of a call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from corral.core.backends import plain_attention, plain_recurrence, uncompiled
from corral.core.bound import bind
from corral.core.network import Network
from corral.core.passes import Passes
from corral.core.recipe import Recipe
from corral.core.regularizer import Kind
from corral.core.scoring import Criterion


class Plan:
    """Everything about a call that does not change from one batch to the next.

    Attributes:
        bound: The parts that act, in running order; ``parts`` has them by kind.
        data_share: The data loss's factor, once terms have replaced their shares of it.
        scheduled_at: The step at which the schedules were last read.
        copies: Whether the model may overwrite an activation that a term reads.
    """

    def __init__(
        self, recipe: Recipe, network: Network, criterion: Criterion, seeds: Sequence[int] | None
    ) -> None:
        self.network, self.criterion = network, criterion
        self.bound = bind(Recipe(*(part.for_tasks(list(criterion.tasks)) for part in recipe)), network, seeds)
        self.parts = {kind: [bound for bound in self.bound if bound.kind is kind] for kind in Kind}
        self.passes = Passes(network, self.bound)
        self.acts_in_calls = any(bound.kind < Kind.UPDATE for bound in self.bound)
        self.reads_unlabelled = recipe.reads_unlabelled
        self.has_noise = any(part.kind in (Kind.WEIGHTS, Kind.ACTIVATIONS) for part in recipe)
        self.scheduled = [bound for bound in self.bound if bound.scheduled]

        terms = self.parts[Kind.LOSS_TERM]
        self.data_share = 1 - sum(bound.part.replaces for bound in terms)
        self.differentiates_inputs = any(bound.part.differentiates_inputs for bound in terms)
        self.terms_differentiate = any(bound.part.takes_gradients for bound in terms)
        self.second_order = any(bound.part.second_order for bound in terms)
        self.eager_parts = [bound.part for bound in terms if bound.part.second_order or bound.part.eager]
        self.needs_first_graph = self.data_share != 0 or any(bound.part.reads_graph for bound in terms)
        self.special_passes = bool(self.eager_parts) or not self.needs_first_graph
        self.copies = any(bound.activation_sites for bound in terms)

        self._placement: tuple[torch.device, torch.dtype] | None = None
        self.scheduled_at = 0

    def set_strengths(self, steps: int, followers: Sequence[nn.Module | None]) -> None:
        """Read the schedules, and keep strengths and ``followers`` on the model's device and precision."""
        like = self.network.first_parameter()
        placement = (like.device, like.dtype)
        if placement != self._placement:
            for follower in filter(None, followers):
                follower.to(like.device, torch.promote_types(like.dtype, torch.float32))
            stale = self.bound
        elif steps != self.scheduled_at:
            stale = self.scheduled
        else:
            return
        for bound in stale:
            bound.set_strength(steps, like)
        self._placement, self.scheduled_at = placement, steps

    @contextmanager
    def backends(self) -> Iterator[None]:
        """The kernels that ``eager_parts`` need."""
        with uncompiled():
            if self.second_order:
                with plain_attention(), plain_recurrence(self.network.layers):
                    yield
            else:
                yield

    def describe(self) -> list[str]:
        """A line for each part, with its sites."""
        lines = []
        for bound in self.bound:
            names = bound.site_names()
            if not self.passes.sites_settled and any(site.side == "input" for site in bound.activation_sites):
                first = self.network.first_layer()
                names = [str(site) for site in bound.activation_sites if site.layer is not first]
                names[-1] += " (a guess, until the first call)"
            lines.append(repr(bound.part) + (f": {', '.join(names)}" if names else ""))
        return lines
