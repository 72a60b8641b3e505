"""The catalogue: one file for each family."""

from corral.core.snapshots import load_trainable_state, trainable_state
from corral.regularizers.adversarial import FGSM, PGD, VAT
from corral.regularizers.augment import Augment
from corral.regularizers.averages import EMA, SWA
from corral.regularizers.colors import Recolor
from corral.regularizers.constraints import MaxNorm, NormBall, NormBudget
from corral.regularizers.decay import L2, WeightDecay
from corral.regularizers.depths import layerwise_groups, parameter_depths
from corral.regularizers.distillation import Distillation
from corral.regularizers.dropout import DropConnect, Dropout, RDrop
from corral.regularizers.images import Affine, Cutout, Mirror, ResizedCrop, Shift
from corral.regularizers.jacobians import GradientPenalty, JacobianPenalty, TangentProp
from corral.regularizers.labels import LabelNoise, LabelSmoothing
from corral.regularizers.lasso import L1, GroupLasso
from corral.regularizers.mixing import CutMix, Mixup
from corral.regularizers.noise import ActivationNoise, InputNoise, SwapNoise, WeightNoise
from corral.regularizers.prediction import adversarial_examples, monte_carlo, robust_accuracy
from corral.regularizers.reconstruction import Reconstruction
from corral.regularizers.sharpness import SharpnessAware
from corral.regularizers.soups import best_interpolation, greedy_soup, interpolate
from corral.regularizers.sparsity import SparseActivations, TopK, orthogonal_matching_pursuit, top_k
from corral.regularizers.tangents import encoder_tangents, image_tangents
from corral.regularizers.tasks import TaskWeights
from corral.regularizers.tokens import TokenDropout
from corral.regularizers.tying import Tie, share
from corral.regularizers.unlabelled import MeanTeacher, PseudoLabels

__all__ = [
    "EMA",
    "FGSM",
    "L1",
    "L2",
    "PGD",
    "SWA",
    "VAT",
    "ActivationNoise",
    "Affine",
    "Augment",
    "CutMix",
    "Cutout",
    "Distillation",
    "DropConnect",
    "Dropout",
    "GradientPenalty",
    "GroupLasso",
    "InputNoise",
    "JacobianPenalty",
    "LabelNoise",
    "LabelSmoothing",
    "MaxNorm",
    "MeanTeacher",
    "Mirror",
    "Mixup",
    "NormBall",
    "NormBudget",
    "PseudoLabels",
    "RDrop",
    "Recolor",
    "Reconstruction",
    "ResizedCrop",
    "SharpnessAware",
    "Shift",
    "SparseActivations",
    "SwapNoise",
    "TangentProp",
    "TaskWeights",
    "Tie",
    "TokenDropout",
    "TopK",
    "WeightDecay",
    "WeightNoise",
    "adversarial_examples",
    "best_interpolation",
    "encoder_tangents",
    "greedy_soup",
    "image_tangents",
    "interpolate",
    "layerwise_groups",
    "load_trainable_state",
    "monte_carlo",
    "orthogonal_matching_pursuit",
    "parameter_depths",
    "robust_accuracy",
    "share",
    "top_k",
    "trainable_state",
]
