"""A pretrained model as a family: trials differ in what is frozen, and in how the head starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from corral.core import Objective, Recipe
from corral.core.kinds import Average, Projection, TargetTransform, Update
from corral.core.modes import evaluating
from corral.core.snapshots import load_trainable_state
from corral.families.frozen import ActivationCache, FrozenPart, can_skip, layers_up_to
from corral.families.head import Probe
from corral.families.module import ModuleFamily
from corral.families.template import Template
from corral.regularizers.depths import parameter_depths, repeated_blocks
from corral.training.batches import Data
from corral.training.loop import Loop
from corral.training.setup import MakeGroups, Setup
from corral.trials.course import Course
from corral.trials.types import State, Trial, TrialConfig, TrialResult

_NEW_WEIGHTS_RATE = 10.0  # times that of the pretrained ones, if the head starts at random
_START_PENALTY = 10.0  # times the probe's. A head that fits its rows already leaves the rest no gradient
_LEAVE_FROZEN_LAYERS_ALONE = (Update, Projection, Average, TargetTransform)
# The shares of a frozen block's cost that are saved.
_SAVED_IF_FROZEN = 0.65
_SAVED_IF_CACHED = 0.9


@dataclass(frozen=True)
class FineTuning:
    """The settings of a trial. A trial of no steps scores its starting point.

    Attributes:
        frozen_blocks: How many of the lowest blocks are frozen, with all that lies below them. At 0 only the
            embedding tables are, and at ``None`` nothing is.
        head: How the last layer starts: as the factory gave it, or as the probe.
    """

    frozen_blocks: int | None = 0
    layer_decay: float = 1.0
    head: Literal["given", "probe"] = "given"


@dataclass(frozen=True, eq=False, repr=False)
class Preparation:
    """Makes a model from the user's factory what a trial started from."""

    frozen: FrozenPart
    head: State

    def __call__(self, model: nn.Module) -> None:
        self.frozen.apply(model)
        load_trainable_state(model, self.head)

    def __repr__(self) -> str:
        head = ", and loads the fitted head" if self.head else ""
        return f"<freezes {len(self.frozen.parameters)} parameters{head}>"


