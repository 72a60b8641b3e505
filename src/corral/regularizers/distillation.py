"""Keeping a model's predictions near a teacher's (section 7.9)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from corral.core import LossTerm, State, View, WeightSite
from corral.core.modes import evaluating
from corral.core.network import call
from corral.core.precision import widen
from corral.core.selectors import running_statistics, trainable_weights
from corral.core.trees import Tree, map_tensors, select, stack
from corral.errors import CorralError
from corral.regularizers.anchors import is_initial


@dataclass(frozen=True)
class Distillation(LossTerm):
    """Adds α·T²·KL(teacher ‖ model), with both sets of logits divided by the temperature T.

    For numbers it is the squared difference. The teacher runs in eval mode, on the same augmented inputs
    as the model. Examples and tokens count as they do in the data loss, so padding does not.

    Args:
        teacher: ``"initial"`` is the model as it is when the objective is built, of which only the trainable
            weights and batch norm's statistics are copied. Or any module that takes the same inputs; it
            is moved to the model's device, and is neither trained nor saved.
        temperature: T. A higher one gives more weight to the teacher's unlikely classes.

    Hinton et al., "Distilling the knowledge in a neural network", 2015.

    Example:
        >>> model, teacher = nn.Linear(4, 3), nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
        >>> objective = corral.Objective(model, corral.Distillation(1.0, teacher))
        >>> loss = objective(torch.randn(8, 4), torch.randint(3, (8,)))
    """

    teacher: Literal["initial"] | nn.Module = "initial"
    temperature: float = 2.0

    rank = 44

    def check(self) -> None:
        if not isinstance(self.teacher, nn.Module) and not is_initial(self.teacher):
            raise CorralError(
                f"teacher must be 'initial' or a module, but got {type(self.teacher).__name__}. "
                f"Load the teacher, and pass the module itself."
            )
        self.require_within("temperature", "(0, inf)")

    def weight_sites(self, model: nn.Module, stacked: bool) -> list[WeightSite]:
        if self.teacher is model:
            raise CorralError(
                "The teacher is the model itself, so it would change at every step. "
                "For the model as it is now, pass teacher='initial'."
            )
        if isinstance(self.teacher, nn.Module):
            return []
        return trainable_weights(model, stacked) + running_statistics(model, stacked)

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> State | None:
        return State(**{site.key: weight.clone() for site, weight in weights.items()}) if weights else None

    def term(self, view: View, strength: Tensor) -> Tensor:
        if isinstance(self.teacher, nn.Module):
            reference = _predict(self.teacher, view.batch.x, strength)
            self._check_shapes(view, reference)
        else:
            start = {site: getattr(view.state, site.key).to(now.dtype) for site, now in view.weights.items()}
            reference = view.predict(view.batch.x, weights=start)
        softened = map_tensors(lambda logits: widen(logits) / self.temperature, (reference, view.output))
        return strength * self.temperature**2 * view.divergence(*softened)

    def _check_shapes(self, view: View, reference: Tree) -> None:
        taught, own = (
            [list(values.shape[1:]) for values in view.criterion.predictions(output)]
            for output in (reference, view.output)
        )
        if taught != own:
            raise CorralError(
                f"{self!r} needs a teacher with the model's outputs, of shape {own}, but the teacher's "
                f"have shape {taught}. Use one with the same classes or vocabulary."
            )


@torch.no_grad()
def _predict(teacher: nn.Module, x: Tree, strength: Tensor) -> Tree:
    """The teacher's output on each member's inputs."""
    if next(teacher.parameters(), strength).device != strength.device:
        teacher.to(strength.device)
    with evaluating(teacher):
        output = stack([call(teacher, select(x, member)) for member in range(len(strength))])
    torch.clear_autocast_cache()  # casts made without gradients must not be reused
    return output
