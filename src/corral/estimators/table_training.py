"""Training a table model on rows that have been read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from corral.core import Recipe
from corral.data.atomic import PathLike
from corral.data.encoding import Encoded, Encoder
from corral.data.features import FIRST_LEVEL_CODE, Features
from corral.data.limits import check_memory
from corral.data.schema import Schema
from corral.ensembles.linear import LinearCandidate
from corral.ensembles.tables import Candidate, OutOfFold, candidates_of, select_ensemble
from corral.errors import CorralError
from corral.estimators.base import CorralEstimator, seed_from
from corral.estimators.labels import TargetColumn
from corral.estimators.linear_training import linear_family, train_linear
from corral.estimators.preparation import Rows, joined
from corral.estimators.table_format import TableModel
from corral.families.linear import LinearFamily
from corral.families.table import SNAPSHOT_MARKS, TableFamily
from corral.families.table_presets import PORTFOLIOS, configs_for, portfolio_for
from corral.models.heads import Classification, Regression, Task
from corral.report.wording import number
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.training.progress import progress_bar
from corral.trials.fingerprints import digest
from corral.trials.journal import Journal
from corral.trials.runner import TrialRunner
from corral.trials.types import NO_ROWS, Trial, TrialConfig
from corral.validation.dependence import Dependence, find_dependence
from corral.validation.flattery import flattery_warning
from corral.validation.splits import RowStructure, Split, make_splits, row_structure

_TRAINING_SHARE = 0.93  # of a time limit; the rest is for the last snapshots and for selection
_LINEAR_SHARE = 0.2  # the most that linear members may take of it, if there are networks to train
_TIME_BLOCKS = 6
_ROWS_A_FOLD = 10_000  # more validation rows would be worth more as training rows
_MOST_FOLDS = 50
_MOST_VALIDATED_ROWS = 100_000
_MOST_VALIDATED_OUTPUTS = 3_000_000


class Remarks(NamedTuple):
    """Plain sentences on a fit. The warnings are those that may make its score or its predictions wrong."""

    notes: list[str]
    warnings: list[str]


def train_table(
    estimator: CorralEstimator,
    schema: Schema,
    rows: Rows,
    valid: Rows | None,
    budget: Budget,
    *,
    embargo: Any = None,
    checkpoint: PathLike | None = None,
    identifiers: Mapping[str, np.ndarray] | None = None,
) -> tuple[TableModel, Remarks]:
    """Everything is learned from ``rows``; ``valid``, if given, is only ever validated on.

    Args:
        identifiers: Category codes, for each of ``rows``, of the columns that the schema drops as IDs.
    """
    answers, labelled = rows.answers, rows.usable()
    told = [each for each in (answers.groups, answers.times, valid) if each is not None]
    if len(told) > 1:
        raise CorralError(
            "Rows are held out by groups, by times or by a validation set, but several were given."
        )
    seed, device = seed_from(estimator.random_state), choose_device(estimator.device)
    tasks = [_task(target, labelled.answers.weights) for target in labelled.answers.targets]
    outputs = sum(len(task.constant_output()) for task in tasks)
    portfolio = portfolio_for(estimator.effort, len(labelled.features), outputs, device)
    encoder = Encoder.fit(labelled.features, schema.cardinalities)
    every_row = labelled if valid is None else joined(labelled, valid.usable())
    family = table_family(encoder, tasks, every_row, device, rows.features[answers.unlabelled])

    folds = PORTFOLIOS[estimator.effort].members
    if valid is None:
        structure = structure_of(schema, labelled, folds, embargo)
        splits = splits_of(structure, folds, portfolio.members, seed)
    else:
        structure, splits = _by_validation_set(schema, labelled, every_row, portfolio.members, embargo)
    predicting = list(range(len(splits)))
    if structure.times is not None:  # the networks that saw only the past are too stale to predict
        predicting = list(range(len(splits), len(splits) + max(portfolio.members // 2, 1)))
        splits += [Split(np.arange(len(labelled.features)), NO_ROWS)] * len(predicting)
    out_of_fold = OutOfFold(family, _thinned(splits, outputs), structure.independent_units)
    recipe = None if estimator.recipe is None else Recipe(estimator.recipe)
    training_rows = max(len(split.train) for split in splits)
    configs = configs_for(family, portfolio, training_rows, recipe) if len(out_of_fold.rows) else []
    check_memory(
        len(splits) * sum(map(family.memory, configs)), f"Training on {family.layout.numbers:,} numbers a row"
    )

    linear, vocabularies = linear_family(family, every_row.features, len(labelled.features))
    paths = (
        linear.configs(training_rows, recipe is not None) if len(out_of_fold.rows) and family.heads else []
    )

    runs = [(config, out_of_fold) for config in configs]
    dependence = None if told or not configs else _find_dependence(schema, rows, identifiers or {}, structure)
    if dependence is not None:
        strict = dependence.structure(structure)
        strict_splits = _thinned(splits_of(strict, folds, portfolio.members, seed), outputs)
        # A network whose embeddings learn fast memorises the most, so it shows the difference best.
        probe = max(range(len(configs)), key=lambda at: (configs[at].settings.lookup_lr, -configs[at].steps))
        runs.append((configs[probe], OutOfFold(family, strict_splits, strict.independent_units)))
    journal = Journal()
    if checkpoint is not None:
        identity = [*family.fingerprint(), *linear.fingerprint(), seed, estimator.time_limit]
        journal = Journal(checkpoint, digest(identity))
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        points, trained = _train(
            estimator, (linear, paths, out_of_fold.splits), runs, portfolio.variants, seed, budget, journal
        )
        if configs and not any(trained) and not budget.interrupted:
            raise CorralError("Training diverged for every recipe. Weaken the recipe, or leave it out.")
        predictor, scores = select_ensemble(out_of_fold, configs, trained[: len(configs)], points, predicting)
        warning = None
        if dependence is not None and trained[probe] and trained[-1]:
            warning = _flattery(dependence, (out_of_fold, trained[probe]), (runs[-1][1], trained[-1]))
    names, classes = [each.name for each in answers.targets], [each.classes for each in answers.targets]
    reads_text = predictor.linear is not None and any(each.reads_text for each in predictor.linear.origins)
    model = TableModel(schema, encoder, predictor, names, classes, scores, vocabularies if reads_text else [])
    notes = _describe_unlabelled(estimator, model, int(answers.unlabelled.sum()), configs)
    return model, Remarks(notes, [] if warning is None else [warning])


def table_family(
    encoder: Encoder,
    tasks: Sequence[Task],
    rows: Rows,
    device: torch.device,
    unlabelled: Features | None = None,
) -> TableFamily:
    def encode(features: Features) -> Encoded:
        return Encoded(*(torch.from_numpy(each).to(device) for each in encoder.apply(features)))

    values, weights = [target.values for target in rows.answers.targets], rows.answers.weights
    extra = encode(unlabelled) if unlabelled is not None and len(unlabelled) else None
    return TableFamily(encode(rows.features), encoder.layout, tasks, values, weights, extra)


def structure_of(schema: Schema, rows: Rows, folds: int, embargo: Any = None) -> RowStructure:
    """Folds are stratified by the first target."""
    features, answers, first = rows.features, rows.answers, rows.answers.targets[0]
    codes = features.codes
    if features.texts is not None:  # rows are copies only if their texts are the same too
        texts = [FIRST_LEVEL_CODE + pd.factorize(column)[0] for column in features.texts.T]
        # Counted twice, a category that is also read as text would make chance agreements look like copies.
        other_codes = [name not in schema.text_names for name in schema.category_names]
        codes = np.column_stack([codes[:, np.array(other_codes, bool)], *texts])
    return row_structure(
        features.numbers,
        codes,
        targets=first.values,
        classes=first.classes is not None,
        groups=answers.groups,
        times=answers.times,
        embargo=embargo,
        n_folds=_count_folds(len(features), folds),
    )


def splits_of(structure: RowStructure, folds: int, members: int, seed: int) -> list[Split]:
    """A fold for each member or, forward in time, the later blocks."""
    if structure.times is not None:
        return make_splits(structure, _TIME_BLOCKS, seed)
    return make_splits(structure, _count_folds(len(structure.units), folds), seed, limit=members)


def _count_folds(rows: int, fewest: int) -> int:
    return max(fewest, min(rows // _ROWS_A_FOLD, _MOST_FOLDS))


def _by_validation_set(
    schema: Schema, training: Rows, every_row: Rows, members: int, embargo: Any
) -> tuple[RowStructure, list[Split]]:
    boundary, rows = len(training.features), len(every_row.features)
    if boundary == rows:
        raise CorralError("The validation set needs a row with a target, but it has none. Leave it out.")
    return structure_of(schema, every_row, members, embargo), [
        Split(np.arange(boundary), np.arange(boundary, rows))
    ] * members


def _thinned(splits: Sequence[Split], outputs: int) -> list[Split]:
    """Selection and scores use all validation rows, unless there are very many."""
    rows = np.unique(np.concatenate([split.validation for split in splits]))
    if len(rows) <= (most := min(_MOST_VALIDATED_ROWS, _MOST_VALIDATED_OUTPUTS // outputs)):
        return list(splits)
    kept = np.random.default_rng(0).choice(rows, most, replace=False)
    return [split._replace(validation=np.intersect1d(split.validation, kept)) for split in splits]


def _train(
    estimator: CorralEstimator,
    linear: tuple[LinearFamily, Sequence[TrialConfig], Sequence[Split]],
    runs: Sequence[tuple[TrialConfig, OutOfFold]],
    variants: int,
    seed: int,
    budget: Budget,
    journal: Journal,
) -> tuple[list[LinearCandidate], list[list[Candidate]]]:
    """The linear candidates, and those of each network's configuration, trained on each of its splits."""
    linear_family, paths, splits = linear
    runner = TrialRunner(
        linear_family, count_workers(estimator.n_jobs, linear_family.device), budget, journal
    )
    points = train_linear(
        runner, paths, splits, budget.seconds_left(_LINEAR_SHARE if runs else _TRAINING_SHARE)
    )
    if not runs:
        return points, []
    pairs = [(config, split) for config, each in runs for split in each.splits]
    seeds = np.random.SeedSequence(seed).generate_state(len(pairs)).tolist()
    trials = [
        Trial(config, split, own, keep_states="all")
        for (config, split), own in zip(pairs, seeds, strict=True)
    ]
    first = runs[0][1]
    family = replace(first.family, stack_size=variants * len(first.splits))
    with progress_bar("Training", sum(trial.config.steps for trial in trials), estimator.verbose) as bar:
        runner = TrialRunner(
            family, count_workers(estimator.n_jobs, family.device), budget, journal, bar.advance
        )
        results = iter(
            runner.run(trials, SNAPSHOT_MARKS, seconds=budget.seconds_left(_TRAINING_SHARE), resume=True)
        )
    return points, [candidates_of([next(results) for _ in each.splits]) for _, each in runs]


