"""One training call of an objective: batch, weights, forward pass, data loss, added terms."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from corral.core._torch import lazy_clone, write_count
from corral.core.batch import Batch, Labels
from corral.core.bound import BoundRegularizer
from corral.core.checkpointing import Edit, Edits
from corral.core.modes import evaluating
from corral.core.plan import Plan
from corral.core.randomness import RandomState
from corral.core.regularizer import Kind
from corral.core.scoring import Score
from corral.core.selectors import WeightSite
from corral.core.trees import Tree, map_features, tensors
from corral.core.view import View
from corral.core.weights import as_stored, by_name, read_weight
from corral.errors import CorralError


class Result(NamedTuple):
    """What a call computed: ``total`` is each member's loss to differentiate."""

    total: Tensor
    output: Tree
    data_loss: Tensor
    task_losses: dict[str, Tensor]
    terms: dict[str, Tensor]


class Call:
    """Holds what one call computes, for loss terms to read through a ``View``.

    The first pass runs between ``begin`` and ``finish``, so that it alone can be compiled.
    """

    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.number, self.terms = plan, number, plan.parts[Kind.LOSS_TERM]
        self.activations: dict[BoundRegularizer, list[Tensor]] = {}
        self._random_states: dict[Kind, RandomState] = {}
        self._copies: list[tuple[Tensor, int]] = []

    def begin(self, batch: Batch, unlabelled: Tree = None) -> tuple[Tree, dict[str, Tensor], Edits]:
        """Transform the batch and perturb the weights. Returns the arguments of the first pass."""
        plan, self.original, labels = self.plan, batch.x, batch.labels
        for bound in plan.parts[Kind.BATCH]:
            batch = bound.part.transform(batch, bound.strength, bound.noise(self.number))
            if plan.criterion.reads_own_loss and not _same_tensors(batch.labels, labels):
                raise CorralError(
                    f"{bound.part!r} changes the labels, which a model's own loss cannot follow. Remove it, "
                    f"or name a loss, such as loss='cross_entropy'."
                )
        if plan.differentiates_inputs:
            batch = batch._replace(x=map_features(_tracked, batch.x))
        self.batch, self.unlabelled = batch, unlabelled
        self._mark(Kind.WEIGHTS)
        self.perturbed = self._perturb_weights({}, 0)
        self._mark(Kind.ACTIVATIONS)
        self.activations = {bound: [] for bound in self.terms if bound.activation_sites}
        recorders = {
            bound: partial(_record, seen, bound.part.differentiates, self._copies if plan.copies else None)
            for bound, seen in self.activations.items()
        }
        return batch.x, by_name(self.perturbed), self._edits(recorders, 0)

    def finish(self, output: Tree) -> Result:
        """Score the first pass's output and add the terms."""
        self.read(output)
        if not self.terms:
            return Result(self.data_loss, output, self.data_loss, self.task_losses, {})
        share = self.plan.data_share
        # With no share left, leaving the data loss out saves its backward pass.
        values = [self.data_loss if share == 1 else share * self.data_loss] if share else []
        added = {}
        for bound in self.terms:
            values.append(bound.part.term(View(self, bound), bound.strength))
            added[bound.name] = values[-1].detach()
            if added[bound.name].shape != bound.strength.shape:
                raise CorralError(
                    f"{bound.part!r} must give one value for each member, but gave shape "
                    f"{list(values[-1].shape)}. Reduce it with corral.member_sum or view.mean."
                )
            if bound.part.replaces:
                added[bound.name] = added[bound.name] - bound.part.replaces * self.data_loss.detach()
        return Result(sum_of(values), output, self.data_loss, self.task_losses, added)

    def read(self, output: Tree) -> None:
        """Take the first pass's output, and compute its data loss."""
        if self._copies and not self.plan.passes.checkpointed:  # there the model gets a further copy
            self.plan.copies = any(write_count(copy) != version for copy, version in self._copies)
        self.output = output
        self._mark(Kind.TARGETS)
        self.task_losses = self._score(output, self.batch.labels)
        self.data_loss = sum_of(list(self.task_losses.values()))

    def loss(self, output: Tree, labels: Sequence[Labels]) -> Tensor:
        """The data loss of another output, under the same noise on the labels."""
        with self._replayed(Kind.TARGETS):
            return sum_of(list(self._score(output, labels).values()))

    @cached_property
    def counts(self) -> dict[str, Tensor]:
        """How much each example or position counts in each task's data loss."""
        with torch.no_grad():
            return self.plan.criterion.counts(self.output, self.batch.labels)

    def extra_pass(
        self,
        x: Tree,
        weights: Mapping[WeightSite, Tensor],
        edits: Mapping[BoundRegularizer, Edit],
        number: int,
    ) -> Tree:
        """Another pass, which leaves the buffers alone. Number 0 repeats the first pass's masks."""
        fresh = number != 0
        perturbed = self.perturbed
        if weights or fresh:
            with nullcontext() if fresh else self._replayed(Kind.WEIGHTS):
                perturbed = self._perturb_weights(weights, number)
        substitutes = by_name(perturbed) | self.plan.network.spare_buffers()
        with nullcontext() if fresh else self._replayed(Kind.ACTIVATIONS):
            return self.plan.passes.run(x, substitutes, self._edits(edits, number))

    @torch.no_grad()
    def plain_pass(self, x: Tree, weights: Mapping[WeightSite, Tensor]) -> Tree:
        """A pass of the bare model in eval mode, without a graph."""
        passes = self.plan.passes
        with evaluating(self.plan.network.model):
            output = passes.run(x, by_name(weights), [None] * len(passes.parts))
        torch.clear_autocast_cache()  # casts made without gradients must not be reused
        return output

    def _mark(self, stage: Kind) -> None:
        """Remember the default generators as a stage starts, if a term may want to repeat it."""
        if self.terms and (stage is Kind.ACTIVATIONS or self.plan.parts[stage]):
            self._random_states[stage] = RandomState(self.terms[0].strength.device)

    def _replayed(self, stage: Kind) -> AbstractContextManager[None]:
        return self._random_states[stage].replayed() if stage in self._random_states else nullcontext()

    def _edits(self, of_terms: Mapping[BoundRegularizer, Edit], number: int) -> Edits:
        return [
            of_terms.get(bound)
            if bound.kind is Kind.LOSS_TERM
            else partial(bound.part.apply, strength=bound.strength, noise=bound.noise(self.number, number))
            for bound in self.plan.passes.parts
        ]

    def _perturb_weights(self, given: Mapping[WeightSite, Tensor], number: int) -> dict[WeightSite, Tensor]:
        perturbed = dict(given)
        for bound in self.plan.parts[Kind.WEIGHTS]:
            perturb = partial(
                bound.part.perturb, strength=bound.strength, noise=bound.noise(self.number, number)
            )
            for site in bound.weight_sites:
                weight = bound.part.change_weight(perturb, read_weight(site, perturbed), site, bound.state)
                perturbed.update(as_stored(site, weight, perturbed))
        return perturbed

    def _score(self, output: Tree, labels: Sequence[Labels]) -> dict[str, Tensor]:
        transforms = self.plan.parts[Kind.TARGETS]
        if not transforms:
            return self.plan.criterion(output, labels)
        unused = dict.fromkeys(transforms)
        noises = [bound.noise(self.number) for bound in transforms]

        def rescore(score: Score) -> Score:
            for bound, noise in zip(transforms, noises, strict=True):
                if (changed := bound.part.rescore(score, bound.strength, noise)) is not None:
                    score = changed
                    unused.pop(bound, None)
            return score

        losses = self.plan.criterion(output, labels, rescore)
        for bound in unused:
            raise CorralError(
                f"{bound.part!r} needs class labels, but the loss has none that it can use. Remove it, or "
                f"use 'cross_entropy' or 'binary_cross_entropy'."
            )
        return losses


def sum_of(values: Sequence[Tensor]) -> Tensor:
    return sum(values[1:], values[0])


def _same_tensors(first: Tree, second: Tree) -> bool:
    return list(map(id, tensors(first))) == list(map(id, tensors(second)))


def _tracked(values: Tensor) -> Tensor:
    return (
        values if values.requires_grad or not values.is_floating_point() else values.detach().requires_grad_()
    )


def _record(
    seen: list[Tensor], track: bool, copies: list[tuple[Tensor, int]] | None, value: Tensor
) -> Tensor:
    """Keep an activation. The model goes on with a copy if it may overwrite it, as an in-place ReLU does."""
    seen.append(_tracked(value) if track else value)
    if copies is None:
        return seen[-1]
    if torch.compiler.is_compiling():
        return seen[-1].clone()
    copy = lazy_clone(seen[-1])
    copies.append((copy, write_count(copy)))
    return copy
