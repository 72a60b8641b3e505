"""Learning from a model's own predictions on inputs that have no labels (section 7.6)."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import Batch, BatchTransform, CrossEntropy, Labels, LossTerm, State, View, WeightSite
from corral.core.losses import IGNORED_LABEL, BinaryCrossEntropy, Loss
from corral.core.precision import widen
from corral.core.selectors import trainable_weights
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError
from corral.regularizers.averages import EMA

_STEPS_BEFORE_WARNING = 500
_STEERING_GAIN = 5.0  # finite, so that shares that are a little wrong force few wrong guesses
_STEERING_RATE = 0.02

Transforms = BatchTransform | tuple[BatchTransform, ...]


@dataclass(frozen=True)
class ConsistencyTerm(LossTerm):
    """Trains the model, on augmented inputs and with its noise on, towards a prediction on clean ones."""

    augment: Transforms | None = field(default=None, kw_only=True)

    reads_unlabelled = True

    def check(self) -> None:
        if self.augment is not None:
            check_transforms(self, "augment", self.augment)

    def inputs(self, view: View) -> Tree:
        return view.original if view.unlabelled is None else view.unlabelled

    def student(self, view: View, targets: Tree) -> tuple[Tree, Tree]:
        """The output on the augmented inputs, and ``targets`` moved with any pixels that they lie on."""
        parts = None if self.augment is None else as_tuple(self.augment)
        batch = view.augment(Batch(self.inputs(view), (Labels(targets),)), parts)
        return view.forward(batch.x, fresh=True), batch.labels[0].y


@dataclass(frozen=True)
class MeanTeacher(ConsistencyTerm):
    """Adds α·KL(teacher(x) ‖ model(augmented x)), or the squared difference for numbers.

    The teacher is a moving average of the weights, run in eval mode. The inputs are those passed as
    ``unlabelled=`` or, without any, the batch's own, labelled or not.

    Args:
        decay: The average's decay per step. At 0 the model is its own teacher.
        augment: Batch transforms for the student. By default, the recipe's own, less those that mix examples.

    Tarvainen and Valpola, "Mean teachers are better role models", 2017.
    """

    decay: float = 0.99

    rank = 45

    def check(self) -> None:
        super().check()
        self.require_within("decay", "[0, 1)")

    def weight_sites(self, model: nn.Module, stacked: bool) -> list[WeightSite]:
        return trainable_weights(model, stacked)

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> State:
        copies = {site.key: widen(weight).clone() for site, weight in weights.items()}
        state = State(steps=next(iter(copies.values())).new_zeros(()))
        state.teacher = State(**copies)
        return state

    def term(self, view: View, strength: Tensor) -> Tensor:
        teacher = {
            site: getattr(view.state.teacher, site.key).to(w.dtype) for site, w in view.weights.items()
        }
        output, reference = self.student(view, view.predict(self.inputs(view), weights=teacher))
        own = tensors(output)  # where no pixel landed there is no reference, and so no disagreement
        reference = map_tensors(
            lambda values: torch.where(values.isnan(), next(own).detach(), values), reference
        )
        return strength * view.divergence(reference, output, unlabelled=True)

    def advance(self, state: Any, weights: dict[WeightSite, Tensor], strength: Tensor) -> None:
        share = EMA(self.decay, warmup=False).share(
            torch.full_like(state.steps, self.decay), state.steps.add_(1)
        )
        for site, weight in weights.items():
            getattr(state.teacher, site.key).lerp_(weight.to(share.dtype), share)


@dataclass(frozen=True)
class PseudoLabels(ConsistencyTerm):
    """Adds α times the loss on augmented inputs against the classes that the model is sure of on clean ones.

    It is a mean over all the inputs, in which the unsure count as 0. The inputs are those passed as
    ``unlabelled=`` or, without any, the batch's own, labelled or not. The fraction that passed in the last
    call is ``objective.state["PseudoLabels"].acceptance``, with one entry a member.

    Args:
        threshold: The probability that a class needs.
        shares: Roughly how common each class is among those inputs. Offsets on the logits then steer
            the guesses towards these shares, so that no class swallows another. For one cross-entropy.
        augment: Batch transforms for the student. By default, the recipe's own, less those that mix examples.

    Sohn et al., "FixMatch", 2020.
    """

    threshold: float = 0.95
    shares: Sequence[float] | None = None

    rank = 46

    def check(self) -> None:
        super().check()
        self.require_within("threshold", "[0, 1)")
        if self.shares is not None and not (
            isinstance(self.shares, tuple)
            and all(isinstance(s, int | float) and 0 < s < math.inf for s in self.shares)
        ):
            raise CorralError(f"shares must be a positive number for each class, but got {self.shares!r}.")

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> State:
        state = _Acceptance(best=torch.zeros(members), offsets=torch.zeros(members, len(self.shares or ())))
        # Readings of the last call, as ``terms`` are, so they are not saved.
        state.register_buffer("excess", torch.zeros_like(state.get_buffer("offsets")), persistent=False)
        state.register_buffer("acceptance", torch.zeros(members), persistent=False)
        return state

    def term(self, view: View, strength: Tensor) -> Tensor:
        criterion = view.criterion
        tasks = {
            task: loss
            for task, loss in criterion.tasks.items()
            if isinstance(loss, CrossEntropy | BinaryCrossEntropy)
        }
        if not tasks:
            raise CorralError(
                f"{self!r} needs 'cross_entropy' or 'binary_cross_entropy', but the loss has neither. "
                f"For numbers, use corral.MeanTeacher or corral.VAT."
            )

        def predictions(output: Tree) -> list[Tensor]:
            return [loss.prepare(criterion.output_of(output, task), None) for task, loss in tasks.items()]  # type: ignore[arg-type]

        clean = predictions(view.predict(self.inputs(view)))
        if self.shares is not None:
            clean = [self._steered(view, list(tasks.values()), clean[0], self.shares)]
        output, guesses = self.student(view, list(map(self._guess, tasks.values(), clean)))
        total, accepted = torch.zeros_like(strength), torch.zeros_like(strength)
        for loss, prediction, guess in zip(tasks.values(), predictions(output), guesses, strict=True):
            labels, sure = loss.read(prediction, guess)
            total = total + view.unlabelled_mean(loss.score(prediction, labels).where(sure, 0))
            accepted += view.unlabelled_mean(sure.to(strength.dtype))
        view.state.acceptance.copy_(accepted / len(tasks))
        return strength * total

    def advance(self, state: Any, weights: dict[WeightSite, Tensor], strength: Tensor) -> None:
        state.offsets.lerp_(-_STEERING_GAIN * state.excess, _STEERING_RATE)
        state.best.clamp_(min=state.acceptance)
        state.steps += 1
        if state.steps == _STEPS_BEFORE_WARNING and not state.best.any():
            warnings.warn(
                f"{self!r} has been sure of no input in {state.steps} steps, so it has done nothing. "
                f"Lower threshold=, or weaken any label smoothing.",
                stacklevel=2,
            )

    def _steered(self, view: View, losses: list[Any], prediction: Tensor, shares: Sequence[float]) -> Tensor:
        """Add the offsets, and note which classes were guessed too often, for the step to lower theirs."""
        if len(losses) != 1 or not isinstance(losses[0], CrossEntropy) or prediction.shape[-1] != len(shares):
            raise CorralError(
                f"{self!r} needs one cross_entropy task of {len(shares)} classes, but has {len(losses)} "
                f"task(s) and outputs {list(prediction.shape[1:])}. Give a share for each class, or none."
            )
        offsets = view.state.offsets
        steered = (prediction + offsets.view(len(offsets), *[1] * (prediction.ndim - 2), -1)).log_softmax(-1)
        found = torch.vmap(view.unlabelled_mean, in_dims=-1, out_dims=1)(steered.exp())
        wanted = offsets.new_tensor(shares) / sum(shares)
        view.state.excess.copy_((found / wanted - 1).clamp_(max=1).nan_to_num_())
        return steered

    def _guess(self, loss: Loss, prediction: Tensor) -> Tensor:
        if isinstance(loss, CrossEntropy):
            log_probability, labels = prediction.max(-1)
            return labels.where(log_probability.exp() >= self.threshold, IGNORED_LABEL)
        return (prediction > 0).long().where(prediction.abs().sigmoid() >= self.threshold, IGNORED_LABEL)


class _Acceptance(State):
    steps = 0  # a plain number, so that counting reads nothing from the device


def as_tuple(transforms: Transforms) -> tuple[BatchTransform, ...]:
    return transforms if isinstance(transforms, tuple) else (transforms,)


def check_transforms(owner: LossTerm, name: str, transforms: Transforms) -> None:
    """Refuse what cannot be applied to inputs that have no labels."""
    for part in as_tuple(transforms):
        if not isinstance(part, BatchTransform) or part.needs_labels:
            raise CorralError(
                f"{name} of {type(owner).__name__} takes batch transforms that need no labels, but got "
                f"{part!r}. Write {name}=(corral.Affine(), corral.InputNoise(0.1)), or use corral.Augment."
            )
