"""What a search for a pretrained model hands back."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from corral.report.modules import AblationSpec, Control
from corral.trials.types import TrialConfig
from corral.tuning.found import REPORT_STEPS, Found, row_of, train_settings
from corral.tuning.pretrained.study import PretrainedStudy, Record, Result


def found_by(study: PretrainedStudy, best: Result) -> Found:
    import pandas as pd

    family, trained = study.family, best.scored.trained
    config = replace(trained.trial.config, steps=best.steps)
    trials = pd.DataFrame([trial_row(study, record) for record in study.records])
    trials["winner"] = [record.outcome is study.leader for record in study.records]
    model = family.build(0, best.weights.state).cpu().eval()
    if family.profile.channels_last:  # files of weights need the usual layout
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return Found(
        config.recipe,
        config.lr,
        trained.estimated_loss(),
        trained.estimated_metric(),
        best.steps,
        best.steps,
        config.batch_size,
        best.inverse_temperature,
        study.allowance.budget.interrupted,
        model,
        _settings(study, config),
        trials,
        study.candidates.space,
        _describe(study, best),
        _ablation(study, best),
    )


def trial_row(study: PretrainedStudy, record: Record) -> dict[str, Any]:
    """The columns of any search, and those of fine-tuning."""
    candidate, trained, standing = record.outcome
    row = row_of(
        study.candidates.space,
        study.family.metric,
        record.round,
        trained.trial.config,
        candidate.strengths,
        standing,
    )
    return row | {
        "lr": np.nan if candidate.is_probe else candidate.lr,
        "kind": record.kind,
        "frozen_blocks": candidate.settings.frozen_blocks or 0,
        "layer_decay": candidate.settings.layer_decay,
        "head": candidate.settings.head,
    }


def _settings(study: PretrainedStudy, config: TrialConfig) -> dict[str, Any]:
    family, split = study.family, study.folds.every_row or study.folds.scoring
    settings = train_settings(family, config, config.steps)
    prepare = family.preparation(config, split.train)
    if prepare.head or prepare.frozen.parameters or prepare.frozen.layers:
        settings["prepare"] = prepare
    if family.hastens_new_weights(config):
        settings["parameter_groups"] = family.parameter_groups(config)
    elif config.settings.layer_decay != 1:
        settings["layer_decay"] = config.settings.layer_decay
    return settings


def _ablation(study: PretrainedStudy, best: Result) -> AblationSpec:
    """A probe takes no steps and has no recipe, so if it won, the first fine-tune is examined."""
    candidates, winner = study.candidates, best.scored.candidate
    examined = candidates.first() if winner.is_probe else replace(winner, steps=best.scored.standing.steps)
    controls = [Control("a plain fine-tune", candidates.config(candidates.plain()))]
    if (probe := candidates.probe()) is not None:
        controls.append(Control("the probe", candidates.config(probe)))
    steps = REPORT_STEPS * study.tuner.steps_taken
    return AblationSpec(
        study.family, candidates.config(examined), study.folds.scoring, study.tuner.seed, 1, steps, controls
    )


def _describe(study: PretrainedStudy, best: Result) -> tuple[str, ...]:
    """What the search decided, in plain sentences."""
    notes = [
        *study.warnings,
        _describe_winner(study, best),
        *study.candidates.space.notes,
        *study.folds.notes,
    ]
    resumed = sum(record.outcome.trained.result.resumed for record in study.records)
    from_file = f", of which {resumed} came from the checkpoint" if resumed else ""
    compared = len(study.records) > 1
    if compared:
        notes.append(f"The settings were chosen in {len(study.records)} trials{from_file}.")
    else:
        notes.append("Only one trial ran, so no settings were compared.")
    kinds = {record.kind: record for record in study.records}
    for kind, name in (("probe", "the probe"), ("plain", "a plain fine-tune")):
        if compared and kind in kinds and kinds[kind].outcome is study.leader:
            notes.append(f"A control won: no trial clearly beat {name}.")
    if "plain" not in kinds:
        notes.append("There was no time to try a plain fine-tune.")
    if best.weights.count > 1:
        notes.append(
            "The model is a mean of several runs' weights, as such means did better in validation. Its "
            "estimated loss is that of one run."
        )
    if best.continued:
        notes.append("The scored run went on with every row, in place of a new one.")
    interrupted = study.allowance.budget.interrupted
    if best.scored.trained.trial.split is not study.scoring:
        cause = "The search was interrupted" if interrupted else "The winner could not be trained again"
        notes.append(f"{cause}. The model is the best so far, so its estimated loss is optimistic.")
    elif interrupted:
        notes.append("The final training was interrupted, and the model is the best so far.")
    return tuple(notes)


def _describe_winner(study: PretrainedStudy, best: Result) -> str:
    winner = best.scored.candidate
    settings = winner.settings
    if winner.is_probe:
        return "The model is pretrained, and only its last layer was fitted."
    details = []
    if settings.head == "probe":
        details.append("its last layer was fitted first")
    if settings.frozen_blocks:
        details.append(f"{settings.frozen_blocks} of its {study.family.blocks} blocks stayed frozen")
    if settings.layer_decay != 1:
        details.append(f"the rate fell by a factor of {settings.layer_decay} a block towards the input")
    how = f": {', and '.join(details)}" if details else ""
    return f"The model is pretrained, and was fine-tuned at a rate of {winner.lr:g}{how}."
