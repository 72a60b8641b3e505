"""From the trials of a table fit to its ensemble: the snapshots that do best together, out of fold."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from corral.core.trees import tensors
from corral.ensembles.linear import LinearCandidate, extrapolating, merge_linear
from corral.ensembles.pooling import EnsembleSelector, ValidationRows, select_weights
from corral.families.table import SNAPSHOT_MARKS, TableFamily, origin_of
from corral.models.heads import Regression, Task
from corral.models.predictors import TablePredictor, WeightedNetworks, network_from
from corral.trials.types import Snapshot, TrialConfig, TrialResult
from corral.validation.estimates import Score, standard_error
from corral.validation.splits import Split

_FEWEST_KEPT = 3

Candidate = Sequence[Snapshot]
"""One configuration at one moment: a snapshot for each split."""


def candidates_of(results: Sequence[TrialResult]) -> list[Candidate]:
    """From one configuration's result on each split. A moment at which a member had diverged is left out."""

    def is_finite(snapshot: Snapshot) -> bool:
        return all(
            values.isfinite().all() for values in tensors((snapshot.state, snapshot.validation.outputs))
        )

    moments = zip(*(result.snapshots for result in results), strict=False)
    return [candidate for candidate in moments if all(map(is_finite, candidate))]


@dataclass(frozen=True, eq=False)
class OutOfFold:
    """Reads candidates' outputs on the rows that they did not train on.

    Attributes:
        units: For each of the table's rows, a code that rows which may err together share.
    """

    family: TableFamily
    splits: Sequence[Split]
    units: np.ndarray

    @cached_property
    def rows(self) -> np.ndarray:
        """The rows that any split validates."""
        return np.unique(np.concatenate([split.validation for split in self.splits]))

    def has_target(self, index: int) -> np.ndarray:
        """Which of ``rows`` have that target."""
        return self.family.tasks[index].present(self.family.targets[index][self.rows]).numpy()

    def selector(
        self, index: int, candidates: Sequence[Candidate], linear: Sequence[LinearCandidate] = ()
    ) -> EnsembleSelector:
        """For one target, over the constant prediction, the linear candidates and then the networks."""
        family, present = self.family, self.has_target(index)
        task, rows = family.tasks[index], self.rows[present]
        constant = task.constant_output().expand(len(self.rows), -1)
        if task.constant:
            outputs = [constant] * (len(linear) + len(candidates))
        else:
            outputs = [task.read_linear(self._outputs(each.snapshots, str(index))) for each in linear]
            outputs += [self._outputs(each, str(index)) for each in candidates]
        # More snapshots than configurations would slow prediction, and no longer lower the loss.
        most_kept = max(len(candidates) // len(SNAPSHOT_MARKS), _FEWEST_KEPT)
        validation = ValidationRows(task, family.values[index][rows], family.weights[rows], self.units[rows])
        return EnsembleSelector(
            validation, torch.stack([constant, *outputs])[:, present], most_kept, free=1 + len(linear)
        )

    def gains_from_text(self, linear: Sequence[LinearCandidate]) -> bool:
        """Whether, for any target, n-grams lower the best linear model's loss by a standard error."""
        reads_text = np.array([False, *(each.reads_text for each in linear)])
        for head in self.family.heads if reads_text.any() else ():
            selector = self.selector(int(head), [], linear)
            _, values, weights, units = selector.rows
            if len(values):
                losses = np.stack([selector.row_losses(output) for output in selector.outputs])
                without, with_text = (
                    own[(own @ weights).argmin()] for own in (losses[~reads_text], losses[reads_text])
                )
                gains = without - with_text
                if np.average(gains, weights=weights) > standard_error(gains, weights, units):
                    return True
        return False

    def extrapolating(self, linear: Sequence[LinearCandidate]) -> "OutOfFold":
        """With the limits that validation supports for each amount."""
        tasks: list[Task] = list(self.family.tasks)
        for head, task in self.family.heads.items():
            if linear and isinstance(task, Regression):
                tasks[int(head)] = extrapolating(
                    task, self.family.targets[int(head)], self.splits, head, linear
                )
        return replace(self, family=replace(self.family, tasks=tasks))

    @cached_property
    def _positions(self) -> Tensor:
        return torch.from_numpy(
            self.rows.searchsorted(np.concatenate([each.validation for each in self.splits]))
        )

    def _outputs(self, candidate: Candidate, head: str) -> Tensor:
        """Each row's mean output over the members that it validates."""
        outputs = torch.cat([each.validation.outputs[head] for each in candidate if each.validation.outputs])
        totals = outputs.new_zeros(len(self.rows), outputs.shape[1]).index_add_(0, self._positions, outputs)
        return totals / self._positions.bincount()[:, None]


def select_ensemble(
    out_of_fold: OutOfFold,
    configs: Sequence[TrialConfig],
    trained: Sequence[Sequence[Candidate]],
    linear: Sequence[LinearCandidate],
    predicting: Sequence[int],
) -> tuple[TablePredictor, list[Score | None]]:
    """The ensemble, and each target's estimated score.

    Args:
        trained: Each configuration's candidates. Any that learn from unlabelled rows come last, and must
            earn their place together.
        predicting: The positions of the splits whose members go into the ensemble.
    """
    if not out_of_fold.gains_from_text(linear):
        linear = [each for each in linear if not each.reads_text]
    plain_tasks, out_of_fold = out_of_fold.family.tasks, out_of_fold.extrapolating(linear)
    family, candidates = out_of_fold.family, [each for own in trained for each in own]
    supervised = itertools.takewhile(lambda config: not config.recipe.reads_unlabelled, configs)
    boundary = sum(len(own) for _, own in zip(supervised, trained, strict=False))
    first, second = candidates[:boundary], candidates[boundary:]
    if not first:
        first, second = second, []
    selected = [
        select_weights(
            out_of_fold.selector(index, first, linear),
            out_of_fold.selector(index, second) if second else None,
        )
        for index in range(len(family.tasks))
    ]
    _, linear_weights, weights = torch.stack([each.weights for each in selected]).split(
        [1, len(linear), len(candidates)], dim=1
    )
    members = merge_linear(family.tasks, linear, linear_weights, predicting)
    by_config = weights.split([len(own) for own in trained], dim=1) if trained else ()
    populations = []
    for config, own, own_weights in zip(configs, trained, by_config, strict=True):
        used = own_weights.any(0)
        if kept := list(itertools.compress(own, used.tolist())):
            states = [candidate[member].state or {} for candidate in kept for member in predicting]
            state = {name: torch.cat([each[name] for each in states]) for name in states[0]}
            network = network_from(family.tasks, family.layout, config.settings.architecture, state)
            by_member = own_weights[:, used].repeat_interleave(len(predicting), dim=1) / len(predicting)
            origin = origin_of(config, own[-1][0].step, [candidate[0].step for candidate in kept])
            populations.append(WeightedNetworks(network, by_member, origin))
    tasks = plain_tasks if members is None else family.tasks
    predictor = TablePredictor(tasks, populations, [each.inverse_temperature for each in selected], members)
    return predictor, [each.score for each in selected]
