"""A running mean of fine-tuned weights, which holds one copy of them."""

from dataclasses import dataclass

from corral.families.template import Template
from corral.regularizers.soups import interpolate
from corral.trials.types import State


@dataclass(frozen=True, eq=False)
class MeanState:
    """The mean of ``count`` states. A state lacks the weights that its trial left frozen."""

    template: Template
    state: State
    count: int = 1

    def including(self, state: State) -> "MeanState":
        names = self.state.keys() | state.keys()
        start = {name: each for name, each in self.template.model.state_dict().items() if name in names}
        mean = interpolate(start | self.state, start | state, 1 / (self.count + 1))
        return MeanState(self.template, mean, self.count + 1)
