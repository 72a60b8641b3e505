"""Modules that predict with several models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import per_member
from corral.core.losses import LossSpec
from corral.core.precision import widen
from corral.core.trees import Tree
from corral.ensembles.outputs import Outputs
from corral.errors import CorralError
from corral.regularizers.prediction import Prediction
from corral.training.outputs import ROWS_AT_ONCE, main_output, outputs_of, stack_outputs


class Ensemble(nn.Module):
    """The weighted mean of its members' predictions: probabilities for classes, and values otherwise.

    Calling it gives what a member would, logits or values, so it can take a member's place.

    Args:
        members: Trained models, of any shapes, with outputs of one shape.
        loss: Says how to read the outputs.
        weights: One for each member; equal by default.

    Example:
        >>> ensemble = corral.Ensemble([nn.Linear(4, 3) for _ in range(5)], "cross_entropy")
        >>> probabilities, spread = ensemble.predict(torch.randn(8, 4))
        >>> probabilities.shape, spread.shape
        (torch.Size([8, 3]), torch.Size([8, 3]))
    """

    weights: Tensor

    def __init__(
        self,
        members: Sequence[nn.Module],
        loss: LossSpec = "cross_entropy",
        weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        check_models(members)
        self.members, self.outputs = nn.ModuleList(members), Outputs(loss)
        values = torch.as_tensor(
            [1.0] * len(members) if weights is None else weights, dtype=torch.float64, device="cpu"
        )
        if values.shape != (len(members),) or not self._allows(values):
            raise CorralError(
                f"Expected a finite weight for each of {len(members)} members, none negative and not all "
                f"zero, but got {values.tolist()}."
            )
        self.register_buffer("weights", values.to(widen(next(self.parameters(), values.float()))))
        self.training = members[0].training

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x = kwargs or (args[0] if len(args) == 1 else args)
        return self.combine(stack_outputs([main_output(member, x) for member in self.members]))

    def predict(self, x: Tree, batch_size: int = ROWS_AT_ONCE) -> Prediction:
        """In eval mode: the prediction, and the standard deviation between the members' own."""
        outputs = outputs_of(list(self.members), x, batch_size)
        predictions = self.member_predictions(outputs)
        weights = per_member(self._normalised_weights().to(predictions), predictions)
        spread = (weights * (predictions - (weights * predictions).sum(0)).square()).sum(0).sqrt()
        return Prediction(self.outputs.to_predictions(self.combine(outputs)[None])[0], spread)

    def member_predictions(self, outputs: Tensor) -> Tensor:
        """Each member's prediction, from the raw outputs ``[members, B, ...]``."""
        return self.outputs.to_predictions(outputs)

    def combine(self, outputs: Tensor) -> Tensor:
        """The ensemble's output, from those of its members."""
        predictions = self.member_predictions(outputs)
        return self.outputs.to_outputs(
            (per_member(self._normalised_weights().to(predictions), predictions) * predictions).sum(0)
        )

    def _normalised_weights(self) -> Tensor:
        return self.weights / self.weights.sum()

    def _allows(self, weights: Tensor) -> bool:
        return bool(weights.isfinite().all() and (weights >= 0).all() and weights.any())


class Vote(Ensemble):
    """Each member gives its whole weight to one class. The prediction is each class's share."""

    def member_predictions(self, outputs: Tensor) -> Tensor:
        return self.outputs.to_votes(outputs)


class Sum(Ensemble):
    """An offset plus the weighted sum of the members' raw outputs."""

    offset: Tensor

    def __init__(self, members: Sequence[nn.Module], loss: LossSpec, weights: Tensor, offset: Tensor) -> None:
        super().__init__(members, loss, weights)
        self.register_buffer("offset", offset.to(self.weights))

    def combine(self, outputs: Tensor) -> Tensor:
        return self.offset + (per_member(self.weights, outputs) * outputs).sum(0)

    def _normalised_weights(self) -> Tensor:
        return torch.full_like(self.weights, 1 / len(self.weights))

    def _allows(self, weights: Tensor) -> bool:
        return bool(weights.isfinite().all())


class Stages(Sum):
    """A sum of corrections. A correction predicts nothing alone, so predictions are the running sums."""

    def member_predictions(self, outputs: Tensor) -> Tensor:
        running = (per_member(self.weights, outputs) * outputs).cumsum(0)
        return self.outputs.to_predictions(self.offset + running)


def check_models(models: Sequence[nn.Module]) -> None:
    listed = isinstance(models, Sequence | nn.ModuleList)
    if not listed or not len(models) or not all(isinstance(model, nn.Module) for model in models):
        found = [type(model).__name__ for model in models] if listed else type(models).__name__
        raise CorralError(f"Expected a list of one or more trained modules, but got {found}.")
