"""A search's finished trials on disk, so that it can go on after a kill."""

import hashlib
import json
import re
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from corral.data.atomic import PathLike, replacing_file
from corral.data.ownership import check_replaceable

_MARK = "corral_checkpoint"
_FORMAT = 1


class Journal:
    """JSON values by key. Without a path they are only held in memory.

    Args:
        identity: A digest of the data and the settings. A file with another is not used.
    """

    def __init__(self, path: PathLike | None = None, identity: str = "") -> None:
        self.path, self.identity = path, identity
        self.entries: dict[str, Any] = {}
        self._writing = threading.Lock()
        if path is not None:
            check_replaceable(path, f'{{"{_MARK}"'.encode(), "checkpoint")
            if Path(path).exists():
                self.entries = self._read(Path(path))

    def add(self, key: str, value: Any) -> None:
        with self._writing:
            self.entries[key] = value
            if self.path is not None:
                content = {_MARK: _FORMAT, "seal": self._seal(self.entries), "entries": self.entries}
                with replacing_file(self.path) as draft:
                    draft.write_text(json.dumps(content), encoding="utf-8")

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
            if content["seal"] == self._seal(content["entries"]):
                return content["entries"]
        except (ValueError, KeyError):
            pass
        warnings.warn(
            f"The checkpoint {str(path)!r} is damaged, or comes from other data or settings. "
            f"The search starts afresh and replaces it.",
            stacklevel=5,
        )
        return {}

    def _seal(self, entries: dict[str, Any]) -> str:
        return digest([_FORMAT, self.identity, json.dumps(entries)])


def digest(values: Iterable[Any]) -> str:
    """Of tensors by their contents, of functions by their code, and of the rest as it prints."""
    hashed = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            hashed.update(f"{value.dtype}{value.shape}".encode())
            rows = torch.atleast_1d(value.detach())  # flattening would copy all of a permuted tensor
            for block in rows.split(max(2**22 * len(rows) // max(rows.numel(), 1), 1)):
                flat = block.cpu().clone(memory_format=torch.contiguous_format).view(-1)
                hashed.update(flat.view(torch.uint8).numpy())
        else:
            hashed.update(_described(value).encode())
    return hashed.hexdigest()


def _described(value: Any) -> str:
    """Text that is the same in another process, so it holds no address."""
    if code := getattr(value, "__code__", None):
        constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
        return f"{value.__qualname__}{code.co_code.hex()}{code.co_names}{constants}"
    if isinstance(value, dict):
        return str({key: _described(item) for key, item in value.items()})
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
