"""Which changes to images keep their labels, judged by the labels of their nearest neighbours.

It needs no training, so its answer does not depend on the model or on the time available.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.regularizers import Affine, Mirror

_SIDE, _NEIGHBOURS = 12, 3
_FEWEST_ROWS, _EVIDENT = 30, 3.0  # the second in standard errors
_KEPT_SIDEWAYS, _KEPT_UPSIDE_DOWN = 0.55, 0.85  # most things have a top, so the second must be near 1
_CLASS_HARMED = 0.25
_WARPS_PAY = 0.12


class Ruling(NamedTuple):
    """Whether a transform keeps labels, or ``None`` if the data cannot tell; and why, in a sentence."""

    safe: bool | None
    reason: str


class Neighbours:
    """Images ``[N, C, H, W]`` with class indices or rows of numbers as targets."""

    def __init__(self, images: Tensor, targets: Tensor) -> None:
        images, targets = images.cpu(), targets.cpu()
        self.classes = None
        if not targets.is_floating_point() and targets.numel() == len(targets):
            present = targets.flatten() >= 0
            images, labels = images[present], targets.flatten()[present].unique(return_inverse=True)[1]
            targets = self.classes = F.one_hot(labels).float()
        targets = targets.reshape(len(images), -1).float()
        centred = (targets - targets.nanmean(0)).nan_to_num()
        self.targets = centred / centred.square().sum(1).mean().sqrt().clamp_min(1e-12)
        self.images = images.float()
        self.real = _sketch(self.images)
        self.baseline = self._agreement(self.real, [self.real])

    @property
    def can_tell(self) -> bool:
        """Whether images that look alike have like targets at all."""
        return len(self.real) >= _FEWEST_ROWS and _evident(self.baseline)

    def rule_on(self, mirror: Mirror) -> Ruling:
        """Mirrored images must still be recognised, and no class may turn into another."""
        name = "Flipping top to bottom" if mirror.vertical else "Mirroring left to right"
        if not self.can_tell:
            return Ruling(None, f"{name} is left out: there is too little to show whether it keeps labels.")
        mirrored = _sketch(mirror.at(1.0).apply(self.images, seed=0))
        kept = float(self._agreement(mirrored, [self.real]).mean() / self.baseline.mean())
        evidence = f"such images match their label {min(max(kept, 0), 1):.0%} as well as the originals do"
        if kept < (_KEPT_UPSIDE_DOWN if mirror.vertical else _KEPT_SIDEWAYS):
            return Ruling(False, f"{name} is refused, as it does not keep labels: {evidence}.")
        harm = self.baseline - self._agreement(self.real, [self.real, mirrored])
        by_class = [harm] if self.classes is None else [harm[rows > 0] for rows in self.classes.T]
        if any(each.mean() > _CLASS_HARMED and _evident(each) for each in by_class):
            return Ruling(False, f"{name} is refused, as it makes one class look like another.")
        return Ruling(True, f"{name} keeps labels: {evidence}, and no class turns into another.")

    def warps_pay(self) -> bool:
        """Whether examples differ by small rotations and zooms, as handwriting does."""
        if not self.can_tell:
            return False
        warped = [_sketch(Affine(0.5).apply(self.images, seed=seed)) for seed in range(3)]
        gain = self._agreement(self.real, [self.real, *warped]) - self.baseline
        return bool(gain.mean() > _WARPS_PAY * (1 - self.baseline.mean()) > 0)

    def _agreement(self, queries: Tensor, references: list[Tensor]) -> Tensor:
        """For each row, how alike its target and its neighbours' are: 0 by chance, about 1 at best."""
        likeness = torch.cat([(queries @ each.T).fill_diagonal_(-2) for each in references], 1)
        nearest = likeness.topk(min(_NEIGHBOURS, len(queries))).indices % len(queries)
        return (self.targets[nearest].mean(1) * self.targets).sum(1)


def _sketch(images: Tensor) -> Tensor:
    """Small, and blind to brightness and contrast."""
    pixels = F.adaptive_avg_pool2d(images, [min(side, _SIDE) for side in images.shape[2:]]).flatten(1)  # type: ignore[arg-type]
    return F.normalize(pixels - pixels.mean(1, keepdim=True))


def _evident(values: Tensor) -> bool:
    return len(values) > 2 and bool(values.mean() > _EVIDENT * values.std() / len(values) ** 0.5)
