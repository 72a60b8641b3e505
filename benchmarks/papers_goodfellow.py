"""Goodfellow et al. 2015: error on MNIST under FGSM, before and after adversarial training."""

import copy

import torch
from papers_common import Digits, Figure, Reproduction, accuracy
from torch import Tensor, nn

import corral

RADIUS, PUBLISHED_AFTER = 0.25, 17.9
UNITS, EPOCHS, BATCH, RATE, DROP = 240, 12, 128, 2e-3, 0.2


class Maxout(nn.Linear):
    """Each unit is the larger of two linear pieces."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(inputs, 2 * units)

    def forward(self, input: Tensor) -> Tensor:
        return torch.maximum(*super().forward(input).chunk(2, -1))


def reproduce(digits: Digits, seed: int) -> Reproduction:
    initial = nn.Sequential(nn.Flatten(), Maxout(784, UNITS), Maxout(UNITS, UNITS), nn.Linear(UNITS, 10))
    attack = corral.FGSM(RADIUS, weight=0.5, bounds=(0, 1))
    iterated = corral.PGD(RADIUS, steps=10, bounds=(0, 1))
    scored = digits.x_scored, digits.y_scored

    def errors(*parts: corral.Regularizer) -> list[float]:
        """Clean, under FGSM and under PGD."""
        model = corral.train(
            copy.deepcopy(initial),
            (digits.x, digits.y),
            recipe=corral.Recipe(corral.Dropout(DROP), *parts),
            epochs=EPOCHS,
            batch_size=BATCH,
            lr=RATE,
            schedule=corral.flat_then_linear,
            seed=seed,
        ).model
        robust = [corral.robust_accuracy(model, *scored, each, seed=seed) for each in (attack, iterated)]
        return [100 - accuracy(model, *scored), *(100 - 100 * share for share in robust)]

    clean_before, fgsm_before, pgd_before = errors()
    clean_after, fgsm_after, pgd_after = errors(attack)
    return Reproduction(
        f"Goodfellow et al. 2015: error at ε = {RADIUS}",
        [
            Figure("FGSM, before", fgsm_before, 89.4),
            Figure("FGSM, after", fgsm_after, PUBLISHED_AFTER),
            Figure("clean, before", clean_before, 0.94),
            Figure("clean, after", clean_after, 0.84),
            Figure(f"PGD-{iterated.steps}, before", pgd_before),
            Figure(f"PGD-{iterated.steps}, after", pgd_after),
        ],
        {
            "maxout units a layer": ("240 (the clean figures) and 1,600", f"{UNITS}, of two pieces"),
            "dropout": ("used", f"{DROP}, on the two hidden layers only"),
            "training": ("stopped early", f"{EPOCHS} epochs of Adam at {RATE}, falling to 0"),
        },
        {f"at most {PUBLISHED_AFTER}% under FGSM afterwards": round(fgsm_after, 2) <= PUBLISHED_AFTER},
    )
