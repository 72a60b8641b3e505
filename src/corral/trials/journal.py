"""Finished trials on disk, so that a search or a fit can go on after a kill.

The file is JSON Lines: a header, then one sealed entry a line. A kill can tear only the last line.
"""

import base64
import hashlib
import json
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.atomic import PathLike, replacing_file
from corral.data.ownership import check_replaceable
from corral.errors import CorralWarning
from corral.trials.fingerprints import digest
from corral.trials.types import Evaluation, Snapshot, Trial, TrialResult

_MARK = "corral_checkpoint"
_FORMAT = 2
_RECORDS = {each.__name__: each for each in (Evaluation, Snapshot, TrialResult)}


class Journal:
    """Results and decisions by key. Without a path, nothing is kept.

    Args:
        identity: A digest of the data and the settings. A file with another is not used.
    """

    def __init__(self, path: PathLike | None = None, identity: str = "") -> None:
        self.path = None if path is None else Path(path)
        self._header = json.dumps({_MARK: _FORMAT, "identity": identity}).encode() + b"\n"
        self._entries: dict[str, Any] = {}
        self._intact_bytes = 0
        if self.path is not None:
            check_replaceable(self.path, f'{{"{_MARK}"'.encode(), "checkpoint")
            if self.path.exists():
                self._read(self.path)

    def remembered(self, key: str, value: Any, keep: bool = True) -> Any:
        """What was decided before a kill, or else ``value``. A measured speed would decide otherwise now."""
        if keep and key not in self._entries:
            self._append(key, value)
        return self._entries.get(key, value)

    def result(self, trial: Trial) -> TrialResult | None:
        if not self._entries or (saved := self._entries.get(_key(trial))) is None:
            return None
        return replace(_decoded(saved), resumed=True)

    def add_result(self, trial: Trial, result: TrialResult) -> None:
        """Weights are written only for a trial that keeps them all."""
        if self.path is not None:
            if trial.keep_states != "all":
                result = replace(result, snapshots=[replace(each, state=None) for each in result.snapshots])
            self._append(_key(trial), _encoded(result))

    def _append(self, key: str, value: Any) -> None:
        if self.path is None:
            return
        try:
            self._write(self.path, json.dumps([key, value]).encode())
        except OSError as error:
            # The work matters more than its checkpoint, and the model will need the space.
            with suppress(OSError):
                self.path.unlink()
            warnings.warn(
                f"Cannot write the checkpoint {str(self.path)!r}: {error}. The work goes on without it.",
                CorralWarning,
                stacklevel=2,
            )
            self.path = None

    def _write(self, path: Path, entry: bytes) -> None:
        if not self._intact_bytes:
            with replacing_file(path) as draft:
                self._intact_bytes = draft.write_bytes(self._header)
        with path.open("r+b") as file:
            file.truncate(file.seek(self._intact_bytes))
            self._intact_bytes += file.write(_sealed(entry))

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            lines = list(file)
        header, entries = lines[:1], [line for line in lines[1:] if line.endswith(b"\n")]
        if header != [self._header] or any(line != _sealed(line[_SEAL_LENGTH:-2]) for line in entries):
            warnings.warn(
                f"The checkpoint {str(path)!r} is damaged, or comes from other data or settings. "
                f"The work starts afresh and replaces it.",
                CorralWarning,
                stacklevel=5,
            )
            return
        self._entries = dict(json.loads(line)[1] for line in entries)
        self._intact_bytes = len(self._header) + sum(map(len, entries))


def _sealed(entry: bytes) -> bytes:
    return b'["%s", %s]\n' % (hashlib.sha256(entry).hexdigest().encode(), entry)


_SEAL_LENGTH = len(_sealed(b"")) - 2


def _key(trial: Trial) -> str:
    return digest([trial.config, trial.seed, *trial.split, trial.keep_states])


def _encoded(value: Any) -> Any:
    """JSON values. Arrays and tensors become Base64, so that reading them back runs no code."""
    if isinstance(value, np.ndarray):
        return {"array": _encoded(torch.from_numpy(value))}
    if isinstance(value, Tensor):
        data = base64.b64encode(
            value.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data
        ).decode()
        return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape), data]}
    if type(value).__name__ in _RECORDS:
        return {type(value).__name__: _encoded(vars(value))}
    if isinstance(value, dict):
        return {"dict": {key: _encoded(item) for key, item in value.items()}}
    return [_encoded(item) for item in value] if isinstance(value, list) else value


def _decoded(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return [_decoded(item) for item in saved] if isinstance(saved, list) else saved
    ((kind, content),) = saved.items()
    if kind == "dict":
        return {key: _decoded(item) for key, item in content.items()}
    if kind == "array":
        return _decoded(content).numpy()
    if kind == "tensor":
        dtype, shape, data = getattr(torch, content[0]), content[1], bytearray(base64.b64decode(content[2]))
        return (
            torch.frombuffer(data, dtype=dtype).view(shape)
            if data
            else torch.empty(shape, dtype=dtype, device="cpu")
        )
    return _RECORDS[kind](**_decoded(content))
