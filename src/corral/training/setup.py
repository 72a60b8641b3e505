"""The settings of a training run, and the loop that they give."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import Objective, Population, Recipe, Regularizer
from corral.core.losses import LossSpec
from corral.core.trees import Tree
from corral.errors import CorralError
from corral.regularizers.depths import layerwise_groups
from corral.training.batches import Data, Source
from corral.training.loop import Loop, RateSchedule, constant_rate
from corral.training.optimizer import MemberOptimizer, RateGroup

MakeOptimizer = Callable[..., torch.optim.Optimizer]
"""Called as ``optimizer(parameters, lr=lr)``, so an optimizer class will do."""

MakeGroups = Callable[[nn.Module], Iterable[Mapping[str, Any]]]
"""From a model to an optimizer's parameter groups, in which ``"lr_scale"`` is a factor on the rate."""


@dataclass(frozen=True)
class Setup:
    """How to train, apart from the model and the data. See ``train`` for the other fields.

    Attributes:
        parameter_groups: Makes the optimizer's groups, in place of those that ``layer_decay`` gives.
    """

    recipe: Recipe | Regularizer | None = None
    loss: LossSpec | Mapping[str, LossSpec] | None = None
    optimizer: MakeOptimizer | None = None
    lr: float | Sequence[float] | None = 1e-3
    schedule: RateSchedule = constant_rate
    batch_size: int = 64
    seed: int | Sequence[int] = 0
    unlabelled: Data = None
    bfloat16: bool = False
    warmup: float = 0.0
    max_grad_norm: float | None = None
    accumulation: int = 1
    layer_decay: float | None = None
    parameter_groups: MakeGroups | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.warmup, Real) and 0 <= self.warmup < 1):
            raise CorralError(
                f"warmup is a share of the run, from 0 to below 1, but got {self.warmup!r}. Try 0.1."
            )
        norm = self.max_grad_norm
        if norm is not None and not (isinstance(norm, Real) and norm > 0):
            raise CorralError(f"max_grad_norm must be above 0, or None for no clipping, but got {norm!r}.")
        if not (isinstance(self.accumulation, Integral) and self.accumulation >= 1):
            raise CorralError(
                f"accumulation must be a whole number of batches, at least 1, but got {self.accumulation!r}."
            )
        decay = self.layer_decay
        if decay is not None and not (isinstance(decay, Real) and 0 < decay <= 1):
            raise CorralError(
                f"layer_decay must be above 0 and at most 1, or None, but got {decay!r}. Try 0.9."
            )
        if isinstance(self.optimizer, torch.optim.Optimizer):
            raise CorralError(
                "optimizer must make an optimizer, since a run may need several, but got one already made. "
                "Pass its class, or functools.partial(torch.optim.SGD, momentum=0.9)."
            )

    def source(self, model: nn.Module, data: Data, labelled: bool = True) -> Source:
        """``data`` in batches for ``model``, on its device."""
        members = model.size if isinstance(model, Population) else None
        return Source(data, self.batch_size, next(model.parameters()).device, members, labelled, model)

    def steps_per_epoch(self, source: Source) -> int:
        """Optimizer steps, each of which takes ``accumulation`` batches."""
        if not (batches := source.steps_per_epoch()):
            raise CorralError("The data gave no batch. Add rows, or turn off the loader's drop_last.")
        return math.ceil(batches / self.accumulation)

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
        batches = source.endless(seeds, rows)
        first = next(batches)  # which shows the form of the data, and so the model's own loss
        objective = Objective(
            model, self.recipe, source.own_loss if self.loss is None else self.loss, seed=seeds
        )
        try:
            unlabelled = None
            if self.unlabelled is not None:
                unlabelled = self.source(model, self.unlabelled, labelled=False).endless(seeds)
            return Loop(
                objective,
                self._optimizer(objective, self._groups(objective, first.x)),
                chain([first], batches),
                steps,
                schedule=self.schedule,
                seconds=seconds,
                bfloat16=self.bfloat16,
                unlabelled=unlabelled,
                warmup=self.warmup,
                max_grad_norm=self.max_grad_norm,
                accumulation=self.accumulation,
            )
        except BaseException:
            objective.remove()
            raise

    def member_seeds(self, model: nn.Module) -> list[int]:
        members = model.size if isinstance(model, Population) else 1
        return list(self.seed) if isinstance(self.seed, Sequence) else [self.seed + k for k in range(members)]

    def _optimizer(
        self, objective: Objective, groups: list[dict[str, Any]]
    ) -> torch.optim.Optimizer | MemberOptimizer:
        if isinstance(self.lr, Sequence):
            model = objective.model
            if self.optimizer or not isinstance(model, Population) or len(self.lr) != model.size:
                raise CorralError(
                    f"lr={self.lr} needs a population of {len(self.lr)} and no optimizer=. Give one rate."
                )
            scaled = [
                RateGroup(group["params"], [rate * group.get("lr_scale", 1.0) for rate in self.lr])
                for group in groups
            ]
            return MemberOptimizer(objective, scaled)
        ungrouped = self.parameter_groups is None and self.layer_decay is None
        optimizer = self._torch_optimizer(groups[0]["params"] if ungrouped else groups)
        for group in optimizer.param_groups:
            if (scale := group.get("lr_scale", 1.0)) != 1:
                if group["lr"] is None:
                    raise CorralError("Rates that differ by layer need a rate to scale. Give lr a number.")
                group["lr"] = group["lr"] * scale
        objective.attach(optimizer)
        return optimizer

    def _groups(self, objective: Objective, x: Tree) -> list[dict[str, Any]]:
        """Each trainable parameter in one group. Those that the model's groups leave out come last."""
        remaining = dict.fromkeys(each for each in objective.parameters() if each.requires_grad)
        if not remaining:
            raise CorralError("Training needs a parameter with requires_grad=True, but all are frozen.")
        groups = []
        for group in self._model_groups(objective.model, x):
            own = dict.fromkeys(each for each in group["params"] if each in remaining)
            remaining = dict.fromkeys(each for each in remaining if each not in own)
            groups.append({**group, "params": list(own)})
        return [group for group in (*groups, {"params": list(remaining)}) if group["params"]]

    def _model_groups(self, model: nn.Module, x: Tree) -> Iterable[Mapping[str, Any]]:
        if self.parameter_groups is not None:
            return self.parameter_groups(model)
        groups = [] if self.layer_decay is None else layerwise_groups(model, 1.0, self.layer_decay, x)
        return [{"params": group["params"], "lr_scale": group["lr"]} for group in groups]

    def _torch_optimizer(self, parameters: list[Any]) -> torch.optim.Optimizer:
        if self.optimizer is None:
            return torch.optim.Adam(parameters, fused=True, **_rate_argument(torch.optim.Adam, self.lr))
        return self.optimizer(parameters, **_rate_argument(self.optimizer, self.lr))


def enter_training_mode(model: nn.Module) -> None:
    """A model that is already in training mode may have layers in eval mode on purpose, and keeps them.

    peft's wrapper is the exception: it starts in training mode around a model that was loaded in eval mode.
    """
    wrapped = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if not (model.training and wrapped.training):
        model.train()


def _rate_argument(optimizer: MakeOptimizer, lr: Any) -> dict[str, Any]:
    """A rate of ``None``, given here or in a ``functools.partial``, leaves the choice to the optimizer."""
    if getattr(optimizer, "keywords", {}).get("lr", lr) is not None and lr is not None:
        return {"lr": lr}
    declared = inspect.signature(optimizer).parameters.get("lr")
    return {"lr": None} if declared is not None and declared.default is declared.empty else {}