@dataclass(frozen=True, eq=False)
class PretrainedFamily(ModuleFamily):
    """Every trial starts from the same weights, whatever its seed, so that trials can be averaged.

    Attributes:
        penalty: The probe's L2 penalty.
    """

    make_model: Template
    probe: Probe | None = None
    penalty: float = 1.0
    _frozen_parts: dict[int | None, FrozenPart] = field(default_factory=dict, init=False, repr=False)
    _cache: ActivationCache = field(default_factory=ActivationCache, init=False, repr=False)

    @property
    def template(self) -> Template:
        return self.make_model

    @property
    def draws_globally(self) -> bool:
        """Trials then run in turn, each on every core, so that only one is in memory."""
        return True

    @property
    def stack_size(self) -> int:
        return 1

    @cached_property
    def depths(self) -> dict[str, int]:
        return parameter_depths(self.template.model, self._few_inputs)

    @property
    def blocks(self) -> int:
        """How many lie between the lowest layer and the head."""
        return max(max(self.depths.values()) - 1, 0)

    def cost(self, config: TrialConfig) -> float:
        """In steps of the whole model."""
        saved = _SAVED_IF_CACHED if self._is_cached(config) else _SAVED_IF_FROZEN
        frozen = (_settings(config).frozen_blocks or 0) / max(self.blocks, 1)
        return max(config.steps, 1) * (1 - saved * frozen)

    def build(self, seed: int, state: State | None = None, inverse_temperature: float = 1.0) -> nn.Module:
        model = self.template()
        load_trainable_state(model, self.calibrated(state or {}, inverse_temperature))
        return model

    def calibrated(self, state: State, inverse_temperature: float) -> State:
        """``state`` with the factor on the logits folded into the last layer."""
        if (layer := self.profile.logit_layer if inverse_temperature != 1 else None) is None:
            return state
        names = [name for name, _ in self.template.model.get_submodule(layer).named_parameters(layer)]
        return state | {name: state[name] * inverse_temperature for name in names}

    def preparation(self, config: TrialConfig, rows: np.ndarray) -> Preparation:
        """For a trial that trains on ``rows``."""
        settings, head = _settings(config), {}
        if settings.head == "probe" and self.probe is not None:
            head = self.probe.head(rows, self.penalty * (_START_PENALTY if config.steps else 1))
        frozen = self.frozen_part(settings.frozen_blocks)
        if not config.steps:
            frozen = replace(frozen, parameters=frozenset(self.depths.keys() - head.keys()))
        return Preparation(frozen, head)

    def frozen_part(self, blocks: int | None) -> FrozenPart:
        if blocks not in self._frozen_parts:
            self._frozen_parts[blocks] = FrozenPart() if blocks is None else self._find_frozen_part(blocks)
        return self._frozen_parts[blocks]

    def hastens_new_weights(self, config: TrialConfig) -> bool:
        """Whether a head that starts at random learns faster than the pretrained weights."""
        settings = _settings(config)
        is_fine_tune = bool(self.template.tunable) and settings.frozen_blocks is not None
        return is_fine_tune and settings.head == "given" and bool(self.template.new - self._embeddings)

    def parameter_groups(self, config: TrialConfig) -> MakeGroups:
        top, decay = max(self.depths.values()), _settings(config).layer_decay
        scales = {name: decay ** (top - depth) for name, depth in self.depths.items()}
        if self.hastens_new_weights(config):
            scales |= dict.fromkeys(self.template.new - self._embeddings, _NEW_WEIGHTS_RATE)
        return partial(_scaled_groups, scales)

    def setup_for(self, trials: Sequence[Trial]) -> Setup:
        """``layer_decay`` would look for the layers' order in a pass that may skip the frozen ones."""
        config, setup = trials[0].config, super().setup_for(trials)
        if _settings(config).layer_decay == 1 and not self.hastens_new_weights(config):
            return setup
        return replace(setup, parameter_groups=self.parameter_groups(config))

    def train(self, trials: Sequence[Trial], course: Course) -> list[TrialResult]:
        if trials[0].config.steps:
            return super().train(trials, course)
        results = [TrialResult()]
        objective = Objective(self._starting_model(trials[0]), None, self.loss)
        with evaluating(objective.model), torch.no_grad():
            self._record(objective, 0, trials, results)
        self._add_metric_blocks(trials, results)
        return results

    def forget_activations(self) -> None:
        """Another split has other batches."""
        self._cache.clear()

    def _starting_model(self, trial: Trial) -> nn.Module:
        if trial.start is None:
            prepare = self.preparation(trial.config, trial.split.train)
        else:  # what a state names must not be shared with the template, or loading it would change that
            others = frozenset(self.depths.keys() - trial.start.keys())
            frozen = self.frozen_part(_settings(trial.config).frozen_blocks)
            prepare = Preparation(replace(frozen, parameters=others), trial.start)
        model = self.template(prepare.frozen.parameters)
        prepare(model)
        if trial.config.steps and self._is_cached(trial.config):
            self._cache.attach(model, prepare.frozen.blocks)
        return model

    def _training_data(self, trial: Trial) -> Data:
        config = trial.config
        return self.data.of_like_lengths(
            trial.split.train, config.batch_size, trial.seed, fixed=self._is_cached(config)
        )

    def _add_snapshot(self, loop: Loop, trials: Sequence[Trial], results: list[TrialResult]) -> None:
        if loop.progress >= 1:  # the snapshot then takes the optimizer's place in memory
            loop.optimizer.zero_grad()
            loop.optimizer.state.clear()
        super()._add_snapshot(loop, trials, results)

    def _is_cached(self, config: TrialConfig) -> bool:
        return (
            bool(self.frozen_part(_settings(config).frozen_blocks).blocks)
            and _keeps_activations(config.recipe)
            and self._repeats_batches
        )

    @cached_property
    def _repeats_batches(self) -> bool:
        return not (self.data.draws_by_weight or self.data.augments_at_random())

    @cached_property
    def _few_inputs(self) -> Any:
        return self.data.batches(self.data.sample(2), 2)[0].x

    @cached_property
    def _embeddings(self) -> set[str]:
        model = self.template.model
        tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
        return {name for name, weight in model.named_parameters() if id(weight) in tables}

    def _find_frozen_part(self, count: int) -> FrozenPart:
        lower = {name for name, depth in self.depths.items() if count and depth <= count}
        frozen = (lower | self._embeddings) & self.template.tunable
        if (last := self.profile.logit_layer) is not None:
            frozen -= {f"{last}.weight", f"{last}.bias"}
        model = self.template(frozen)
        trainable = [self.depths[name] for name, weight in model.named_parameters() if weight.requires_grad]
        if not trainable:
            return FrozenPart()
        # The user may have frozen more blocks than the search does.
        name_of = {layer: name for name, layer in model.named_modules()}
        depth_of = {weight: self.depths[name] for name, weight in model.named_parameters()}
        blocks = {depth_of[next(each.parameters())]: name_of[each] for each in repeated_blocks(model)}
        lowest = [blocks[depth] for depth in sorted(blocks) if depth < min(trainable)]
        if not lowest:
            return FrozenPart(frozenset(frozen))
        layers = layers_up_to(model, lowest[-1], self._few_inputs)
        skips = bool(layers) and can_skip(model, lowest, self._few_inputs)
        return FrozenPart(frozenset(frozen), layers, lowest if skips else ())


def _scaled_groups(scales: dict[str, float], model: nn.Module) -> list[dict[str, Any]]:
    """Parameter groups, from a factor on the rate for each parameter's name."""
    groups: dict[float, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        groups.setdefault(scales[name], []).append(weight)
    return [{"params": weights, "lr_scale": scale} for scale, weights in groups.items()]


def _settings(config: TrialConfig) -> FineTuning:
    return config.settings or FineTuning()


def _keeps_activations(recipe: Recipe) -> bool:
    return all(isinstance(part, _LEAVE_FROZEN_LAYERS_ALONE) for part in recipe)
