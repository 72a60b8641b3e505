"""Madry et al. 2018: accuracy on MNIST under PGD at ε = 0.3, checked by two other attacks."""

import torch
from papers_common import Digits, Figure, Reproduction, accuracy
from papers_square import square_attack
from torch import Tensor, nn

import corral

RADIUS, STEPS, STEP_SIZE = 0.3, 40, 0.01
SQUARE_IMAGES, QUERIES = 500, 5000
EPOCHS, BATCH, RATE, SHARPNESS = 15, 64, 3e-3, 20
TRAINING_RADIUS, TRAINING_STEPS, RAMP = 0.35, 5, 1000


class SoftThreshold(nn.Module):
    """Pushes each pixel towards 0 or 1, with a slope that is positive everywhere.

    Left to itself, the first layer learns such a threshold from ReLUs. Their zero slope hides pixels
    from PGD, in training and in scoring, and the Square attack then finds what PGD missed.
    """

    def forward(self, x: Tensor) -> Tensor:
        return (SHARPNESS * (x - 0.5)).sigmoid()


def make_network() -> nn.Module:
    return nn.Sequential(
        SoftThreshold(),
        nn.PixelUnshuffle(2),  # with the next, a 6 × 6 convolution of stride 2 and a cheaper input gradient
        nn.Conv2d(4, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)


def train(digits: Digits, seed: int) -> nn.Module:
    radius = corral.LinearSchedule(0.0, TRAINING_RADIUS, steps=RAMP)
    return corral.train(
        make_network(),
        (digits.x, digits.y),
        recipe=corral.PGD(radius, steps=TRAINING_STEPS, step_size=0.5, bounds=(0, 1)),
        epochs=EPOCHS,
        batch_size=BATCH,
        lr=RATE,
        schedule=corral.flat_then_linear,
        seed=seed,
    ).model


def foolbox_accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    import foolbox  # only this part needs it

    attack = foolbox.attacks.LinfPGD(abs_stepsize=STEP_SIZE, steps=STEPS, random_start=True)
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    batches = zip(x.split(250), y.split(250), strict=True)
    return accuracy(model, torch.cat([attack(wrapped, *batch, epsilons=RADIUS)[1] for batch in batches]), y)


def reproduce(digits: Digits, seed: int) -> Reproduction:
    model = train(digits, seed).requires_grad_(False)
    x, y = digits.x_scored, digits.y_scored
    few = x[:SQUARE_IMAGES], y[:SQUARE_IMAGES]
    pgd = corral.PGD(RADIUS, steps=STEPS, step_size=STEP_SIZE / RADIUS, bounds=(0, 1))
    fgsm = 100 * corral.robust_accuracy(model, x, y, corral.FGSM(RADIUS, bounds=(0, 1)))
    ours = 100 * corral.robust_accuracy(model, x, y, pgd, seed=seed)
    theirs = foolbox_accuracy(model, x, y)
    ours_on_few = 100 * corral.robust_accuracy(model, *few, pgd, seed=seed)
    square = accuracy(model, square_attack(model, *few, RADIUS, QUERIES, seed), few[1])
    return Reproduction(
        f"Madry et al. 2018: accuracy at ε = {RADIUS}",
        [
            Figure("clean", accuracy(model, x, y), 98.8),
            Figure("FGSM", fgsm, 95.6),
            Figure(f"PGD-{STEPS}", ours, 93.2),
            Figure(f"PGD-{STEPS} by Foolbox", theirs, 93.2),
            Figure(f"PGD-{STEPS}, first {SQUARE_IMAGES} images", ours_on_few),
            Figure(f"Square attack, {QUERIES:,} queries, the same images", square),
        ],
        {
            "network": (
                "5 × 5 convolutions of 32 and 64, dense 1024",
                "strided ones of 16 and 32, dense 128",
            ),
            "pixels": ("as they are", f"through a fixed sigmoid({SHARPNESS}(x − ½)), which is attacked too"),
            "training attack": ("40 steps of 0.01", f"{TRAINING_STEPS} steps of half the radius"),
            "its radius": ("0.3", f"0 to {TRAINING_RADIUS} over {RAMP:,} updates"),
            "updates": ("100,000 of 50 images", f"{EPOCHS} epochs in batches of {BATCH}"),
            "Adam's rate": ("0.0001", f"{RATE}, falling to 0"),
        },
        {
            "at least 88% under both PGDs": min(ours, theirs) >= 88,
            "the Square attack at most 3 points below PGD": round(max(ours, ours_on_few) - square, 2) <= 3,
        },
    )
