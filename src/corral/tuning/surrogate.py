"""A smooth estimate of the score over a space, from every trial of a search.

One fold seldom shows a small gain to be real. A Gaussian process pools such gains over rounds, folds and
neighbouring recipes, and so finds the candidate that holds several at once.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from corral.tuning.sampler import Candidate, Sampler

Round = tuple[int, Mapping[Candidate, float]]
"""The length of a round's runs, and their scores."""

# In positions along a range, but for the last.
_RATE_LENGTH_SCALE = 0.35
_STRENGTH_LENGTH_SCALE = 0.7
_JOINT_LENGTH_SCALE = 0.8
_DOUBLINGS_LENGTH_SCALE = 4.0
_OWN_TO_A_ROUND = 0.15  # the share of the differences that belongs to one fold and seed
_LEVEL_VARIANCE = 25.0
_SIGNALS, _NOISES = (0.03, 0.1, 0.3, 1.0), (0.03, 0.08, 0.2)  # variances, chosen by their likelihood
_CANDIDATES = 300
_CAUTION = 1.0  # standard deviations taken off the favourite's gain
_EXPLORATION = 0.7  # a factor on the posterior's spread


class Surrogate:
    """Scores at the length of the last of ``rounds``, in units of their own. Lower is better."""

    def __init__(self, sampler: Sampler, rounds: Sequence[Round]) -> None:
        self.sampler = sampler
        self._positions = self._locate([candidate for _, scores in rounds for candidate in scores])
        index = np.array([k for k, (_, scores) in enumerate(rounds) for _ in scores])
        doublings = np.log2([steps / rounds[-1][0] for steps, _ in rounds])[index]
        together = index[:, None] == index
        alike = np.exp(-abs(doublings[:, None] - doublings) / _DOUBLINGS_LENGTH_SCALE)
        signal = _kernel(self._positions, self._positions) * (alike + _OWN_TO_A_ROUND * together)
        values = np.concatenate([_warped(np.array(list(scores.values()))) for _, scores in rounds])

        def covariance(variances: tuple[float, float]) -> np.ndarray:
            return variances[0] * signal + variances[1] * np.eye(len(index)) + _LEVEL_VARIANCE * together

        best = min(product(_SIGNALS, _NOISES), key=lambda each: _deviance(covariance(each), values))
        self._signal, self._precision = best[0], np.linalg.inv(covariance(best))
        self._values, self._relevance = values, np.exp(-abs(doublings) / _DOUBLINGS_LENGTH_SCALE)

    def gains(self, candidates: Sequence[Candidate], over: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """By how much each candidate is expected to beat ``over``, and the covariance of that."""
        positions = self._locate([over, *candidates])
        cross = self._signal * _kernel(positions, self._positions) * self._relevance
        weights = cross @ self._precision
        mean, joint = weights @ self._values, self._signal * _kernel(positions, positions) - weights @ cross.T
        return mean[0] - mean[1:], joint[1:, 1:] - joint[:1, 1:] - joint[1:, :1] + joint[0, 0]

    def suggest(self, leader: Candidate, count: int) -> list[Candidate]:
        """The best-looking candidate near ``leader``, then the best in ``count`` posterior draws."""
        sampler, favourite = self.sampler, leader
        for _ in range(2):
            candidates = list(dict.fromkeys(sampler.nearby(favourite) for _ in range(_CANDIDATES)))
            gains, covariance = self.gains(candidates, leader)
            favourite = candidates[(gains - _CAUTION * covariance.diagonal().clip(0) ** 0.5).argmax()]
        root = np.linalg.cholesky(covariance + 1e-6 * np.eye(len(candidates)))
        draws = gains + _EXPLORATION * sampler.random.normal(size=(count, len(candidates))) @ root.T
        return [favourite, *(candidates[index] for index in draws.argmax(1))]

    def _locate(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return np.array(
            [
                [self.sampler.rates.position(candidate.lr), *self.sampler.positions(candidate)]
                for candidate in candidates
            ]
        )


def _kernel(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Effects of the rate, of each strength, of the rate with all strengths together, and of the rest."""
    apart = one[:, None] - other
    rate, strengths = apart[..., 0], apart[..., 1:]
    count = max(strengths.shape[-1], 1)
    total = strengths.sum(-1) / count**0.5
    return (
        0.5 * _rbf((rate / _RATE_LENGTH_SCALE) ** 2)
        + 1.5 * _rbf((strengths / _STRENGTH_LENGTH_SCALE) ** 2).sum(-1) / count
        + 0.5 * _rbf((rate**2 + total**2) / _JOINT_LENGTH_SCALE**2)
        + 0.3 * _rbf((apart**2).sum(-1) / _JOINT_LENGTH_SCALE**2)
    )


def _rbf(squares: np.ndarray) -> np.ndarray:
    return np.exp(-squares / 2)


def _warped(scores: np.ndarray) -> np.ndarray:
    """Each score's excess over its round's best, compressed so that a diverged run bends nothing."""
    excess = scores - scores.min()
    typical = np.quantile(excess, 0.5, method="higher") or excess.max() or 1.0
    return 1.5 * np.log1p((excess / typical).clip(max=8))


def _deviance(covariance: np.ndarray, values: np.ndarray) -> float:
    """Twice the negative log likelihood, less a constant."""
    return float(np.linalg.slogdet(covariance)[1] + values @ np.linalg.solve(covariance, values))
