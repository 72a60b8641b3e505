"""A model, a recipe and a loss, as one module to differentiate."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from corral.core.attachment import Attachment, check_optimizer, unwrap
from corral.core.averaging import RunningMean
from corral.core.batch import Batch, Labels
from corral.core.bound import bind
from corral.core.call import Call, sum_of
from corral.core.losses import LossSpec
from corral.core.network import Network
from corral.core.passes import Passes
from corral.core.recipe import Recipe
from corral.core.regularizer import Kind, Regularizer
from corral.core.scoring import Criterion
from corral.core.steps import Step, StepSource
from corral.core.trees import Tree, map_tensors
from corral.errors import CorralError

_CALLS_BEFORE_WARNING = 100


class Objective(nn.Module):
    """Applies a recipe to a model in your own training loop.

    Regularizers act only inside a call, and only while the model is in training mode.

    Args:
        model: Any module, or a ``Population``.
        recipe: A ``Recipe`` or a single regularizer.
        loss: ``"cross_entropy"``, ``"binary_cross_entropy"``, ``"mse"``, a callable that gives one
            loss per example, or a dict of these for several tasks.
        seed: Gives the recipe's noise streams of its own: one seed, or one for each member.
            By default it draws from torch's default generator.

    Attributes:
        output: The last call's output, detached, as are the values below.
        data_loss: Its loss before any term; ``[K]`` for a population.
        task_losses: With a dict of losses, each task's.
        terms: What each loss term added to it.
        steps: The optimizer steps so far, which is what schedules read.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> objective = corral.Objective(model, corral.Dropout(0.2), loss="cross_entropy")
        >>> objective.attach(optimizer)
        >>> objective(torch.randn(8, 4), torch.randint(3, (8,))).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe | Regularizer | None = None,
        loss: LossSpec | Mapping[str, LossSpec] = "cross_entropy",
        *,
        seed: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise CorralError(f"The model must be an nn.Module with parameters, but got {model!r}.")
        self.model = model
        self.criterion = Criterion(loss)
        self._network = Network(model)
        self._seeds = _member_seeds(seed, self._network.members)
        self._progress = _Progress()
        self._attachments: list[Attachment] = []
        self._bind(Recipe() if recipe is None else Recipe(recipe))

    def _bind(self, recipe: Recipe) -> None:
        self.recipe = recipe.named_in(self._network.layers)
        self._bound = bind(recipe, self._network)
        self._parts = {kind: [bound for bound in self._bound if bound.part.kind is kind] for kind in Kind}
        self._passes = Passes(self._network, self._bound)
        self.state = nn.ModuleDict(
            {bound.name: bound.state for bound in self._bound if bound.state is not None}
        )
        self.average = RunningMean(self._network) if self._parts[Kind.AVERAGE] else None
        self._needs_steps = any(bound.part.kind >= Kind.UPDATE or bound.scheduled for bound in self._bound)

    def forward(self, x: Tree, y: Tree, *, unlabelled: Tree = None, weight: Tensor | None = None) -> Tensor:
        """The scalar to differentiate. For a population it is the sum over members.

        Args:
            x: A tensor, a tuple or a dict.
            y: The targets. NaN marks a gap, and so does −100 among class labels.
            unlabelled: Inputs without targets, for the terms that can learn from them.
            weight: One weight for each example.
        """
        network, progress = self._network, self._progress
        batch = Batch(
            network.with_members(x), (Labels(network.with_members(y), network.with_members(weight)),)
        )
        if self._bound and self.model.training:
            self._set_strengths()
            call = Call(self._parts, self._passes, self.criterion, self._seeds, progress.calls)
            total, progress.terms = call.run(batch, network.with_members(unlabelled))
            output, task_losses, data_loss = call.output, call.task_losses, call.data_loss
        else:
            output = network(batch.x)
            task_losses = self.criterion(output, batch.labels)
            total = data_loss = sum_of(list(task_losses.values()))
            progress.terms = {}
        if self.model.training:
            self._count_call()
        progress.output = map_tensors(Tensor.detach, output)
        progress.data_loss = data_loss.detach()
        progress.task_losses = {task: value.detach() for task, value in task_losses.items() if task}
        return total.sum()

    @property
    def output(self) -> Tree:
        return self._network.without_members(self._progress.output)

    @property
    def data_loss(self) -> Tensor:
        return self._network.without_members(self._progress.data_loss)

    @property
    def task_losses(self) -> dict[str, Tensor]:
        return self._network.without_members(self._progress.task_losses)

    @property
    def terms(self) -> dict[str, Tensor]:
        return self._network.without_members(self._progress.terms)

    @property
    def steps(self) -> int:
        return self._progress.steps

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Run the recipe's updates, projections and averages at each ``optimizer.step()``."""
        optimizer = unwrap(optimizer)
        if any(attachment.optimizer is optimizer for attachment in self._attachments):
            return
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not any(id(parameter) in held for parameter in self.parameters()):
            raise CorralError(
                "The optimizer holds none of this model's parameters. Build it from this model."
            )
        check_optimizer(optimizer, self._bound)
        self._attachments.append(Attachment(optimizer, self.before_step, self.after_step))

    @torch.no_grad()
    def before_step(self, source: StepSource) -> None:
        """The updates that precede a step. ``attach`` arranges this call and the next."""
        self._set_strengths()
        self._update(source, before_step=True)

    @torch.no_grad()
    def after_step(self, source: StepSource) -> None:
        """The remaining updates, then projections, then the average."""
        self._update(source, before_step=False)
        for bound in self._parts[Kind.PROJECTION]:
            for site, weight in bound.weights().items():
                _assign(weight, bound.part.project(weight, bound.strength, site))
        progress = self._progress
        if progress.calls_since_step:  # several optimizers stepping after one call are one step
            progress.steps, progress.calls_since_step = progress.steps + 1, 0
            for bound in self._parts[Kind.LOSS_TERM]:
                if bound.state is not None:
                    bound.part.advance(bound.state, bound.weights(), bound.strength)
            if self.average is not None:
                (bound,) = self._parts[Kind.AVERAGE]
                self.average.blend(bound.part.share(bound.strength, progress.steps))

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """Swap the averaged weights into the model for a block. Without an average, nothing changes."""
        if self.average is None or not self.steps:
            yield self.model
        else:
            with self.average.swapped_in():
                yield self.model

    def remove(self) -> nn.Module:
        """Take every hook off the model and the optimizer, and return the model."""
        self._passes.hooks.remove()
        for attachment in self._attachments:
            attachment.remove()
        self._attachments = []
        self._bind(Recipe())
        return self.model

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._progress.steps, self._progress.calls])

    def set_extra_state(self, state: Tensor) -> None:
        self._progress.steps, self._progress.calls = state.tolist()

    def __getstate__(self) -> dict[str, Any]:
        # A copied optimizer loses its hooks, so a copied objective must be attached anew.
        return super().__getstate__() | {"_attachments": []}

    def __repr__(self) -> str:
        lines = [f"Objective for {type(self._network.layers).__name__}"]
        for bound in self._bound:
            sites = bound.site_names()
            if not self._passes.surveyed and any(site.side == "input" for site in bound.activation_sites):
                sites[-1] += " (the first call drops those that read the raw input)"
            lines.append(f"  {bound.part!r}" + (f": {', '.join(sites)}" if sites else ""))
        return "\n".join(lines)

    def _update(self, source: StepSource, before_step: bool) -> None:
        for bound in self._parts[Kind.UPDATE]:
            if bound.part.before_step == before_step:
                for site, weight in bound.weights().items():
                    if source.moves(site.parameter):
                        _assign(weight, bound.part.update(weight, bound.strength, Step(site, source)))

    def _set_strengths(self) -> None:
        """Strengths follow the step count, and the model's device and precision."""
        like, progress = next(self.model.parameters()), self._progress
        placement = (like.device, like.dtype)
        for bound in self._bound:
            if placement != progress.placement or (
                bound.scheduled and progress.steps != progress.scheduled_at
            ):
                bound.set_strength(progress.steps, like)
        progress.placement, progress.scheduled_at = placement, progress.steps

    def _count_call(self) -> None:
        progress = self._progress
        progress.calls += 1
        progress.calls_since_step += 1
        if self._needs_steps and progress.calls_since_step == _CALLS_BEFORE_WARNING:
            warnings.warn(
                f"The objective has had {_CALLS_BEFORE_WARNING} calls and no optimizer step, so its updates, "
                f"averages and schedules are idle. Call objective.attach(optimizer).",
                stacklevel=5,
            )


class _Progress:
    """What changes at each call, kept off the module, whose ``__setattr__`` is slow."""

    def __init__(self) -> None:
        self.steps = self.calls = self.calls_since_step = self.scheduled_at = 0
        self.placement: tuple[torch.device, torch.dtype] | None = None
        self.output: Tree = None
        self.data_loss: Tree = None
        self.task_losses: dict[str, Tensor] = {}
        self.terms: dict[str, Tensor] = {}


def _member_seeds(seed: int | Sequence[int] | None, members: int) -> list[int] | None:
    if seed is None:
        return None
    seeds = [int(each) for each in seed] if isinstance(seed, Sequence) else [seed + k for k in range(members)]
    if len(seeds) != members:
        raise CorralError(f"Give one seed, or one for each of the {members} member(s), but got {len(seeds)}.")
    return seeds


def _assign(weight: Tensor, values: Tensor) -> None:
    if values is not weight:
        weight.copy_(values)
