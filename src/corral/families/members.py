"""An ensemble's members as a family of models. Each trains through ``train``, with all of its options."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from corral.core import Recipe
from corral.core.losses import LossSpec
from corral.core.randomness import seeded
from corral.core.trees import map_tensors
from corral.errors import CorralError
from corral.families.module import MakeModel, check_independent, new_model
from corral.families.profile import ModelProfile, profile_model
from corral.models import Stack
from corral.training.batches import Examples, take
from corral.training.hardware import choose_device
from corral.training.runs import train
from corral.trials.course import Course
from corral.trials.types import Trial, TrialConfig, TrialResult

_DEFAULTS = dict(train.__kwdefaults__ or {})
_SHORTEST_RUN = 1e-3  # in seconds


@dataclass(frozen=True, eq=False)
class MemberFamily:
    """A result holds the model as ``train`` left it. ``options`` are for ``train``."""

    make_model: MakeModel
    examples: Examples
    loss: LossSpec
    options: Mapping[str, Any]
    draws_globally: bool = True  # as train seeds the default generator

    def config(self, rows: int) -> TrialConfig:
        """What the options, or else ``train``'s defaults, come to on so many rows."""
        recipe, batch_size = self._option("recipe"), self._option("batch_size")
        steps = self._option("epochs") * math.ceil(rows / max(batch_size, 1))
        return TrialConfig(
            Recipe() if recipe is None else Recipe(recipe), self._option("lr"), steps, batch_size
        )

    def _option(self, name: str) -> Any:
        return self.options.get(name, _DEFAULTS[name])

    @cached_property
    def device(self) -> torch.device:
        if self.options.get("device") is not None:
            return choose_device(self.options["device"])
        return next(new_model(self.make_model, 0).parameters()).device

    @property
    def stack_size(self) -> int:
        return 2**20 if self._profile.stacks and self._option("accumulation") == 1 else 1

    def stack_key(self, trial: Trial) -> Hashable:
        return None

    def cost(self, config: TrialConfig) -> float:
        return max(config.steps, 1)

    def memory(self, config: TrialConfig) -> int:
        return self._profile.memory

    def fingerprint(self) -> Iterable[Any]:
        return self.make_model, self.examples, self.loss, self.options

    def train(self, trials: Sequence[Trial], course: Course) -> list[TrialResult]:
        models = [new_model(self.make_model, trial.seed, self.device) for trial in trials]
        stack = Stack(models) if len(models) > 1 else None
        options = {
            **self.options,
            "rows": [torch.from_numpy(trial.split.train) for trial in trials],
            "seed": [trial.seed for trial in trials],
            "verbose": False,
            "batch_size": trials[0].config.batch_size,
            "time_limit": None if course.seconds is None else max(course.seconds, _SHORTEST_RUN),
        }
        run = train(stack or models[0], self.examples, loss=self.loss, **options)
        if run.diverged:
            raise CorralError(f"Members {run.diverged} diverged. Lower lr, or check the data for NaN.")
        trained = models if stack is None else map(stack.member, range(len(models)))
        return [TrialResult(model=each.eval()) for each in trained]

    @cached_property
    def _profile(self) -> ModelProfile:
        build = partial(new_model, self.make_model, 0, self.device)
        check_independent(build(), build())
        batch = take(self.examples, slice(self._option("batch_size")))
        with seeded(0, self.device):
            return profile_model(build, map_tensors(lambda values: values.to(self.device), batch), self.loss)
