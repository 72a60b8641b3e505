"""What the parts of ``papers.py`` share: the digits, and a result beside its published figure."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

HELD_OUT = 10_000


@dataclass(frozen=True)
class Digits:
    """Images ``[N, 1, 28, 28]`` in [0, 1], to train on and to score on."""

    x: Tensor
    y: Tensor
    x_scored: Tensor
    y_scored: Tensor


@dataclass(frozen=True)
class Figure:
    """A percentage that was measured here, with the paper's if it has one."""

    name: str
    measured: float
    published: float | None = None


@dataclass(frozen=True)
class Reproduction:
    """One paper's figures, whether each target is met, and each set-up item as (paper, here)."""

    title: str
    figures: list[Figure]
    differences: dict[str, tuple[str, str]]
    targets: dict[str, bool]


def read_digits(folder: Path, develop: bool) -> Digits:
    """With ``develop``, the last training images stand in for the test images, which are not read."""
    with np.load(folder / "mnist.npz") as file:

        def read(split: str) -> tuple[Tensor, Tensor]:
            images, labels = torch.from_numpy(file[f"x_{split}"]), torch.from_numpy(file[f"y_{split}"])
            return images.reshape(-1, 1, 28, 28) / 255, labels.long()

        x, y = read("train")
        if develop:
            return Digits(x[:-HELD_OUT], y[:-HELD_OUT], x[-HELD_OUT:], y[-HELD_OUT:])
        return Digits(x, y, *read("test"))


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """In per cent."""
    predicted = torch.cat([model(batch).argmax(1) for batch in x.split(500)])
    return 100 * int((predicted == y).sum()) / len(y)
