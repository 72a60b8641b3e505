"""Generated tables with a known signal."""

import numpy as np
import pandas as pd


def mixed_table(rows=300, seed=0):
    """A frame of every kind of column, and a signal that depends on three of them."""
    rng = np.random.default_rng(seed)
    size, colour, member = (
        rng.normal(size=rows),
        rng.choice(["red", "green", "blue"], rows),
        rng.random(rows) < 0.5,
    )
    frame = pd.DataFrame(
        {
            "id": [f"row-{seed}-{index}" for index in range(rows)],
            "size": 1e12 + size * 1e9,
            "tiny": rng.normal(size=rows) * 1e-30,
            "colour": colour,
            "member": member,
            "grade": pd.Categorical(rng.choice(["a", "b", None], rows)),
            "visits": pd.array(
                np.where(rng.random(rows) < 0.2, None, rng.integers(9, size=rows)), dtype="Int64"
            ),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D"),
            "empty": np.nan,
        }
    )
    return frame, size + (colour == "red") - member
