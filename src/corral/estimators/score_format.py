"""An estimated score's form in a saved folder."""

from typing import Any

from corral.validation.estimates import Score

# In the order of the fields.
_KEYS = ("loss_name", "loss", "interval", "constant_loss", "skill_name", "skill", "constant_skill", "rows")


def score_to_json(score: Score) -> dict[str, Any]:
    return dict(zip(_KEYS, vars(score).values(), strict=True))


def score_from_json(saved: dict[str, Any]) -> Score:
    values: dict[str, Any] = saved | {"interval": tuple(saved["interval"])}
    return Score(*(values[key] for key in _KEYS))
