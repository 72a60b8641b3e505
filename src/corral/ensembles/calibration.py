"""Temperature scaling. Guo et al., "On calibration of modern neural networks", 2017."""

from torch import Tensor

_LOWEST, _HIGHEST = 0.25, 4.0
_PULL_TO_ONE = 4.0  # the precision of a prior around 1, so that a few rows cannot make it extreme
_NEWTON_STEPS = 6


def fit_sharpness(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> float:
    """The inverse temperature β that minimises the log loss of softmax(β·log p)."""
    weights = weights / weights.mean()
    chosen = log_probabilities.gather(1, labels[:, None]).squeeze(1)
    sharpness = 1.0
    for _ in range(_NEWTON_STEPS):
        weighted = (sharpness * log_probabilities).softmax(1) * log_probabilities
        mean = weighted.sum(1)
        variance = (weighted * log_probabilities).sum(1) - mean.square()
        slope = float(weights @ (mean - chosen)) + _PULL_TO_ONE * (sharpness - 1)
        step = slope / (float(weights @ variance) + _PULL_TO_ONE)
        sharpness = min(max(sharpness - step, sharpness / 1.5, _LOWEST), _HIGHEST)
    return sharpness
