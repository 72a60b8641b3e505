"""Training a table model on rows that have been read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from corral.core import Recipe
from corral.data.schema import Schema
from corral.errors import CorralError
from corral.estimators.base import CorralEstimator, seed_from
from corral.estimators.preparation import Rows, prepare
from corral.estimators.table_format import TableModel
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.tuning.tables.candidates import Candidate
from corral.tuning.tables.dispatch import train_candidates
from corral.tuning.tables.portfolio import candidates_for, plan_for
from corral.tuning.tables.selection import select_ensemble


class Remarks(NamedTuple):
    """Plain sentences on a fit. The warnings are those that may make its score or its predictions wrong."""

    notes: list[str]
    warnings: list[str]


def train_table(
    estimator: CorralEstimator, schema: Schema, rows: Rows, valid: Rows | None, budget: Budget
) -> tuple[TableModel, Remarks]:
    seed, device, answers = seed_from(estimator.random_state), choose_device(estimator.device), rows.answers
    plan = plan_for(estimator.effort, int(answers.labelled.sum()), device)
    encoder, problem = prepare(rows, valid, schema.cardinalities, plan.members, seed, device)
    candidates = candidates_for(problem, plan, None if estimator.recipe is None else Recipe(estimator.recipe))
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        with estimator._progress_bar(sum(candidate.steps for candidate in candidates)) as advance:
            workers = count_workers(estimator.n_jobs, device)
            trained = train_candidates(problem, candidates, seed, budget, workers, advance)
        if candidates and not any(trained) and not budget.interrupted:
            raise CorralError("Training diverged for every recipe. Weaken the recipe, or leave it out.")
        ensemble, scores = select_ensemble(problem, candidates, trained)
    names, classes = [each.name for each in answers.targets], [each.classes for each in answers.targets]
    model = TableModel(schema, encoder, ensemble, names, classes, scores)
    notes = _describe_unlabelled(estimator, model, int(answers.unlabelled.sum()), candidates)
    return model, Remarks(notes, [])


def _describe_unlabelled(
    estimator: CorralEstimator, model: TableModel, rows: int, candidates: Sequence[Candidate]
) -> list[str]:
    if not rows:
        return []
    if share := sum(share for recipe, share in model.recipes if recipe.reads_unlabelled):
        outcome = f"Networks that learned from them hold {share:.0%} of the pool."
    elif any(candidate.recipe.reads_unlabelled for candidate in candidates):
        outcome = "They are not used, as validation did not show that they help."
    elif estimator.recipe is not None:
        outcome = "They are not used, as no part of the recipe reads them."
    else:
        outcome = "They are not used, as there are too few of them or of the labels."
    return [f"Unlabelled rows: {rows:,}. {outcome}"]
