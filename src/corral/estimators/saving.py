"""Saved models: a folder of JSON and safetensors, so that loading one runs no code from it."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from corral.data.atomic import PathLike, check_folder, replacing_folder
from corral.errors import CorralError
from corral.report import page

FORMAT = 2
SETTINGS_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
REPORT_FILE = "report.html"

_OUR_FILES = {SETTINGS_FILE, WEIGHTS_FILE, REPORT_FILE, ".DS_Store", "Thumbs.db"}
_MARK = "corral_format"
_FORMAT_2_KEYS = ("linear", "ngrams", "probe")  # settings that a reader of format 1 would pass over


class Saved(NamedTuple):
    """An estimator as plain data. ``kind`` is the name of its class."""

    kind: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def check_destination(path: PathLike) -> None:
    """Fail now if a model could not be saved at ``path``."""
    check_folder(path, _is_saved_model)


def write_folder(path: PathLike, saved: Saved) -> None:
    """Write a model whole or not at all, in place of nothing or of an earlier model."""
    import safetensors.torch

    tensors = {name: values.detach().cpu().contiguous() for name, values in saved.tensors.items()}
    weights = safetensors.torch.save(tensors)
    oldest_format = 2 if saved.settings.keys() & _FORMAT_2_KEYS else 1
    content = {_MARK: oldest_format, "kind": saved.kind, "settings": json.loads(json.dumps(saved.settings))}
    text = json.dumps(content | {"sha256": _digest(content, weights)}, indent=1, allow_nan=False)
    with replacing_folder(path, _is_saved_model) as draft:
        (draft / WEIGHTS_FILE).write_bytes(weights)
        (draft / SETTINGS_FILE).write_text(text, encoding="utf-8")


def read_folder(path: PathLike) -> Saved:
    """Read a model, refusing one that is incomplete, altered or from a newer release."""
    import safetensors.torch

    folder = Path(path)
    if not (folder / SETTINGS_FILE).is_file():
        raise CorralError(
            f"A saved model is a folder that holds {SETTINGS_FILE}, but {str(path)!r} is not. "
            f"Give the folder that `corral fit --out` or `save` wrote."
        )
    try:
        content = json.loads((folder / SETTINGS_FILE).read_bytes())
        newer = content[_MARK] > FORMAT
        if not newer:
            weights = (folder / WEIGHTS_FILE).read_bytes()
            if content.pop("sha256") != _digest(content, weights):
                raise ValueError("its checksum does not match")
            return Saved(content["kind"], content["settings"], safetensors.torch.load(weights))
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    raise CorralError(
        f"This Corral reads models up to format {FORMAT}, but {str(path)!r} has format {content[_MARK]}. "
        f"Upgrade Corral."
    )


def damaged(path: PathLike, cause: Exception) -> CorralError:
    return CorralError(
        f"The model in {str(path)!r} is cut short or altered ({cause}). Copy it again, or fit anew."
    )


def _digest(content: dict[str, Any], weights: bytes) -> str:
    """Over the parsed settings, so that a change of line ends or indentation is no damage."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode() + weights).hexdigest()


def _is_saved_model(folder: Path) -> bool:
    try:
        page.check_destination(folder / REPORT_FILE)
    except CorralError:  # a page of the user's own
        return False
    settings = folder / SETTINGS_FILE
    only_ours = all(entry.name in _OUR_FILES and entry.is_file() for entry in folder.iterdir())
    return only_ours and settings.is_file() and f'"{_MARK}"'.encode() in settings.read_bytes()