def _find_dependence(
    schema: Schema, rows: Rows, identifiers: Mapping[str, np.ndarray], structure: RowStructure
) -> Dependence | None:
    keep, usable = rows.answers.labelled, rows.usable()
    first, features = usable.answers.targets[0], usable.features
    codes = np.column_stack([features.codes, *(each[keep] for each in identifiers.values())])
    names = [*schema.number_sources, *schema.category_names, *identifiers]
    dates, classes = [each.name for each in schema.columns if each.kind == "date"], first.classes is not None
    found = find_dependence(
        features.numbers, codes, first.values, classes, names, dates=dates, units=structure.units
    )
    return next(iter(found), None)


def _flattery(dependence: Dependence, *runs: tuple[OutOfFold, Sequence[Candidate]]) -> str | None:
    """Compare one configuration's estimates for the first target, on the usual splits and on strict ones."""
    family, losses = runs[0][0].family, []
    for out_of_fold, candidates in runs:
        selector, own = out_of_fold.selector(0, candidates), np.full(len(family.weights), np.nan)
        own[out_of_fold.rows[out_of_fold.has_target(0)]] = selector.row_losses(selector.cross_fitted)
        losses.append(own)
    task = family.tasks[0]

    def figure(mean_loss: float) -> str:
        return f"{task.loss_name} {number(task.from_mean_loss(mean_loss))}"

    return flattery_warning(dependence, *losses, figure=figure, weights=family.weights)


def _task(target: TargetColumn, weights: np.ndarray) -> Task:
    if not target.present.any():
        raise CorralError(
            f"The target {target.name!r} needs values, but it is NaN or blank in every row that counts."
        )
    if target.classes is None:
        return Regression.fit(target.values, weights)
    return Classification.fit(target.values, weights, len(target.classes))


def _describe_unlabelled(
    estimator: CorralEstimator, model: TableModel, rows: int, configs: Sequence[TrialConfig]
) -> list[str]:
    if not rows:
        return []
    if weight := sum(weight for recipe, weight in model.recipes if recipe.reads_unlabelled):
        outcome = f"Networks that learned from them hold {weight:.0%} of the ensemble."
    elif any(config.recipe.reads_unlabelled for config in configs):
        outcome = "They are not used, as validation did not show that they help."
    elif estimator.recipe is not None:
        outcome = "They are not used, as no part of the recipe reads them."
    else:
        outcome = "They are not used, as there are too few of them or of the labels."
    return [f"Unlabelled rows: {rows:,}. {outcome}"]
