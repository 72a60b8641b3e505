"""A model, a recipe and a loss, as one module to differentiate."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import averaging
from corral.core._torch import exclude_from_ddp, is_compiled, untraced
from corral.core.attachment import Attachment, adopt, check_optimizer, unwrap
from corral.core.batch import Batch, Labels
from corral.core.call import Call, Result, sum_of
from corral.core.dict_batches import count_labels, holds_causal_model, own_loss, refuse_copying, split_batch
from corral.core.losses import LossSpec, as_loss
from corral.core.network import Network, check_model
from corral.core.plan import Plan
from corral.core.recipe import Recipe
from corral.core.regularizer import Kind, Regularizer
from corral.core.scoring import Criterion
from corral.core.sharding import is_sharded
from corral.core.stepping import Stepper
from corral.core.steps import StepSource
from corral.core.trees import Tree, map_tensors
from corral.errors import CorralError, CorralWarning

_CALLS_BEFORE_WARNING = 100
_IN_BATCH: Any = ...  # the default of y, for which None is a fair value


class Objective(nn.Module):
    """Applies a recipe to a model in your own training loop.

    Regularizers act only inside a call, and only while the model is in training mode.

    Args:
        model: Any module, or a ``Population``.
        recipe: A ``Recipe`` or a single regularizer.
        loss: ``"cross_entropy"``, ``"binary_cross_entropy"``, ``"mse"``, a callable that gives one
            loss per example, or a dict of these for several tasks. ``"model"`` is the loss that the model
            returns. The default is the model's own loss for ``objective(batch)``, else cross-entropy.
        seed: Gives the recipe's noise streams of its own: one seed, or one for each member.
            By default it draws from torch's default generator.

    Attributes:
        output: The last call's output, detached, as are the values below.
        data_loss: Its loss before any term; ``[K]`` for a population.
        task_losses: With a dict of losses, each task's.
        terms: What each loss term added to it.
        steps: The optimizer steps so far, which is what schedules read.
        state: What parts keep between steps, under the names that ``terms`` uses.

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
        loss: LossSpec | Mapping[str, LossSpec] | None = None,
        *,
        seed: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_model(model)
        self.model = model
        self.criterion = Criterion("cross_entropy" if loss is None else loss)
        self._awaits_loss = loss is None
        self._causal = holds_causal_model(model)
        self._output_checked = False
        self._network = Network(model)
        self._seeds = _member_seeds(seed, self._network.members)
        self._attachments: list[Attachment] = []
        self._last = _LastCall()
        self._bind(Recipe() if recipe is None else Recipe(recipe))

    def _bind(self, recipe: Recipe) -> None:
        network = self._network
        self.recipe = recipe.named_in(network.layers)
        self.plan = plan = Plan(recipe, network, self.criterion, self._seeds)
        self.state = nn.ModuleDict(
            {bound.name: bound.state for bound in plan.bound if bound.state is not None}
        )
        average = None
        for bound in plan.parts[Kind.AVERAGE]:
            average = averaging.RunningMean(network, of_buffers=bound.part.buffers == "average")
            # Every rank computes the same mean, so DDP need not broadcast it at each call.
            exclude_from_ddp(self, (name for name, _ in average.named_buffers("average")))
        self.average = average
        self._stepper = Stepper(plan, average)
        self._followers = [self.state, average]
        self._frozen = network.frozen_parameters() if plan.bound else []
        self._needs_steps = bool(self.state or plan.scheduled) or any(
            b.kind >= Kind.UPDATE for b in plan.bound
        )
        self._warn_if_compiled(is_compiled(self.model))

    def forward(
        self,
        x: Tree,
        y: Tree = _IN_BATCH,
        *,
        unlabelled: Tree = None,
        weight: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> Tensor:
        """The scalar to differentiate. For a population it is the sum over members.

        Args:
            x: A tensor, a tuple or a dict. Without ``y``, a dict that holds ``"labels"``, which are read
                as the model reads them: a causal language model's are shifted.
            y: The targets, scored as they are. NaN marks a missing one, as does −100 among class labels.
            unlabelled: Inputs without targets, for the terms that can learn from them.
            weight: One weight for each example.
            num_items_in_batch: Under gradient accumulation, the number of labels in all of the step's
                batches. The result is multiplied by this batch's share of them, so do not divide it.
        """
        compiling = torch.compiler.is_compiling()
        x, y = untraced(self._read_batch, x, y, weight) if compiling else self._read_batch(x, y, weight)
        loss = (self._traced if compiling else self._eager)(x, y, unlabelled, weight)
        if num_items_in_batch is None:
            return loss
        total = torch.as_tensor(num_items_in_batch).to(loss)
        return loss * (count_labels(y, weight).to(loss) / total.where(total > 0, 1)).reshape(())

    def _read_batch(self, x: Tree, y: Tree, weight: Tensor | None) -> tuple[Tree, Tree]:
        if y is _IN_BATCH:
            if self._awaits_loss:
                self.criterion.tasks[""] = as_loss(own_loss(self.model, x))
                self._awaits_loss = False
            x, y = split_batch(self.model, x)
        may_copy = self._causal and isinstance(y, Tensor) and not self.criterion.reads_own_loss
        if may_copy and (y.is_cpu or not self._output_checked):  # a device is made to wait only once
            refuse_copying(x, y)
        if weight is not None:
            self.criterion.check_weight(weight)
        return x, y

    def _eager(self, x: Tree, y: Tree, unlabelled: Tree, weight: Tensor | None) -> Tensor:
        call, first = self._begin(x, y, unlabelled, weight)
        if call is None:
            return self._finish_plain(self._network.run(x), y, weight)
        if not self.plan.special_passes:
            return self._finish(call, self.plan.passes.run(*first))
        with self.plan.backends() if self.plan.eager_parts else nullcontext():
            with nullcontext() if self.plan.needs_first_graph else torch.no_grad():
                output = self.plan.passes.run(*first)
            torch.clear_autocast_cache()  # casts made without gradients must not be reused
            return self._finish(call, output)

    def _traced(self, x: Tree, y: Tree, unlabelled: Tree, weight: Tensor | None) -> Tensor:
        """``_eager`` for ``torch.compile``, which gets the first pass and none of the bookkeeping."""
        if self.model.training and (self.plan.special_passes or not self.plan.passes.compilable):
            untraced(self._warn_if_compiled, True)
            return untraced(self._eager, x, y, unlabelled, weight)
        call, first = untraced(self._begin, x, y, unlabelled, weight)
        if call is None:
            return untraced(self._finish_plain, self._network.run(x), y, weight)
        return untraced(self._finish, call, self.plan.passes.run(*first))

    def _begin(self, x: Tree, y: Tree, unlabelled: Tree, weight: Tensor | None) -> tuple[Call | None, Any]:
        self._last.result = None  # frees the last output before the next is made
        if not self._network.model.training:
            self._stepper.saw_eval_call |= torch.is_grad_enabled()
            return None, None
        plan, stepper = self.plan, self._stepper
        if unlabelled is not None and not plan.reads_unlabelled:
            raise CorralError(
                f"unlabelled= needs a part that learns from it, but {self.recipe!r} has none. "
                f"Add one, such as corral.VAT, or leave unlabelled= out."
            )
        if stepper.stepped:
            self._stepper.end_step()
        number = stepper.calls
        stepper.calls += 1
        stepper.calls_since_step += 1
        if stepper.calls_since_step == _CALLS_BEFORE_WARNING and self._needs_steps:
            self._warn_of_no_steps()
        if not plan.acts_in_calls:
            return None, None
        if plan.terms_differentiate and not torch.is_grad_enabled():
            raise CorralError(
                f"{self.recipe!r} takes gradients within a call, but they are disabled. "
                f"To evaluate, call model.eval() first."
            )
        call, with_members = self.new_call(number), self._network.with_members
        labels = Labels(with_members(y), with_members(weight))
        return call, call.begin(Batch(with_members(x), (labels,)), with_members(unlabelled))

    def new_call(self, number: int) -> Call:
        """A call to run by hand, as prediction under noise does. ``number`` picks its seeded draws."""
        self._refresh()
        return Call(self.plan, number)

    def _finish(self, call: Call, output: Tree) -> Tensor:
        result = call.finish(output)
        self._last.keep(result, has_members=True)
        self._check_first_output(output)
        return result.total.sum()

    def _check_first_output(self, output: Tree) -> None:
        if not self._output_checked and self.model.training:
            self.criterion.check_output(output)
            self._output_checked = True

    def _finish_plain(self, output: Tree, y: Tree, weight: Tensor | None) -> Tensor:
        """Score an output of the bare model."""
        network = self._network
        quick = self._output_checked or not network.model.training
        quick = quick and not network.stacked and weight is None
        if quick and (loss := self.criterion.shortcut(output, y)) is not None:
            kept = loss.detach().clone()  # the caller may divide the loss in place
            self._last.result = Result(kept, map_tensors(Tensor.detach, output), kept, {}, {})
            self._last.has_members = False
            return loss
        output, y, weight = network.with_members((output, y, weight))
        task_losses = self.criterion(output, [Labels(y, weight)])
        loss = sum_of(list(task_losses.values()))
        self._last.keep(Result(loss, output, loss, task_losses, {}), has_members=True)
        self._check_first_output(output)
        return loss.sum()

    def _read(self, field: str) -> Any:
        if self._last.result is None:
            return {} if field in ("task_losses", "terms") else None
        values = getattr(self._last.result, field)
        return self._network.without_members(values) if self._last.has_members else values

    @property
    def output(self) -> Tree:
        return self._read("output")

    @property
    def data_loss(self) -> Tensor:
        return self._read("data_loss")

    @property
    def task_losses(self) -> dict[str, Tensor]:
        return self._read("task_losses")

    @property
    def terms(self) -> dict[str, Tensor]:
        return self._read("terms")

    @property
    def steps(self) -> int:
        return self._stepper.steps

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Run the recipe's updates, projections and averages at each ``optimizer.step()``.

        Parameters of the recipe's own that no attached optimizer holds are added to this one.
        """
        if not self._network.sharded and any(map(is_sharded, self.model.parameters())):
            raise CorralError(
                "The model was sharded after the objective was built. Call fully_shard on the model first, "
                "and then build the objective."
            )
        for inner in unwrap(optimizer):
            if all(attachment.optimizer is not inner for attachment in self._attachments):
                check_optimizer(inner, self, self.plan.bound)
                adopt(inner, self.state.parameters(), self._attachments)
                self._attachments.append(
                    Attachment(inner, self.plan.bound, self.before_step, self.after_step)
                )

    def before_step(self, source: StepSource) -> None:
        """The updates that precede a step. ``attach`` arranges this call and the next."""
        if id(source) in self._stepper.stepped:
            self._stepper.end_step()
        if self._stepper.saw_eval_call and not self._stepper.calls_since_step:
            raise CorralError(
                "A step must follow a call in training mode, but the model was in eval mode, where the "
                "recipe does nothing. Call model.train() first: from_pretrained, corral.train and "
                "found.model leave a model in eval mode. Single layers may then be put back with eval()."
            )
        if self.plan.bound:
            self._network.reshard()
            self._refresh()
            self._stepper.before(source)

    def after_step(self, source: StepSource) -> None:
        """The remaining updates, then projections, then the average."""
        self._stepper.after(source, len(self._attachments))

    @contextmanager
    def averaged(self, recalibrate: Iterable[Tree] | None = None) -> Iterator[nn.Module]:
        """Swap the averaged weights into the model for a block. Without an average, nothing changes.

        Args:
            recalibrate: Batches of inputs on which to measure batch norm's statistics for the block.
        """
        with ExitStack() as stack:
            if self.average is not None and self.steps:
                stack.enter_context(self.average.swapped_in())
            elif self.average is not None and self._stepper.calls and not self._attachments:
                self._warn_of_no_steps()
            if recalibrate is not None:
                stack.enter_context(averaging.restored(self.model.buffers()))
                averaging.recalibrate(self._network, recalibrate)
            yield self.model

    def remove(self) -> nn.Module:
        """Take every hook off the model and the optimizer, and return the model."""
        self.plan.passes.hooks.remove()
        for attachment in self._attachments:
            attachment.remove()
        self._attachments, counts = [], self.get_extra_state()
        self._bind(Recipe())
        self.set_extra_state(counts)
        return self.model

    def get_extra_state(self) -> Tensor:
        if self._stepper.stepped:
            self._stepper.end_step()
        return torch.tensor([self._stepper.steps, self._stepper.calls], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._stepper.steps, self._stepper.calls = state.tolist()

    def __getstate__(self) -> dict[str, Any]:
        # A copied optimizer loses its hooks, so a copied objective must be attached anew.
        return super().__getstate__() | {"_attachments": []}

    def __repr__(self) -> str:
        return "\n  ".join([f"Objective for {type(self._network.layers).__name__}", *self.plan.describe()])

    def _refresh(self) -> None:
        """Follow the step count, the model's device and precision, and weights that were unfrozen."""
        if self._frozen and any(parameter.requires_grad for parameter in self._frozen):
            self._frozen = self._network.frozen_parameters()
            for bound in self.plan.bound:
                bound.select_weights_again(self._network)
            if self.average is not None:
                self.average.cover_model()
        self.plan.set_strengths(self._stepper.steps, self._followers)

    def _warn_of_no_steps(self) -> None:
        warnings.warn(
            f"The objective has had {self._stepper.calls_since_step} calls and no optimizer step, so its "
            f"updates, averages and schedules are idle. Call objective.attach(optimizer).",
            CorralWarning,
            stacklevel=2,
        )

    def _warn_if_compiled(self, compiled: bool) -> None:
        if compiled and self.plan.eager_parts:
            warnings.warn(
                f"{self.plan.eager_parts[0]!r} cannot use compiled graphs, so training runs uncompiled.",
                CorralWarning,
                stacklevel=2,
            )


class _LastCall:
    """What changes at each call, kept off the module, whose ``__setattr__`` is slow."""

    result: Result | None = None
    has_members = False

    def keep(self, result: Result, has_members: bool) -> None:
        loss, output = result.data_loss.detach(), map_tensors(Tensor.detach, result.output)
        task_losses = {task: value.detach() for task, value in result.task_losses.items() if task}
        self.result, self.has_members = Result(loss, output, loss, task_losses, result.terms), has_members


def _member_seeds(seed: int | Sequence[int] | None, members: int) -> list[int] | None:
    if seed is None:
        return None
    seeds = list(map(int, seed)) if isinstance(seed, Iterable) else [int(seed) + k for k in range(members)]
    if len(seeds) != members:
        raise CorralError(f"Give one seed, or one for each of the {members} member(s), but got {len(seeds)}.")
    return seeds
