"""A learnable table of any length, for the benchmarks that need more rows than public tables have."""

import numpy as np
import pandas as pd

NUMBERS = 38
LEVELS = (2, 3, 3, 4, 5, 8, 12, 20, 40, 100, 300, 1000)

_TERMS = 12  # of each kind
_GAPPY, _GAP_SHARE = 6, 0.1


def mixed_task(rows: int, seed: int, task: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """50 columns and a noisy binary target. ``task`` picks the rule, and ``seed`` the rows.

    The rule adds up terms that suit trees (conjunctions of thresholds, effects of categories) and
    terms that suit networks (waves, products, oblique ridges) in equal numbers.
    """
    draw, rule = np.random.default_rng([1, seed]), np.random.default_rng([2, task])
    latent = draw.standard_normal((NUMBERS, rows), np.float32)
    codes = [(levels * draw.random(rows, np.float32) ** 2).astype(np.int16) for levels in LEVELS]
    logit = np.zeros(rows, np.float32)
    for own, levels in zip(codes, LEVELS, strict=True):
        a, b, c = latent[rule.choice(NUMBERS, 3, replace=False)]
        cuts = rule.normal(-0.3, 0.5, 3)
        logit += rule.normal(0, 1.5) * ((a > cuts[0]) & (b > cuts[1]) & (c > cuts[2]))
        logit += rule.normal(0, 0.4, levels)[own]
        logit += rule.normal(0, 0.4, levels)[own] * (latent[rule.integers(NUMBERS)] > 0)
    for _ in range(_TERMS):
        a, b, c, *ridge = latent[rule.choice(NUMBERS, 7, replace=False)]
        logit += rule.normal(0, 0.6) * np.sin(rule.uniform(1, 3) * a)
        logit += rule.normal(0, 0.4) * b * c
        logit += rule.normal(0, 0.6) * np.tanh(rule.normal(size=4).astype(np.float32) @ ridge)
    y = (logit + draw.logistic(size=rows) > 0).astype(np.int8)

    latent[::3] = np.exp(latent[::3])
    latent[1::6] = np.round(latent[1::6] * 10)
    for column in latent[:_GAPPY]:
        column[draw.random(rows) < _GAP_SHARE] = np.nan
    frame = pd.DataFrame(latent.T, columns=[f"amount{index}" for index in range(NUMBERS)], copy=False)
    for index, (own, levels) in enumerate(zip(codes, LEVELS, strict=True)):
        frame[f"category{index}"] = pd.Categorical.from_codes(own, [f"level{k}" for k in range(levels)])
    return frame, y
