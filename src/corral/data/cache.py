"""An array that is gathered in memory if it fits there, and is otherwise mapped from a temporary file."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable

import numpy as np

from corral.data.limits import available_memory
from corral.errors import CorralError

_MEMORY_SHARE = 0.5
_WITHOUT_A_MEASURE = 4 * 10**9  # bytes taken to be available where the system does not say
_ON_DISK = "/var/tmp"  # on many systems /tmp is itself memory


def collect(blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
    """Blocks of rows as one array of ``shape``. ``what`` names it in errors."""
    size, available = math.prod(shape) * dtype.itemsize, available_memory()
    if size > _MEMORY_SHARE * (_WITHOUT_A_MEASURE if available is None else available):
        return _mapped(blocks, shape, dtype, f"{what} needs a cache of {size / 1e6:,.0f} MB")
    array, start = np.empty(shape, dtype), 0
    for block in blocks:
        array[start : start + len(block)] = block
        start += len(block)
    return array


def _mapped(blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype, need: str) -> np.ndarray:
    """The file has no name, so it goes with the array, even if the process is killed."""
    folder = (
        _ON_DISK if "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK) else tempfile.gettempdir()
    )
    try:
        if (free := shutil.disk_usage(folder).free) < math.prod(shape) * dtype.itemsize:
            raise OSError(f"{free / 1e6:,.0f} MB is free")
        with tempfile.TemporaryFile(dir=folder) as file:
            for block in blocks:  # through the map, a full disk would kill the process
                file.write(block.astype(dtype).tobytes())
            file.flush()
            return np.memmap(file, dtype, "r+", shape=shape)
    except OSError as error:
        raise CorralError(
            f"{need}, which {folder!r} cannot hold ({error}). Set TMPDIR to a folder with room, "
            f"or fit on a sample."
        ) from error
