"""What a loss says of a model's raw output: how to read it as a prediction, and how to score one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core import CrossEntropy, Labels, per_member
from corral.core.losses import BinaryCrossEntropy, LossSpec, SquaredError, as_loss
from corral.core.scoring import Criterion
from corral.core.trees import Tree
from corral.errors import CorralError
from corral.regularizers.prediction import as_prediction, find_correct
from corral.training.batches import Examples, for_members


class Outputs:
    """Predictions are probabilities under the cross-entropies, and the raw output under any other loss.

    Every tensor has a leading axis of members or candidates, but for the examples' own.
    """

    def __init__(self, loss: LossSpec) -> None:
        if isinstance(loss, dict):
            raise CorralError(
                f"An ensemble predicts one task, but got losses for {list(loss)}. Build one for each task."
            )
        self.loss = as_loss(loss)
        self.has_classes = isinstance(self.loss, CrossEntropy | BinaryCrossEntropy)
        self.is_named = self.has_classes or isinstance(self.loss, SquaredError)

    def to_predictions(self, outputs: Tensor) -> Tensor:
        return as_prediction(self.loss, outputs)

    def to_outputs(self, predictions: Tensor) -> Tensor:
        """The inverse of ``to_predictions``. Logits stay finite where a probability is 0."""
        if isinstance(self.loss, CrossEntropy):
            return predictions.clamp_min(torch.finfo(predictions.dtype).tiny).log()
        return predictions.logit(torch.finfo(predictions.dtype).eps) if self.has_classes else predictions

    def to_votes(self, outputs: Tensor) -> Tensor:
        """Probability 1 for the class that each output favours."""
        if isinstance(self.loss, CrossEntropy):
            axis = self.loss.find_axis(outputs, None)
            return torch.zeros_like(outputs).scatter(axis, outputs.argmax(axis, keepdim=True), 1.0)
        return (outputs > 0).to(outputs.dtype)

    def losses(self, outputs: Tensor, examples: Examples) -> Tensor:
        """``[K]``: the mean loss of each of ``outputs``."""
        labels = Labels(*for_members((examples.y, examples.weight), len(outputs)))
        return Criterion(self.loss)(outputs, [labels])[""]

    def error_rate(self, output: Tensor, examples: Examples) -> float:
        """The weighted share of the labels that one output gets wrong."""
        correct, present = (each[0] for each in find_correct(self.loss, output[None], examples.y[None]))
        counts = present if examples.weight is None else present * per_member(examples.weight, present)
        return float((counts * ~correct).sum() / counts.sum())

    def ideal(self, output: Tensor, y: Tree) -> Tensor:
        """The exactly right prediction, in the shape of one output, and NaN where it is missing."""
        prediction = self.loss.prepare(output[None], y[None])
        values, present = self.loss.read(prediction, y[None])
        if not isinstance(self.loss, CrossEntropy):
            return values.where(present, torch.nan)[0]
        if not values.is_floating_point():
            self.loss.score(prediction, values)  # refuses labels that are out of range
            values = F.one_hot(values, prediction.shape[-1]).to(prediction.dtype)
        axis = self.loss.find_axis(output[None], y[None])
        return values.where(present[..., None], torch.nan).movedim(-1, axis)[0]
