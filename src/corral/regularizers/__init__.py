"""The catalogue: one file for each family."""

from corral.regularizers.augment import Augment
from corral.regularizers.averages import EMA, SWA
from corral.regularizers.constraints import MaxNorm
from corral.regularizers.decay import L2, WeightDecay
from corral.regularizers.dropout import Dropout
from corral.regularizers.images import Affine, Cutout, Mirror, Shift
from corral.regularizers.labels import LabelSmoothing
from corral.regularizers.lasso import L1
from corral.regularizers.mixing import CutMix, Mixup
from corral.regularizers.noise import InputNoise

__all__ = [
    "EMA",
    "L1",
    "L2",
    "SWA",
    "Affine",
    "Augment",
    "CutMix",
    "Cutout",
    "Dropout",
    "InputNoise",
    "LabelSmoothing",
    "MaxNorm",
    "Mirror",
    "Mixup",
    "Shift",
    "WeightDecay",
]
