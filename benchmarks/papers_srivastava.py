"""Srivastava et al. 2014, table 9: six regularizers on MNIST, trained as one population."""

import math
from functools import partial
from typing import NamedTuple

from papers_common import Digits, Figure, Reproduction, accuracy
from torch import Tensor, nn

import corral

WIDTH, EPOCHS, BATCH, RATE = 512, 35, 400, 3e-3
INPUT_DROP, HIDDEN_DROP, BOUND = 0.4, 0.15, 1.6
RARELY_INKED = 0.005


class Row(NamedTuple):
    """The published error, and the strengths of the member that reproduces it."""

    published: float
    l2: float = 0.0
    late_l1: float = 0.0
    kl: float = 0.0
    bound: float = math.inf
    dropout: bool = False


TABLE = {
    "L2": Row(1.62, l2=1e-4),
    "L2 + late L1": Row(1.60, l2=1e-4, late_l1=1e-5),
    "L2 + KL sparsity": Row(1.55, l2=1e-4, kl=1e-3),
    "max-norm": Row(1.35, bound=BOUND),
    "dropout + L2": Row(1.25, l2=1e-5, dropout=True),
    "dropout + max-norm": Row(1.05, bound=BOUND, dropout=True),
}


class Network(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.pixels = nn.Identity()
        self.hidden = nn.ModuleList([nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.firing = nn.Hardtanh(0, 1)
        self.output = nn.Linear(WIDTH, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pixels(x)
        for layer in self.hidden:
            x = layer(x).relu()
            self.firing(x)  # read only by the KL penalty, which needs values in [0, 1]
        return self.output(x)


def make_recipe(steps: int) -> corral.Recipe:
    """Each part has one strength for each row of the table."""
    rows = TABLE.values()
    late = [corral.LinearSchedule(0.0, row.late_l1, steps=1, delay=steps * 3 // 4) for row in rows]
    return corral.Recipe(
        corral.L2([row.l2 for row in rows]),
        corral.L1(late),
        corral.SparseActivations([row.kl for row in rows], on="firing", penalty="kl"),
        corral.MaxNorm([row.bound for row in rows]),
        corral.Dropout([INPUT_DROP * row.dropout for row in rows], on="pixels"),
        corral.Dropout([HIDDEN_DROP * row.dropout for row in rows]),
    )


def reproduce(digits: Digits, seed: int) -> Reproduction:
    kept = (digits.x.flatten(1) > 0).float().mean(0) > RARELY_INKED
    x, x_scored = digits.x.flatten(1)[:, kept], digits.x_scored.flatten(1)[:, kept]
    inputs, steps = x.shape[1], EPOCHS * math.ceil(len(x) / BATCH)
    population = corral.Stack([Network(inputs) for _ in TABLE])
    corral.train(
        population,
        (x, digits.y),
        recipe=make_recipe(steps),
        epochs=EPOCHS,
        batch_size=BATCH,
        lr=RATE,
        schedule=partial(corral.flat_then_linear, decay=0.9),
        seed=seed,
    )
    errors = {
        name: 100 - accuracy(population.member(index), x_scored, digits.y_scored)
        for index, name in enumerate(TABLE)
    }
    return Reproduction(
        "Srivastava et al. 2014, table 9: error",
        [Figure(name, errors[name], row.published) for name, row in TABLE.items()],
        {
            "inputs": ("784 pixels", f"the {inputs} inked in over {RARELY_INKED:.1%} of training images"),
            "hidden layers": ("1024, 1024, 2048", f"{WIDTH}, {WIDTH}"),
            "updates": ("1,000,000", f"{steps:,} of {BATCH} images"),
            "optimizer": ("SGD, final momentum 0.95", f"Adam at {RATE}, falling to 0"),
            "dropped, inputs and hidden": ("0.2 and 0.5", f"{INPUT_DROP} and {HIDDEN_DROP}"),
            "max-norm bound": ("2", f"{BOUND}"),
        },
        {"at most 1.2% with dropout + max-norm": round(errors["dropout + max-norm"], 2) <= 1.2},
    )
