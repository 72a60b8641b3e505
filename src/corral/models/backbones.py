"""Pretrained models of any kind of input: loading one without running its code, and keeping it whole."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from corral.core.randomness import seeded
from corral.errors import CorralError
from corral.models.hub import CARD_FILE, CONFIG_FILE

_UNKNOWN_LICENCE = "not stated"


@dataclass(frozen=True, eq=False)
class Backbone:
    """A frozen ``transformers`` model without its head, in float32."""

    name: str
    licence: str
    model: nn.Module

    @classmethod
    def load(cls, name: str, folder: Path, part: str | None = None, licence: str | None = None) -> "Backbone":
        """Read what ``save_pretrained`` wrote.

        Args:
            part: The key of the config, such as ``"vision_config"``, of the part to take if it has several.
            licence: The one to name if the folder has no model card that does.
        """
        from safetensors import SafetensorError
        from transformers import AutoConfig, AutoModel

        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            with _quietly():
                config = AutoConfig.from_pretrained(folder, **options)
                model, loading = AutoModel.from_pretrained(
                    folder,
                    config=getattr(config, part or "", config),
                    use_safetensors=True,
                    attn_implementation=None,  # a config can name a kernel on the hub, which is code
                    dtype=torch.float32,
                    output_loading_info=True,
                    **options,
                )
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise CorralError(
                f"A backbone must load with transformers alone, and with no code of its own, but {name!r} "
                f"does not ({reason}). Choose another."
            ) from error
        # A classifier's checkpoint has no pooler, and features are taken before it.
        if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
            raise CorralError(
                f"A backbone needs all its weights, but {name!r} lacks {missing[0]!r}. Save it again."
            )
        return cls(name, _licence(folder) or licence or _UNKNOWN_LICENCE, model.eval().requires_grad_(False))

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Named as in a checkpoint, since a module's own names change between releases of its library."""
        import safetensors.torch

        with tempfile.TemporaryDirectory() as name, _quietly():
            self.model.save_pretrained(name)  # type: ignore[operator]
            config = json.loads(Path(name, CONFIG_FILE).read_bytes())
            shards = [safetensors.torch.load(each.read_bytes()) for each in Path(name).glob("*.safetensors")]
        tensors = {key: values for shard in shards for key, values in shard.items()}
        return {"name": self.name, "licence": self.licence, "config": config}, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "Backbone":
        """The inverse of ``export``. It reads no file and asks no server."""
        from transformers import CONFIG_MAPPING, MODEL_MAPPING

        with _quietly():
            config = CONFIG_MAPPING[settings["config"]["model_type"]].from_dict(_built_in(settings["config"]))
            architecture: Any = MODEL_MAPPING[type(config)]
            model = architecture.from_pretrained(
                None, config=config, state_dict=tensors, dtype=torch.float32, local_files_only=True
            )
        return cls(settings["name"], settings["licence"], model.eval().requires_grad_(False))

    def __reduce__(self) -> tuple[Any, ...]:
        """``transformers`` puts hooks on a model that do not pickle."""
        return Backbone.restore, self.export()


def _built_in(config: dict[str, Any]) -> dict[str, Any]:
    """A config can name an attention kernel on the hub, which is code."""
    return {key: value for key, value in config.items() if "implementation" not in key}


def _licence(folder: Path) -> str | None:
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        card = metadata_load(folder / CARD_FILE) or {}
    except (OSError, ValueError, YAMLError):
        return None
    licence = card.get("license_name") or card.get("license")
    return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)


@contextmanager
def _quietly() -> Iterator[None]:
    """With no progress bar, no list of the head's unused weights, and no draw from the global generator."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if bars:
        logging.disable_progress_bar()
    try:
        with seeded(0), torch.device("cpu"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
