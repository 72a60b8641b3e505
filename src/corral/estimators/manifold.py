"""The manifold tangent classifier (section 7.14)."""

import math
from collections import OrderedDict
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from corral.core import LinearSchedule, Recipe
from corral.core.randomness import seeded
from corral.errors import CorralError
from corral.estimators.arrays import check_not_negative, check_whole, read_labels, read_rows
from corral.estimators.base import seed_from
from corral.regularizers import InputNoise, JacobianPenalty, TangentProp, WeightDecay, encoder_tangents, share
from corral.training import flat_then_linear, train
from corral.training.hardware import choose_device
from corral.training.outputs import outputs_of

_LENGTH = 8.0  # of a typical input, so that the strengths mean the same in any units
_NOISE_LENGTH = 4.0  # denoising teaches the encoder which directions lead off the manifold
_CODE_SIZE = 32
_BATCH_SIZE = 128
_RATE = 3e-3
_STEPS_PER_ROOT_ROW, _FEWEST_STEPS = 16, 300
_SAMPLE_CELLS = 2**24


class ManifoldTangentClassifier(ClassifierMixin, BaseEstimator):
    """Learns the directions in which the data varies from all rows, and a classifier that ignores them.

    The rows are projected on their leading principal components. A tied contractive autoencoder learns
    from them, and each row's tangents are the leading singular vectors of its encoder's Jacobian.
    A perceptron then trains with ``TangentProp`` on its class probabilities, at every row.
    Features must share a unit, as pixels do; standardise any others first.

    Args:
        tangent_weight: The strength of tangent prop. At 0 the same perceptron learns from the labels alone.
        n_tangents: Tangents a row: half the components at most.
        n_components: Principal components to keep.
        contraction: The strength of the autoencoder's ``JacobianPenalty``.
        width: Units in each hidden layer.
        steps: Optimizer steps of each stage. By default they grow with the square root of the rows.
        unlabelled_marker: A label that marks an unlabelled row, as NaN and ``None`` do, provided
            that two other classes remain. Pass ``None`` if −1 is a class.
        random_state: A seed. ``None`` draws a new one.
        device: Where to train; a fitted model lives on the CPU.

    Attributes:
        n_unlabelled_: How many rows had no label.

    Rifai et al., "The manifold tangent classifier", 2011.
    """

    def __init__(
        self,
        tangent_weight: float = 20.0,
        *,
        n_tangents: int = 12,
        n_components: int = 64,
        contraction: float = 0.3,
        width: int = 256,
        steps: int | None = None,
        unlabelled_marker: Any = -1,
        random_state: int | np.random.RandomState | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.tangent_weight = tangent_weight
        self.n_tangents = n_tangents
        self.n_components = n_components
        self.contraction = contraction
        self.width = width
        self.steps = steps
        self.unlabelled_marker = unlabelled_marker
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Fit on all the rows of ``X``, of which any number may be unlabelled."""
        for name in ("n_tangents", "n_components", "width", "steps"):
            check_whole(self, name, optional=name == "steps")
        for name in ("tangent_weight", "contraction"):
            check_not_negative(self, name)
        rows = read_rows(self, X, fitting=True)
        target = read_labels(y, len(rows), self.unlabelled_marker)
        classes: Any = target.classes
        if len(classes) < 2:
            raise CorralError(f"A classifier needs two classes or more, but y has one class: {classes[0]!r}.")
        seed, device = seed_from(self.random_state), choose_device(self.device)
        steps = self.steps or max(round(_STEPS_PER_ROOT_ROW * len(rows) ** 0.5), _FEWEST_STEPS)
        with torch.inference_mode(False), seeded(seed):
            self._find_components(rows)
            z, labels = self._project(rows).float().to(device), torch.from_numpy(target.values).to(device)
            network = _Perceptron(z.shape[1], self.width, len(classes)).to(z)
            encoder, inputs, recipe = None, [z], Recipe(WeightDecay(0.05))
            if self.tangent_weight:
                encoder = self._train_encoder(z, steps, seed)
                inputs.append(encoder_tangents(encoder, z, self._tangent_count))
                rising = LinearSchedule(0.0, self.tangent_weight, steps=math.ceil(steps / 3))
                recipe = Recipe(recipe, TangentProp(rising, "given", probes=1, of="probabilities"))
            known = labels >= 0
            unlabelled = [each[~known] for each in inputs] if encoder and not known.all() else None
            data = [each[known] for each in inputs], labels[known]
            _train(network, data, steps, recipe=recipe, unlabelled=unlabelled, seed=seed)
        self.encoder_ = encoder and encoder.cpu().double()
        self.network_, self.classes_ = network.cpu().double(), classes
        self.n_unlabelled_ = int((~known).sum())
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities ``[rows, classes]``."""
        z = self._read(X)
        return outputs_of([self.network_], z)[0].softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        choices = self.predict_proba(X).argmax(1)
        return self.classes_[choices]

    def tangents(self, X: Any) -> np.ndarray:
        """``[rows, tangents, features]``: the learned directions at each row, orthonormal."""
        z = self._read(X)
        if self.encoder_ is None:
            raise CorralError("No tangents were learned, as tangent_weight is 0. Fit with a positive one.")
        return encoder_tangents(self.encoder_, z, self._tangent_count).numpy() @ self.components_

    @property
    def _tangent_count(self) -> int:
        return min(self.n_tangents, max(len(self.components_) // 2, 1))

    def _read(self, X: Any) -> Tensor:
        check_is_fitted(self, "network_")
        return self._project(read_rows(self, X, fitting=False))

    def _find_components(self, rows: np.ndarray) -> None:
        sample = torch.tensor(
            rows[:: math.ceil(rows.size / _SAMPLE_CELLS)], dtype=torch.float64, device="cpu"
        )
        self.mean_ = sample.mean(0).numpy()
        _, values, directions = torch.linalg.svd(sample - sample.mean(0), full_matrices=False)
        self.components_ = directions[: self.n_components].numpy().copy()
        self.scale_ = _LENGTH * len(sample) ** 0.5 / (float(values[: self.n_components].norm()) or 1.0)

    def _project(self, rows: np.ndarray) -> Tensor:
        blocks = np.array_split(rows, math.ceil(rows.size / _SAMPLE_CELLS))
        return torch.from_numpy(
            np.vstack([(b - self.mean_) @ self.components_.T for b in blocks]) * self.scale_
        )

    def _train_encoder(self, z: Tensor, steps: int, seed: int) -> nn.Module:
        """Weights are tied, or the encoder could shrink for free while the decoder grew."""
        inputs, code = z.shape[1], min(z.shape[1], max(_CODE_SIZE, 2 * self.n_tangents))
        halves = {
            name: nn.Sequential(nn.Linear(first, self.width), nn.SiLU(), nn.Linear(self.width, last))
            for name, first, last in (("encoder", inputs, code), ("decoder", code, inputs))
        }
        autoencoder = nn.Sequential(OrderedDict(halves)).to(z)
        share(autoencoder, "encoder.0", "decoder.2", transposed=True)
        share(autoencoder, "encoder.2", "decoder.0", transposed=True)
        # The loss is a mean over the inputs, and the penalty a sum.
        penalty = JacobianPenalty(self.contraction / inputs, on="encoder", probes=1)
        _train(
            autoencoder,
            (z, z),
            steps,
            recipe=Recipe(InputNoise(_NOISE_LENGTH / inputs**0.5), penalty),
            loss="mse",
            seed=seed,
        )
        return halves["encoder"]


class _Perceptron(nn.Sequential):
    def __init__(self, inputs: int, width: int, classes: int) -> None:
        layers = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        super().__init__(*layers, nn.Linear(width, classes))

    def forward(self, z: Tensor, tangents: Tensor | None = None) -> Tensor:
        """The tangents are for ``TangentProp`` to read."""
        return super().forward(z)


def _train(model: nn.Module, data: tuple[Any, Tensor], steps: int, **options: Any) -> None:
    epochs = math.ceil(steps / math.ceil(len(data[1]) / _BATCH_SIZE))
    train(model, data, epochs=epochs, batch_size=_BATCH_SIZE, lr=_RATE, schedule=flat_then_linear, **options)
