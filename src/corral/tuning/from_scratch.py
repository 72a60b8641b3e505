"""Sizing the search of a model that trains from scratch: its batches, optimizer, rounds and final length."""

import math
from dataclasses import asdict, replace

from torch import nn

from corral.core.trees import tensors
from corral.families.module import ModuleFamily
from corral.training.muon import MuonAdam, suits_muon
from corral.training.setup import MakeOptimizer
from corral.tuning.folds import batch_size_for
from corral.tuning.planning import RacePlan, counted_plan
from corral.tuning.progress import SearchProgress
from corral.tuning.proposals import takes_step
from corral.tuning.rates import Rates, usual_rates
from corral.tuning.space import Space
from corral.tuning.study import Study

_ROUNDS = 4
_EPOCHS = 60
_FEWEST_STEPS, _MOST_STEPS = 300, 20_000
_TIMED_EPOCHS = 300
_FEWEST_TIMED_STEPS = 2000
_FINAL_SHARE = 0.6
_SMALL_REACH = 4  # a small network's final training, in lengths of its trials
_AMPLE_EPOCHS = 20
_MANY_TARGETS = 16
_SMALLEST_BATCH = 16
_TRUSTED_STEPS = 150


def with_timed_batches(family: ModuleFamily) -> ModuleFamily:
    """The batch size that learns most in a given time.

    A small network's step costs much the same whatever its rows, so more of them buy more trials. Rows with
    many targets each, as in a language model, give a steady gradient from fewer.
    """
    size, example = family.setup.batch_size, family.example
    if family.profile.stacks:
        larger = _with(family, batch_size=batch_size_for(family.data.rows, cheap_rows=True))
        return larger if larger.profile.stacks else family
    if sum(each[0].numel() for each in tensors(example.y)) >= _MANY_TARGETS and size > _SMALLEST_BATCH:
        return _with(family, batch_size=size // 2)
    return family


def with_best_optimizer(family: ModuleFamily, space: Space) -> ModuleFamily:
    """Convolutions learn faster under Muon, unless a part needs Adam's steps."""
    if not any(map(suits_muon, family.build(0).parameters())):
        return family
    muon = family.changed(setup=replace(family.setup, optimizer=MuonAdam))
    return muon if takes_step(muon, *space.fixed, *(each.part for each in space.ranges)) else family


def rates_for(family: ModuleFamily, optimizer: MakeOptimizer | None, chose_batch: bool) -> Rates:
    """``optimizer`` is the user's, and ``chose_batch`` says whether the batch size is the search's own."""
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in family.build(0).modules())
    batch_factor = family.setup.batch_size / batch_size_for(family.data.rows) if chose_batch else 1.0
    return usual_rates(optimizer, family.profile.weights, recurrent, batch_factor)


def conduct(study: Study, epochs: int | None, rounds: int | None, progress: SearchProgress) -> None:
    """Race, and train the winner."""
    setup = study.family.setup
    per_epoch = len(study.folds.scoring.train) / (setup.batch_size * setup.accumulation)
    longest = math.ceil((epochs or 0) * per_epoch)
    if study.budget.deadline is not None:
        _conduct_in_time(
            study, longest or max(round(_TIMED_EPOCHS * per_epoch), _FEWEST_TIMED_STEPS), per_epoch, rounds
        )
        return
    longest = longest or min(max(round(_EPOCHS * per_epoch), _FEWEST_STEPS), _MOST_STEPS)
    plan = counted_plan(longest, rounds or _ROUNDS, study.stacked)
    progress.expect(plan, rounds or _ROUNDS)
    study.run_race(plan, rounds or _ROUNDS, None, 0.0)
    study.check_dependence(longest)
    study.finish(longest)


def _conduct_in_time(study: Study, longest: int, per_epoch: float, rounds: int | None) -> None:
    budget, stacks, in_turn = study.budget, study.family.stack_size > 1, study.final_runs_in_turn()
    most_seconds = budget.seconds_left(_FINAL_SHARE) or 0
    speed = study.measure_speed(stack=True)
    alone = study.measure_speed(stack=False) if stacks else speed
    affordable, ample = max(int(most_seconds / alone.seconds_a_step), 1), math.ceil(_AMPLE_EPOCHS * per_epoch)
    # A small network gains less from more length than from a recipe that was tried near its length.
    small = stacks and affordable // in_turn >= ample
    # Very short trials favour high rates and weak recipes, and mislead more than they tell. Only where no
    # rate is known to be near the best do they beat spending their time on the final training.
    known_rate = study.rates.first is not None or study.rates.scale.first == study.rates.scale.last
    options = {"fewest_steps": _TRUSTED_STEPS} if known_rate and not small and rounds is None else {}

    def plan_for(final_steps: int) -> tuple[RacePlan, float]:
        final_seconds = min(alone.seconds(final_steps) * in_turn, most_seconds)
        race_seconds = (budget.seconds_left(0.97) or 0) - final_seconds
        return study.timed_plan(speed, race_seconds, final_steps, **options), final_seconds

    plan, final_seconds = plan_for(min(longest, affordable // in_turn if small else affordable))
    if not plan.rungs:
        plan = replace(plan, final_steps=min(longest, round(affordable / _FINAL_SHARE)))
    elif small:
        plan, final_seconds = plan_for(min(max(_SMALL_REACH * plan.rungs[-1][1], ample), plan.final_steps))
        longest = min(longest, 2 * plan.final_steps)
    plan = RacePlan(**study.journal.remembered("plan", asdict(plan), keep=not budget.interrupted))
    study.run_race(plan, rounds, speed, final_seconds)
    study.check_dependence(longest)
    study.finish(longest, alone, one_model=not small)


def _with(family: ModuleFamily, batch_size: int) -> ModuleFamily:
    return replace(family, setup=replace(family.setup, batch_size=batch_size))
