"""One training call of an objective: batch, weights, forward pass, data loss, added terms."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial

from torch import Tensor

from corral.core.batch import Batch, Labels
from corral.core.bound import Bound
from corral.core.passes import Edit, Passes
from corral.core.randomness import RandomState
from corral.core.regularizer import Kind
from corral.core.scoring import Criterion, Score
from corral.core.selectors import WeightSite
from corral.core.trees import Tree
from corral.core.view import View
from corral.errors import CorralError


class Call:
    """Holds what one call computes, for loss terms to read through a ``View``."""

    def __init__(
        self,
        parts: Mapping[Kind, Sequence[Bound]],
        passes: Passes,
        criterion: Criterion,
        seeds: Sequence[int] | None,
        number: int,
    ) -> None:
        self.parts, self.passes, self.criterion = parts, passes, criterion
        self.seeds, self.number = seeds, number
        self.fresh_passes = 0

    def run(self, batch: Batch, unlabelled: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """Each member's loss to differentiate, and what each term added to the data loss."""
        for bound in self.parts[Kind.BATCH]:
            batch = bound.part.transform(batch, bound.strength, bound.noise(self.seeds, self.number))
        self.batch, self.unlabelled = batch, unlabelled
        self.perturbed = self._perturb_weights()

        terms = self.parts[Kind.LOSS_TERM]
        self.activations: dict[Bound, list[Tensor]] = {bound: [] for bound in terms}
        recorders = {bound: partial(_record, self.activations[bound]) for bound in terms}
        self.random_state = RandomState(terms[0].strength.device) if terms else None
        self.output = self._pass(batch.x, self.perturbed, recorders, number=0)
        self.task_losses = self.score(self.output, batch.labels)
        self.data_loss = sum_of(list(self.task_losses.values()))

        self.data_share = 1 - sum(bound.part.replaces for bound in terms)
        values = {bound: bound.part.term(View(self, bound), bound.strength) for bound in terms}
        # With no share left, leaving the data loss out saves its backward pass.
        kept = [self.data_loss if self.data_share == 1 else self.data_share * self.data_loss]
        total = sum_of([*(kept if self.data_share else []), *values.values()])
        added = {bound.name: value.detach() for bound, value in values.items()}
        for bound in terms:
            if bound.part.replaces:
                added[bound.name] = added[bound.name] - bound.part.replaces * self.data_loss.detach()
        return total, added

    def score(self, output: Tree, labels: Sequence[Labels]) -> dict[str, Tensor]:
        """Each task's data loss, with the recipe's target transforms."""
        transforms = self.parts[Kind.TARGETS]
        if not transforms:
            return self.criterion(output, labels)
        unused = dict.fromkeys(transforms)
        noises = [bound.noise(self.seeds, self.number) for bound in transforms]

        def rescore(score: Score) -> Score:
            for bound, noise in zip(transforms, noises, strict=True):
                if (changed := bound.part.rescore(score, bound.strength, noise)) is not None:
                    score = changed
                    unused.pop(bound, None)
            return score

        losses = self.criterion(output, labels, rescore)
        for bound in unused:
            raise CorralError(
                f"{bound.part!r} needs class labels, but the loss has none. Remove it, or use "
                f"'cross_entropy', 'binary_cross_entropy' or a callable on class indices."
            )
        return losses

    def extra_pass(
        self, x: Tree, weights: Mapping[WeightSite, Tensor], edits: Mapping[Bound, Edit], fresh: bool
    ) -> Tree:
        """Another pass, which leaves the buffers alone and, unless ``fresh``, repeats the first's masks."""
        self.fresh_passes += fresh
        buffers = {name: values.clone() for name, values in self.passes.network.layers.named_buffers()}
        with nullcontext() if fresh or self.random_state is None else self.random_state.replayed():
            return self._pass(x, self.perturbed | dict(weights), edits, self.fresh_passes * fresh, buffers)

    def _pass(
        self,
        x: Tree,
        weights: Mapping[WeightSite, Tensor],
        edits: Mapping[Bound, Edit],
        number: int,
        buffers: Mapping[str, Tensor] | None = None,
    ) -> Tree:
        substitutes = {site.name: site.without_members(values) for site, values in weights.items()}
        noises = {
            bound: bound.noise(self.seeds, self.number, number) for bound in self.parts[Kind.ACTIVATIONS]
        }
        return self.passes.run(x, substitutes | dict(buffers or {}), noises, edits)

    def _perturb_weights(self) -> dict[WeightSite, Tensor]:
        perturbed: dict[WeightSite, Tensor] = {}
        for bound in self.parts[Kind.WEIGHTS]:
            noise = bound.noise(self.seeds, self.number)
            for site, weight in bound.weights().items():
                perturbed[site] = bound.part.perturb(perturbed.get(site, weight), bound.strength, noise)
        return perturbed


def sum_of(values: Sequence[Tensor]) -> Tensor:
    return sum(values[1:], values[0])


def _record(seen: list[Tensor], activation: Tensor) -> Tensor:
    seen.append(activation)
    return activation
