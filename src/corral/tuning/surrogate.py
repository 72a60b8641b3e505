"""A smooth estimate of the score over a space, from every trial of a search.

One fold seldom shows a small gain to be real. A Gaussian process pools such gains over rounds, folds and
neighbouring recipes, and so finds the point that holds several of them at once.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from corral.tuning.sampler import Candidate, Sampler

Round = tuple[int, Mapping[Candidate, float]]
"""The length of a round's runs, and their scores."""

_RATE_REACH, _STRENGTH_REACH, _JOINT_REACH = 0.35, 0.7, 0.8  # in places along a range
_DOUBLINGS_REACH = 4.0
_OWN_TO_A_ROUND = 0.15  # the share of the differences that belongs to one fold and seed
_LEVEL_VARIANCE = 25.0
_SIGNALS, _NOISES = (0.03, 0.1, 0.3, 1.0), (0.03, 0.08, 0.2)  # variances, chosen by their likelihood
_CANDIDATES, _CAUTION, _DARING = 300, 1.0, 0.7


class Surrogate:
    """Scores at the length of the last of ``rounds``, in units of their own. Lower is better."""

    def __init__(self, sampler: Sampler, rounds: Sequence[Round]) -> None:
        self.sampler = sampler
        self._places = self._locate([point for _, scores in rounds for point in scores])
        index = np.array([k for k, (_, scores) in enumerate(rounds) for _ in scores])
        doublings = np.log2([steps / rounds[-1][0] for steps, _ in rounds])[index]
        together = index[:, None] == index
        alike = np.exp(-abs(doublings[:, None] - doublings) / _DOUBLINGS_REACH)
        signal = _likeness(self._places, self._places) * (alike + _OWN_TO_A_ROUND * together)
        values = np.concatenate([_tamed(np.array(list(scores.values()))) for _, scores in rounds])

        def covariance(variances: tuple[float, float]) -> np.ndarray:
            return variances[0] * signal + variances[1] * np.eye(len(index)) + _LEVEL_VARIANCE * together

        best = min(product(_SIGNALS, _NOISES), key=lambda each: _surprise(covariance(each), values))
        self._signal, self._precision = best[0], np.linalg.inv(covariance(best))
        self._values, self._bearing = values, np.exp(-abs(doublings) / _DOUBLINGS_REACH)

    def gains(self, points: Sequence[Candidate], over: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """By how much each point is expected to beat ``over``, and the covariance of that."""
        places = self._locate([over, *points])
        cross = self._signal * _likeness(places, self._places) * self._bearing
        weights = cross @ self._precision
        mean, joint = weights @ self._values, self._signal * _likeness(places, places) - weights @ cross.T
        return mean[0] - mean[1:], joint[1:, 1:] - joint[:1, 1:] - joint[1:, :1] + joint[0, 0]

    def suggest(self, leader: Candidate, count: int) -> list[Candidate]:
        """The point near ``leader`` that looks best, then the best on ``count`` plausible surfaces."""
        sampler, favourite = self.sampler, leader
        for _ in range(2):
            points = list(dict.fromkeys(sampler.nearby(favourite) for _ in range(_CANDIDATES)))
            gains, covariance = self.gains(points, leader)
            favourite = points[(gains - _CAUTION * covariance.diagonal().clip(0) ** 0.5).argmax()]
        root = np.linalg.cholesky(covariance + 1e-6 * np.eye(len(points)))
        draws = gains + _DARING * sampler.random.normal(size=(count, len(points))) @ root.T
        return [favourite, *(points[index] for index in draws.argmax(1))]

    def _locate(self, points: Sequence[Candidate]) -> np.ndarray:
        return np.array(
            [[self.sampler.rates.position(point.lr), *self.sampler.positions(point)] for point in points]
        )


def _likeness(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Effects of the rate, of each strength, of the rate with all strengths together, and of the rest."""
    apart = one[:, None] - other
    rate, strengths = apart[..., 0], apart[..., 1:]
    count = max(strengths.shape[-1], 1)
    total = strengths.sum(-1) / count**0.5
    return (
        0.5 * _bell((rate / _RATE_REACH) ** 2)
        + 1.5 * _bell((strengths / _STRENGTH_REACH) ** 2).sum(-1) / count
        + 0.5 * _bell((rate**2 + total**2) / _JOINT_REACH**2)
        + 0.3 * _bell((apart**2).sum(-1) / _JOINT_REACH**2)
    )


def _bell(squares: np.ndarray) -> np.ndarray:
    return np.exp(-squares / 2)


def _tamed(scores: np.ndarray) -> np.ndarray:
    """Each score's excess over its round's best, compressed so that a diverged run bends nothing."""
    excess = scores - scores.min()
    typical = np.quantile(excess, 0.5, method="higher") or excess.max() or 1.0
    return 1.5 * np.log1p((excess / typical).clip(max=8))


def _surprise(covariance: np.ndarray, values: np.ndarray) -> float:
    """Twice the negative log likelihood, less a constant."""
    return float(np.linalg.slogdet(covariance)[1] + values @ np.linalg.solve(covariance, values))
