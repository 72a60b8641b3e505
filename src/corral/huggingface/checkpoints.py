"""What a recipe adds to a checkpoint, so that training resumes exactly."""

import warnings
from pathlib import Path
from typing import Any

import torch

from corral.core import Objective
from corral.core.snapshots import load_trainable_state, trainable_state
from corral.errors import CorralError, CorralWarning

STATE_FILE = "recipe_state.pt"


def save_recipe_state(objective: Objective, folder: str) -> None:
    """The model's own files hold the average if there is one, so the weights in training then go here."""
    weights = {} if objective.average is None else trainable_state(objective.model)
    torch.save({"objective": _own_state(objective), "weights": weights}, Path(folder, STATE_FILE))


def load_recipe_state(objective: Objective, folder: str) -> None:
    path = Path(folder, STATE_FILE)
    if not path.is_file():
        warnings.warn(
            f"{folder} holds no {STATE_FILE}, so the recipe's averages, anchors and schedules start anew "
            f"from its weights. To resume exactly, save with this trainer and without save_only_model.",
            CorralWarning,
            stacklevel=2,
        )
        return
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if differing := sorted(_own_state(objective).keys() ^ saved["objective"].keys()):
        raise CorralError(
            f"Resuming needs the recipe that made the checkpoint, but only one of the two has "
            f"{differing[0]}. Give that recipe, or load the checkpoint with from_pretrained and start anew."
        )
    load_trainable_state(objective, saved["objective"])
    load_trainable_state(objective.model, saved["weights"])


def _own_state(objective: Objective) -> dict[str, Any]:
    return {name: values for name, values in objective.state_dict().items() if not name.startswith("model.")}
