"""Noise on the targets (section 7.5.1)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core import CrossEntropy, Noise, Score, TargetTransform, per_member
from corral.core.losses import BinaryCrossEntropy, binary_log_probabilities
from corral.core.precision import full_precision
from corral.errors import CorralError


class LabelSmoothing(TargetTransform):
    """Trains on (1 − ε)·label + ε·uniform, with torch's ε: the true class has a part of ε too.

    To weight classes, pass each example's class weight as ``weight=``. Weighting the smoothed
    target instead, as torch does, can make a wrong class the best answer.

    Szegedy et al., "Rethinking the Inception architecture for computer vision", 2016.
    """

    allowed = "[0, 1]"
    rank = 80

    def rescore(self, score: Score, strength: Tensor, noise: Noise) -> Score | None:
        uniform = score.loss.score_uniform(score.prediction, score.target)
        if uniform is None:
            return None
        return score._replace(
            losses=score.losses.lerp(uniform, per_member(strength.to(uniform.dtype), uniform))
        )


@dataclass(frozen=True)
class LabelNoise(TargetTransform):
    """Models labels as corrupted with probability ε: the loss is −log (p·T)_y for T = (1 − ε)·I + ε·N.

    The network then learns the clean classes, from labels that are wrong in the way that T says.

    Args:
        transition: N, where N[i][j] is the chance that class i is recorded as j; so with ε = 1, T is
            this matrix. By default a corrupted label is any other class.
        sample: Instead of correcting for such noise, inject it: draw each label from its row of T.

    Patrini et al., "Making deep neural networks robust to label noise", 2017.
    """

    transition: Tensor | Sequence[Sequence[float]] | None = None
    sample: bool = False

    allowed = "[0, 1]"
    rank = 20

    def check(self) -> None:
        if self.transition is None:
            return
        matrix = torch.as_tensor(self.transition, dtype=torch.float32, device="cpu")
        square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
        if not (square and (matrix >= 0).all() and ((matrix.sum(1) - 1).abs() < 1e-4).all()):
            raise CorralError(
                f"transition must be a square matrix of probabilities whose rows sum to 1, but got "
                f"{matrix.tolist()}. Row i is how class i gets recorded; transpose it if the columns are."
            )

    def rescore(self, score: Score, strength: Tensor, noise: Noise) -> Score | None:
        binary = isinstance(score.loss, BinaryCrossEntropy)
        if not binary and not isinstance(score.loss, CrossEntropy):
            return None
        logs = binary_log_probabilities(score.prediction) if binary else score.prediction
        rate = per_member(strength.to(logs.dtype), logs)
        prediction, target = score.prediction, score.target
        if self.sample:
            labels = torch.stack([1 - target, target], -1) if binary else target
            if not labels.is_floating_point():
                labels = F.one_hot(labels, logs.shape[-1]).to(logs.dtype)
            chances = self._corrupt(labels).cumsum(-1)
            draws = noise.uniform((*logs.shape[:-1], 2), logs.dtype)
            drawn = (chances[..., :-1] <= draws[..., :1]).sum(-1)
            corrupted = draws[..., 1] < rate[..., 0]
            if target.ndim > drawn.ndim:
                drawn, corrupted = F.one_hot(drawn, logs.shape[-1]), corrupted[..., None]
            target = drawn.to(target.dtype).where(corrupted, target)
        else:
            corrupted_logs = self._corrupt(logs.exp()).clamp_min(1e-30).log()
            logs = torch.logaddexp(torch.log1p(-rate) + logs, rate.log() + corrupted_logs)
            prediction = logs[..., 1] - logs[..., 0] if binary else logs
        return Score(score.loss, prediction, target, score.loss.score(prediction, target))

    def _corrupt(self, probabilities: Tensor) -> Tensor:
        """``probabilities`` times N."""
        classes = probabilities.shape[-1]
        if self.transition is None:
            return (probabilities.sum(-1, keepdim=True) - probabilities) / (classes - 1)
        matrix = torch.as_tensor(self.transition, dtype=probabilities.dtype, device=probabilities.device)
        if len(matrix) != classes:
            raise CorralError(f"transition needs a row for each of {classes} classes, but has {len(matrix)}.")
        with full_precision(matrix.device):
            return probabilities @ matrix
