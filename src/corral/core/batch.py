"""A batch as regularizers see it."""

from typing import NamedTuple

from torch import Tensor

from corral.core.trees import Tree


class Labels(NamedTuple):
    """Targets ``[K, B, ...]`` and, unless all count alike, each example's weight ``[K, B]``."""

    y: Tree
    weight: Tensor | None = None


class Batch(NamedTuple):
    """Inputs ``[K, B, ...]`` and their labels.

    A mixed example keeps each source's labels with a weight, so targets never change form and
    any loss works under ``Mixup``.
    """

    x: Tree
    labels: tuple[Labels, ...]
