"""What a loss term may read and run."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from corral.core.batch import Batch, Labels
from corral.core.bound import Bound
from corral.core.noise import Noise
from corral.core.passes import Edit
from corral.core.regularizer import Kind
from corral.core.selectors import WeightSite
from corral.core.trees import Tree

if TYPE_CHECKING:
    from corral.core.call import Call


class View:
    """A read-only view of one training call. Every tensor has the member axis first.

    Attributes:
        batch: The batch after its transforms.
        unlabelled: The inputs passed as ``unlabelled=``, or ``None``.
        output: The model's output on the batch.
        data_loss: ``[K]``, the loss of that output.
        activations: The term's selected activations, in the order that they were computed.
        state: What the term's ``initial_state`` returned.
    """

    def __init__(self, call: "Call", bound: Bound) -> None:
        self._call, self._bound = call, bound
        self.batch: Batch = call.batch
        self.unlabelled: Tree = call.unlabelled
        self.output: Tree = call.output
        self.data_loss: Tensor = call.data_loss
        self.activations: list[Tensor] = call.activations[bound]
        self.state: Any = bound.state

    @property
    def weights(self) -> dict[WeightSite, Tensor]:
        """The term's selected weights, without any noise that this call put on them."""
        return self._bound.weights()

    @cached_property
    def noise(self) -> Noise:
        """The term's own random stream."""
        return self._bound.noise(self._call.seeds, self._call.number)

    def forward(
        self,
        x: Tree = None,
        *,
        weights: Mapping[WeightSite, Tensor] | None = None,
        edit: Edit | None = None,
        fresh: bool = False,
    ) -> Tree:
        """Run the model again, without touching its batch-norm statistics.

        Args:
            x: Other inputs than the batch's.
            weights: Other values for some of the term's weights.
            edit: A function to apply to each of the term's activations.
            fresh: Draw new dropout masks rather than repeat those of the first pass.
        """
        edits = {self._bound: edit} if edit else {}
        return self._call.extra_pass(self.batch.x if x is None else x, weights or {}, edits, fresh)

    def loss(self, output: Tree, labels: Sequence[Labels] | None = None) -> Tensor:
        """``[K]``: the data loss of another output, against the batch's labels by default."""
        return torch.stack(list(self._call.score(output, labels or self.batch.labels).values())).sum(0)

    def data_gradients(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The gradient of each member's data loss, leaving every ``.grad`` as it is."""
        needed_later = self._call.data_share != 0 or len(self._call.parts[Kind.LOSS_TERM]) > 1
        return torch.autograd.grad(
            self.data_loss.sum(), inputs, retain_graph=needed_later, materialize_grads=True
        )
