"""Noise on the targets (section 7.5.1)."""

from torch import Tensor

from corral.core import Noise, TargetTransform, per_member
from corral.core.scoring import Score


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
