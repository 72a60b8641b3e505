"""The one training loop, and what goes around it."""

from corral.training.loop import flat_then_linear, linear_decay
from corral.training.muon import MuonAdam
from corral.training.runs import Run, train
from corral.training.stopping import EarlyStopping

__all__ = ["EarlyStopping", "MuonAdam", "Run", "flat_then_linear", "linear_decay", "train"]
