"""The report on a fitted table estimator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from corral.core import Recipe
from corral.data.encoding import Encoder
from corral.data.schema import Schema
from corral.data.splits import group_codes
from corral.estimators.base import seed_from
from corral.estimators.preparation import prepare, rows_like
from corral.report.contents import Report
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.tuning import ablation, findings
from corral.tuning.tables.arms import FOLDS, Bench, member_splits
from corral.tuning.tables.candidates import Candidate
from corral.tuning.tables.ensemble import Team, build_network
from corral.tuning.tables.portfolio import candidates_for, plan_for
from corral.tuning.tables.sparse_inputs import sparse_inputs
from corral.tuning.tables.tasks import Classes

if TYPE_CHECKING:
    from corral.estimators.table_format import TableModel
    from corral.estimators.tables import CorralTableModel

_WORK = 1.15  # times the fit's; the rest of the allowance goes to scoring, L1 and drawing


def table_report(
    estimator: "CorralTableModel",
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    times: Any = None,
) -> Report:
    """Measure what each part of the estimator's leading recipe bought, on the rows that ``fit`` had."""
    check_is_fitted(estimator)
    model, device, seed = estimator.model_, choose_device(estimator.device), seed_from(estimator.random_state)
    rows = rows_like(model.schema, model.names, model.classes, X, y, sample_weight)
    rows = rows._replace(answers=rows.answers._replace(groups=groups, times=times)).usable()
    encoder, problem = prepare(rows, None, model.schema.cardinalities, FOLDS, seed, device)
    title = f"{len(rows.features):,} rows of {len(model.schema.used_columns):,} columns"
    nothing = Report(
        title, [], "", notes=["No target varies, no input varies, or too few rows can be held out."]
    )
    plan = plan_for(estimator.effort, len(rows.features), device)
    given = None if estimator.recipe is None else Recipe(estimator.recipe)
    if not (candidates := candidates_for(problem, plan, given)):
        return nothing
    leader, pace = _leader(candidates, model.ensemble.teams)
    recipe = leader.recipe
    allowed = _WORK * pace * plan.members * sum(each.cost(problem) for each in candidates)
    arms = len(ablation.ablations(recipe)) + ablation.SWEPT_PARTS + ablation.RUNS_ON_HALVES / 2
    affordable = allowed / leader.cost(problem) / arms
    splits = member_splits(problem.splits, min(max(int(affordable), 2), FOLDS - 1))
    whole = len(splits[0].train), leader.steps
    kept, steps = ablation.shorten(*whole, affordable / len(splits))
    if kept < whole[0]:
        order = np.random.default_rng(seed).permutation(len(rows.features))
        splits = [each._replace(train=order[np.isin(order, each.train)][:kept]) for each in splits]
    units = np.arange(len(rows.features)) if groups is None else group_codes(rows.answers.groups)
    workers = count_workers(estimator.n_jobs, device)
    bench = Bench(replace(problem, splits=splits), replace(leader, steps=steps), units, seed, workers)
    if not bench.targets:
        return nothing
    with torch.inference_mode(False):
        by_target = ablation.run_ablation(recipe, bench.train, partial(findings.mattered, recipe))
        halves, (penalty, sizes) = bench.train_on_halves(recipe), sparse_inputs(bench)
    network = build_network(problem.tasks, problem.layout, leader.architecture, [0])
    numbers, weights = problem.inputs.numbers.shape[1], sum(each.numel() for each in network.parameters())
    sample = rows.features.numbers[:: max(len(units) // max(4000, 2 * numbers), 1)]
    return Report(
        title,
        [
            findings.find(recipe, own, halves.get(index), _target(model, bench, index))
            for index, own in zip(bench.targets, by_target, strict=True)
            if model.scores[index] is not None
        ],
        f"recipe = {recipe!r}\ncorral.{type(estimator).__name__}(recipe=recipe).fit(X, y)",
        findings.constraints(recipe, len(units), weights, torch.tensor(sample)),
        findings.selection(penalty, _input_names(model.schema, encoder), sizes),
        [
            "The estimate at the top is for the whole pool of networks. Each held-out row was scored by a "
            "pool that was chosen without it. The rest of the page examines the pool's leading recipe.",
            ablation.method_note(len(splits), whole, (kept, steps), len(bench.held)),
            "The features come from a separate, smaller network, under the strongest L1 penalty that cost it "
            "nothing measurable. The model itself may use any column.",
        ],
    )


def _leader(candidates: Sequence[Candidate], teams: Sequence[Team]) -> tuple[Candidate, float]:
    """The candidate with the largest share of the pool, and the share of its steps that the fit took."""
    if not teams:
        return candidates[0], 1.0
    team = max(teams, key=lambda each: float(each.shares.sum()))

    def likeness(candidate: Candidate) -> tuple[bool, int]:
        shared = set(map(repr, candidate.recipe)) & set(map(repr, team.recipe))
        return candidate.architecture == team.network.architecture, len(shared)

    candidate = max(candidates, key=likeness)
    return replace(candidate, recipe=team.recipe, steps=team.steps), team.steps / candidate.steps


def _target(model: "TableModel", bench: Bench, index: int) -> findings.Target:
    task, values = bench.problem.tasks[index], bench.problem.values[index][bench.held]
    known = findings.from_score(model.scores[index])
    target = findings.Target(model.names[index], in_units=task.from_mean_loss, **known)
    if isinstance(task, Classes):
        return replace(target, labels=values, class_names=model.classes[index])
    return replace(
        target, values=values, to_amounts=lambda opinions: task.predict(torch.from_numpy(opinions))
    )


def _input_names(schema: Schema, encoder: Encoder) -> list[str]:
    """The column behind each number and each flag that the network reads."""
    numbers = [schema.number_sources[index] for index in (*encoder.order, *encoder.gappy)]
    return numbers + [schema.category_names[index] for index in encoder.flagged[0]]
