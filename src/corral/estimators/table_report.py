"""The report on a fitted table estimator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from corral.core import Recipe
from corral.data.encoding import Encoder
from corral.data.schema import Schema
from corral.estimators.base import seed_from
from corral.estimators.preparation import rows_like
from corral.estimators.table_format import TableModel
from corral.estimators.table_training import splits_of, structure_of, table_family
from corral.families.table import config_of
from corral.families.table_presets import configs_for, portfolio_for
from corral.models.predictors import build_network
from corral.report import findings
from corral.report.contents import Report
from corral.report.feature_selection import sparse_inputs
from corral.report.tables import FOLDS, TableReader, table_ablation
from corral.report.wording import number, skill
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.trials.types import TrialConfig

if TYPE_CHECKING:
    from corral.estimators.tables import CorralTableModel

_WORK = 1.15  # times the fit's; the rest of the allowance goes to scoring, L1 and drawing
_RANK_ROWS = 4000


def table_report(
    estimator: "CorralTableModel",
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    times: Any = None,
    embargo: Any = None,
) -> Report:
    """Measure what each part of the estimator's leading recipe bought, on the rows that ``fit`` had."""
    check_is_fitted(estimator)
    model, device, seed = estimator.model_, choose_device(estimator.device), seed_from(estimator.random_state)
    rows = rows_like(model.schema, model.names, model.classes, X, y, sample_weight)
    rows = rows._replace(answers=rows.answers._replace(groups=groups, times=times)).usable()
    family, count = table_family(model.encoder, model.ensemble.tasks, rows, device), len(rows.features)
    structure = structure_of(model.schema, rows, FOLDS, embargo)
    splits = splits_of(structure, FOLDS, FOLDS, seed)
    title, notes = (
        f"{count:,} rows of {len(model.schema.used_columns):,} columns",
        getattr(estimator, "notes_", []),
    )
    nothing = Report(title, [], "", notes=[*_without_networks(model), *notes])
    portfolio = portfolio_for(
        estimator.effort, count, sum(len(task.constant_output()) for task in family.tasks), device
    )
    given = None if estimator.recipe is None else Recipe(estimator.recipe)
    configs = configs_for(family, portfolio, len(splits[-1].train), given)
    if not configs or not len(splits[0].validation):
        return nothing
    config, completed = _leading_config(model, configs)
    allowed = _WORK * completed * portfolio.members * sum(map(family.cost, configs))
    workers = count_workers(estimator.n_jobs, device)
    whole, ablation = table_ablation(
        family, config, splits, structure.independent_units, allowed, seed, workers
    )
    if not ablation.readers:
        return nothing
    with torch.inference_mode(False):
        by_target = zip(ablation.readers, ablation.run(), ablation.run_on_halves(), strict=True)
        penalty, sizes = sparse_inputs(ablation)
    network = build_network(family.tasks, family.layout, config.settings.architecture, [0])
    weights = sum(each.numel() for each in network.parameters())
    sample = rows.features.numbers[:: max(count // max(_RANK_ROWS, 2 * family.layout.numbers), 1)]
    return Report(
        title,
        [
            findings.find(config.recipe, arms, halves, _target(model, reader, ablation.validation))
            for reader, arms, halves in by_target
            if isinstance(reader, TableReader) and model.scores[reader.index] is not None
        ],
        f"{findings.as_code(config.recipe)}\ncorral.{type(estimator).__name__}(recipe=recipe).fit(X, y)",
        findings.constraints(config.recipe, count, weights, torch.tensor(sample, device="cpu")),
        findings.selection(penalty, _input_names(model.schema, model.encoder), sizes),
        [
            *notes,
            "The estimate at the top is for the whole ensemble. Each validation row was scored by an "
            "ensemble that was chosen without it.",
            _describe_members(model),
            ablation.describe(whole),
            "The features come from a separate, smaller network, under the strongest L1 penalty that cost it "
            "nothing measurable. It reads no text. The model itself may use any column.",
        ],
    )


def _without_networks(model: TableModel) -> list[str]:
    """What there is to say where no network can be trained, as on text alone."""
    if not model.linear_members:
        return ["No model beat a constant prediction, and there is no network to examine."]
    estimates = [
        f"On new data, expect the {score.loss_name} for {name!r} to be {number(score.loss)} "
        f"({number(score.interval[0])} to {number(score.interval[1])}), and the {score.skill_name} "
        f"{skill(score.skill_name, score.skill)}. A constant predictor has {number(score.constant_loss)} and "
        f"{skill(score.skill_name, score.constant_skill)}."
        for name, score in zip(model.names, model.scores, strict=True)
        if score is not None
    ]
    members = [f"{weight:.0%} of the ensemble is a {member}." for member, weight in model.linear_members]
    return [*estimates, *members, "Only linear models read text, so there is no network to examine."]


def _describe_members(model: TableModel) -> str:
    examined = "the networks' leading recipe" if model.recipes else "a network that the ensemble does not use"
    weight = sum(weight for _, weight in model.linear_members)
    linear = f"Linear models hold {weight:.0%} of the ensemble. " if weight else ""
    return f"{linear}The rest of the page examines {examined}."


def _leading_config(model: TableModel, configs: Sequence[TrialConfig]) -> tuple[TrialConfig, float]:
    """The one with the largest ensemble weight, or else the shortest, and the share of its steps taken."""
    if not model.ensemble.populations:
        return min(configs, key=lambda config: config.steps), 1.0
    population = max(model.ensemble.populations, key=lambda each: float(each.ensemble_weights.sum()))
    planned = config_of(population, configs[0])
    return replace(planned, steps=population.origin.steps), population.origin.steps / planned.steps


def _target(model: TableModel, reader: TableReader, rows: np.ndarray) -> findings.Target:
    known = findings.from_score(model.scores[reader.index])
    target = findings.Target(model.names[reader.index], in_units=reader.task.from_mean_loss, **known)
    if reader.has_classes:
        return replace(target, labels=reader.truth(rows), class_names=model.classes[reader.index])
    return replace(target, values=reader.truth(rows), to_amounts=reader.to_amounts)


def _input_names(schema: Schema, encoder: Encoder) -> list[str]:
    """The column behind each number and each flag that the network reads."""
    numbers = [schema.number_sources[index] for index in (*encoder.order, *encoder.incomplete)]
    return numbers + [schema.category_names[index] for index in encoder.flagged[0]]
