"""Sizing a search for a pretrained model, and starting it."""

import math
import sys
from contextlib import suppress
from dataclasses import replace

from torch import nn

from corral.core import Recipe
from corral.core.modes import evaluating
from corral.core.network import call
from corral.families.head import find_probe
from corral.families.module import ModuleFamily
from corral.families.pretrained import PretrainedFamily
from corral.families.template import Template
from corral.models.convolutional import to_channels_last
from corral.training.budget import Budget
from corral.training.loop import linear_decay
from corral.training.progress import ProgressBar
from corral.trials.journal import Journal
from corral.trials.runner import TrialRunner
from corral.trials.types import NO_ROWS, Trial, TrialConfig
from corral.tuning.folds import Folds
from corral.tuning.found import Found
from corral.tuning.pretrained.allowance import Allowance
from corral.tuning.pretrained.candidates import Candidates
from corral.tuning.pretrained.defaults import (
    plain_epochs,
    plain_rate,
    propose_for_pretrained,
    steps_per_epoch,
)
from corral.tuning.pretrained.detection import free_copies
from corral.tuning.pretrained.results import found_by, trial_row
from corral.tuning.pretrained.study import PretrainedStudy
from corral.tuning.pretrained.tuner import FineTuner
from corral.tuning.progress import SearchProgress
from corral.tuning.request import Request
from corral.tuning.space import Space

_PLAIN_FINE_TUNES = 8  # the work of a search without a time limit
_ROUNDS = 2
_TIMED_ROUNDS = 6
_LONGEST = 8  # times a plain fine-tune
_WARMUP = 0.1
_LARGEST_BATCH = 32
_TIMING_STEPS = 4
_FEWEST_VALIDATION_ROWS = 32
# Shares of the time or the work that is left.
_TIMING_SHARE = 0.015
_FEATURES_SHARE = 0.2
_PENALTY_SHARE = 0.03
_TRIAL_SHARE = 0.16
_ADAPTER_TRIAL_SHARE = 0.11  # frozen blocks cannot make their trials cheaper, so these are shorter
_GUARD_SHARE = 0.04
_VALIDATION_SHARE = 0.05


def search_pretrained(
    given: ModuleFamily, template: Template, folds: Folds, request: Request, budget: Budget, bar: ProgressBar
) -> Found:
    family = _pretrained_family(given, template, request.chose_batch)
    if family.profile.channels_last:
        to_channels_last(template.model)  # or each trial would convert the frozen weights
    runner = TrialRunner(family, request.workers, budget)
    allowance = _measure_speed(family, runner, folds)
    if request.verbose and request.time_limit is None:
        print(_expected_time(allowance.seconds(allowance.left)), file=sys.stderr, flush=True)
    space = Space(propose_for_pretrained(family) if request.space is None else request.space, request.fixed)
    journal = request.journal(family, folds, space, request.rates)
    family, progress = _with_probe(family, folds, budget, journal), SearchProgress(bar, budget)
    runner = replace(runner, family=family, journal=journal, on_steps=progress.advance)
    if request.time_limit is None:
        bar.update(total=allowance.work)
        runner = replace(runner, on_steps=lambda _: bar.update(allowance.spent))
    share = _TRIAL_SHARE if template.tunable else _ADAPTER_TRIAL_SHARE
    study = PretrainedStudy(
        _size_trials(family, runner, allowance, folds, space, request, share),
        folds,
        lambda record: request.announce(trial_row(study, record), progress, family.metric),
        warnings=request.warnings,
    )
    guard = bool(template.tunable) and not request.told_pretrained and request.rates is None
    with suppress(KeyboardInterrupt), budget.interruptible():
        study.run(request.rounds or (_ROUNDS if request.time_limit is None else _TIMED_ROUNDS), guard)
    family.forget_activations()
    if study.best is None:
        raise KeyboardInterrupt
    return found_by(study, study.best)


