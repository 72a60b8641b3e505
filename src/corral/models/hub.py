"""Finding a pretrained model's files in a folder, in the Hugging Face cache or on the hub."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from corral.errors import CorralError

Result = TypeVar("Result")

CARD_FILE = "README.md"
CONFIG_FILE = "config.json"

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_ANSWER_SECONDS = 5.0


class BackboneUnavailableError(CorralError):
    """The files could not be had, though nothing need be wrong with them."""


@dataclass(frozen=True)
class BackboneSource:
    """Where a backbone's files are.

    Attributes:
        name: Its name on the hub, or the name of its folder without the rest of the path.
        folder: ``None`` if there are ``files`` to download first, of ``download_bytes`` in all.
    """

    name: str
    folder: Path | None
    files: tuple[str, ...] = ()
    download_bytes: int = 0

    def fetch(self, seconds: float | None = None) -> Path:
        """The folder, after any download."""
        if self.folder is not None:
            return self.folder
        from huggingface_hub import hf_hub_download

        def download() -> list[str]:
            return [hf_hub_download(self.name, file) for file in self.files]

        return Path(_ask_hub(self.name, download, seconds)[0]).parent


def locate(name: str | os.PathLike[str], extra_files: Iterable[str] = ()) -> BackboneSource:
    """Download nothing yet. The hub is asked only if the cache lacks something.

    Args:
        extra_files: The names of files that are wanted if they exist, such as a tokenizer's.
    """
    if (folder := Path(name).expanduser()).is_dir():
        _check_files(str(name), [each.name for each in folder.iterdir()])
        return BackboneSource(folder.resolve().name, folder)
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    name = str(name)
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise CorralError(
            f"A backbone is a folder or a name on the Hugging Face hub, but {name!r} is neither. Check it."
        ) from None
    # The weights, or the index of their shards, come last in a download.
    weights = (try_to_load_from_cache(name, file) for file in _WEIGHT_FILES[:2])
    cached = next((Path(each).parent for each in weights if isinstance(each, str)), None)
    wanted = [CONFIG_FILE, CARD_FILE, *extra_files]
    if cached is not None and all(try_to_load_from_cache(name, file) is not None for file in wanted):
        return BackboneSource(name, cached)
    try:
        return _ask_hub(name, lambda: _on_hub(name, wanted), _ANSWER_SECONDS)
    except BackboneUnavailableError:
        if cached is None or not (cached / CONFIG_FILE).is_file():
            raise
        return BackboneSource(name, cached)


def _on_hub(name: str, wanted: list[str]) -> BackboneSource:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info, try_to_load_from_cache

    info = model_info(name, timeout=_ANSWER_SECONDS)
    names = [each.rfilename for each in info.siblings or ()]
    _check_files(name, names)
    weights = sorted(filter(_is_weights, names))
    size = sum(
        get_hf_file_metadata(hf_hub_url(name, file), timeout=_ANSWER_SECONDS).size or 0
        for file in weights
        if try_to_load_from_cache(name, file, revision=info.sha) is None
    )
    return BackboneSource(name, None, (*(file for file in wanted if file in names), *weights), size)


def _is_weights(file: str) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in _WEIGHT_FILES)


def _check_files(name: str, files: list[str]) -> None:
    if CONFIG_FILE not in files or not any(map(_is_weights, files)):
        lacking = _WEIGHT_FILES[0] if CONFIG_FILE in files else CONFIG_FILE
        raise CorralError(
            f"A backbone needs {CONFIG_FILE} and weights as safetensors, since other formats can run code, "
            f"but {name!r} has no {lacking}. Write them with its save_pretrained, or choose another."
        )


def _ask_hub(name: str, request: Callable[[], Result], seconds: float | None) -> Result:
    """On a thread of its own, as a client's timeout covers neither name resolution nor its retries."""
    answer: Future[Result] = Future()

    def run() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return answer.result(seconds)
    except CorralError:
        raise
    except Exception as error:  # each release of the hub's client raises another HTTP library's errors
        reason = str(error).partition("\n")[0] or "it took too long"
        raise BackboneUnavailableError(
            f"The backbone {name!r} is no folder, and could not be had from the Hugging Face hub ({reason}). "
            f"Check the name and the connection, or give a folder that holds it."
        ) from error
