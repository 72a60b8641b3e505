"""The kinds of regularizer, and the recipe and objective that run them. Needs only torch."""

from corral.core.batch import Batch, Labels
from corral.core.kinds import (
    ActivationTransform,
    Average,
    BatchTransform,
    LossTerm,
    OnActivations,
    OnWeights,
    Projection,
    TargetTransform,
    Update,
    WeightTransform,
)
from corral.core.losses import CrossEntropy, Loss
from corral.core.members import Population, member_sum, per_member
from corral.core.noise import Noise
from corral.core.objective import Objective
from corral.core.recipe import Recipe
from corral.core.regularizer import Regularizer, State
from corral.core.schedules import CosineSchedule, LinearSchedule, Schedule
from corral.core.scoring import Score
from corral.core.selectors import WeightSite
from corral.core.steps import Step
from corral.core.view import View

__all__ = [
    "ActivationTransform",
    "Average",
    "Batch",
    "BatchTransform",
    "CosineSchedule",
    "CrossEntropy",
    "Labels",
    "LinearSchedule",
    "Loss",
    "LossTerm",
    "Noise",
    "Objective",
    "OnActivations",
    "OnWeights",
    "Population",
    "Projection",
    "Recipe",
    "Regularizer",
    "Schedule",
    "Score",
    "State",
    "Step",
    "TargetTransform",
    "Update",
    "View",
    "WeightSite",
    "WeightTransform",
    "member_sum",
    "per_member",
]
