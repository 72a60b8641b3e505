"""Seeded 12 × 12 drawings whose classes are known to survive a mirror, or not to."""

import numpy as np

_ROWS, _COLUMNS = np.mgrid[-1:1:12j, -1:1:12j]
SHAPES = {
    "bar": abs(_COLUMNS) < 0.3,
    "ring": abs(np.hypot(_ROWS, _COLUMNS) - 0.6) < 0.2,
    "dash": abs(_ROWS) < 0.3,
    "cross": abs(abs(_ROWS) - abs(_COLUMNS)) < 0.2,
    "roof": abs(_ROWS + 0.7) < 0.25,
    "floor": abs(_ROWS - 0.7) < 0.25,
    "slash": abs(_ROWS + _COLUMNS) < 0.3,
    "backslash": abs(_ROWS - _COLUMNS) < 0.3,
}


def drawings(names, count=120, seed=0):
    random = np.random.default_rng(seed)
    labels = np.resize(names, count)
    images = np.stack([SHAPES[name] for name in labels]) * 150 + random.integers(100, size=(count, 12, 12))
    return images.astype(np.uint8), labels