def learns_from_scratch(
    given: ModuleFamily, template: Template, folds: Folds, request: Request, budget: Budget
) -> bool:
    """For weights that look untrained: whether a from-scratch rate does as well as a fine-tuning one."""
    family = _pretrained_family(given, template, request.chose_batch)
    runner = TrialRunner(family, request.workers, budget)
    allowance = _measure_speed(family, runner, folds)
    request = replace(request, rates=None, epochs=None)
    tuner = _size_trials(family, runner, allowance, folds, Space(request.fixed), request, _GUARD_SHARE)
    split, guard = tuner.shortened(folds.racing[0]), tuner.candidates.guard()
    gentle = replace(guard, lr=plain_rate(family))
    fast, slow = (tuner.score(each, split, keep_state=False) for each in (guard, gentle))
    return fast is None or slow is None or not slow[0].beats(fast[0])


def space_for(given: ModuleFamily, template: Template) -> Space:
    return propose_for_pretrained(_pretrained_family(given, template, given.data.batch_size is None))


def _pretrained_family(family: ModuleFamily, template: Template, chose_batch: bool) -> PretrainedFamily:
    """With warm-up, linear decay and clipping, where the user gave no others."""
    if any(map(nn.parameter.is_lazy, template.model.parameters())):
        with evaluating(template.model) as model:
            call(model, family.example.x)
    setup = family.setup
    setup = replace(
        setup,
        schedule=linear_decay,
        warmup=setup.warmup or _WARMUP,
        max_grad_norm=setup.max_grad_norm or 1.0,
        batch_size=min(setup.batch_size, _LARGEST_BATCH) if chose_batch else setup.batch_size,
    )
    return PretrainedFamily(
        template, family.data, setup, family.metric, family.valid, family.unlabelled, family.units
    )


def _measure_speed(family: PretrainedFamily, runner: TrialRunner, folds: Folds) -> Allowance:
    plain_steps = plain_epochs(family) * steps_per_epoch(family, family.data.rows)
    allowance = Allowance(runner.budget, _PLAIN_FINE_TUNES * plain_steps)
    config = TrialConfig(Recipe(), plain_rate(family), _TIMING_STEPS, family.setup.batch_size)
    trial = Trial(config, folds.scoring._replace(validation=NO_ROWS), seed=0)
    free_copies(family.template.model)
    (result,) = runner.run([trial], seconds=runner.budget.seconds_left(_TIMING_SHARE))
    allowance.measure(result.steps, result.steps * result.step_seconds)
    free_copies(family.template.model)
    return allowance


def _with_probe(family: PretrainedFamily, folds: Folds, budget: Budget, journal: Journal) -> PretrainedFamily:
    reading = Budget(budget.seconds_left(_FEATURES_SHARE))
    probe = find_probe(family.template, family.data, family.loss, family.setup.batch_size, reading)
    if probe is None:
        return family
    choosing = Budget(budget.seconds_left(_PENALTY_SHARE))
    penalty = journal.remembered("penalty", probe.best_penalty(folds.scoring.train, family.units, choosing))
    return family.changed(probe=probe, penalty=penalty)


def _size_trials(
    family: PretrainedFamily,
    runner: TrialRunner,
    allowance: Allowance,
    folds: Folds,
    space: Space,
    request: Request,
    share: float,
) -> FineTuner:
    """A trial is as long as a plain fine-tune, or under a time limit at most ``share`` of the work."""
    per_epoch, setup = steps_per_epoch(family, len(folds.racing[0].train)), family.setup
    most_steps = math.ceil((request.epochs or _LONGEST * plain_epochs(family)) * per_epoch)
    steps, rows = min(math.ceil(plain_epochs(family) * per_epoch), most_steps), len(family.units)
    if request.time_limit is not None:
        steps = max(min(steps, int(share * allowance.left)), 1)
        affordable = int(_VALIDATION_SHARE * allowance.left * setup.batch_size * setup.accumulation)
        rows = max(affordable, _FEWEST_VALIDATION_ROWS)
    steps, rows = runner.journal.remembered("sizes", [steps, rows])
    candidates = Candidates(family, space, request.rates, steps, most_steps)
    return FineTuner(family, runner, candidates, allowance, request.seed, rows)


def _expected_time(seconds: float) -> str:
    if seconds < 90:
        time = f"{math.ceil(seconds)} s"
    elif seconds < 90 * 60:
        time = f"{seconds / 60:.0f} minutes"
    else:
        time = f"{seconds / 3600:.1f} hours"
    return (
        f"The model is pretrained. Searching is expected to take about {time}, the time of "
        f"{_PLAIN_FINE_TUNES} plain fine-tunes. Set time_limit= to change that."
    )
