"""The settings of a training run, and the loop that they give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from corral.core import Objective, Population, Recipe, Regularizer
from corral.core.losses import LossSpec
from corral.errors import CorralError
from corral.training.batches import Data, Source
from corral.training.loop import Loop, RateSchedule, constant_rate
from corral.training.optimizer import MemberOptimizer, RateGroup

MakeOptimizer = Callable[..., torch.optim.Optimizer]
"""Called as ``optimizer(parameters, lr=lr)``, so an optimizer class will do."""


@dataclass(frozen=True)
class Setup:
    """How to train, apart from the model and the data. See ``train`` for the fields."""

    recipe: Recipe | Regularizer | None = None
    loss: LossSpec | Mapping[str, LossSpec] = "cross_entropy"
    optimizer: MakeOptimizer | None = None
    lr: float | Sequence[float] = 1e-3
    schedule: RateSchedule = constant_rate
    batch_size: int = 64
    seed: int | Sequence[int] = 0
    unlabelled: Data = None
    bfloat16: bool = False

    def source(self, model: nn.Module, data: Data, labelled: bool = True) -> Source:
        """``data`` in batches for ``model``, on its device."""
        members = model.size if isinstance(model, Population) else None
        return Source(data, self.batch_size, next(model.parameters()).device, members, labelled)

    def start(
        self,
        model: nn.Module,
        source: Source,
        steps: int,
        *,
        rows: Sequence[Tensor] | None = None,
        seconds: float | None = None,
    ) -> Loop:
        """A loop with a new objective and optimizer. End with ``loop.objective.remove()``."""
        seeds = self.member_seeds(model)
        objective = Objective(model, self.recipe, self.loss, seed=seeds)
        try:
            unlabelled = None
            if self.unlabelled is not None:
                unlabelled = self.source(model, self.unlabelled, labelled=False).endless(seeds)
            return Loop(
                objective,
                self._optimizer(objective),
                source.endless(seeds, rows),
                steps,
                schedule=self.schedule,
                seconds=seconds,
                bfloat16=self.bfloat16,
                unlabelled=unlabelled,
            )
        except BaseException:
            objective.remove()
            raise

    def member_seeds(self, model: nn.Module) -> list[int]:
        members = model.size if isinstance(model, Population) else 1
        return list(self.seed) if isinstance(self.seed, Sequence) else [self.seed + k for k in range(members)]

    def _optimizer(self, objective: Objective) -> torch.optim.Optimizer | MemberOptimizer:
        parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        if isinstance(self.optimizer, torch.optim.Optimizer):
            raise CorralError(
                "optimizer must make an optimizer, since a run may need several, but got one already made. "
                "Pass its class, or functools.partial(torch.optim.SGD, momentum=0.9)."
            )
        if isinstance(self.lr, Sequence):
            model = objective.model
            if self.optimizer or not isinstance(model, Population) or len(self.lr) != model.size:
                raise CorralError(
                    f"lr={self.lr} needs a population of {len(self.lr)} and no optimizer=. Give one rate."
                )
            return MemberOptimizer(objective, [RateGroup(parameters, self.lr)])
        if self.optimizer is None:
            optimizer: torch.optim.Optimizer = torch.optim.Adam(parameters, self.lr, fused=True)
        else:
            optimizer = self.optimizer(parameters, lr=self.lr)
        objective.attach(optimizer)
        return optimizer
