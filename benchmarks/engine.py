"""Member-steps a second for a population of perceptrons, beside a plain loop and ``torch.func.vmap``.

    python benchmarks/engine.py [--device cpu] [--members 16]

Every contender has the same batch, dropout after each hidden layer, decoupled decay and fused Adam.
The bfloat16 forms run only where the hardware has it.
"""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import corral
from corral.core import Noise, Population
from corral.models.layers import StackedLinear
from corral.training.hardware import has_bfloat16
from corral.training.optimizer import MemberOptimizer, RateGroup
from corral.training.parallel import run_side_by_side

SHAPES = (((32, 64, 64), 64), ((96, 128, 128), 256), ((784, 512, 512), 256))
CLASSES, DROP, DECAY = 10, 0.1, 0.01

Step = Callable[[], None]


def layers(sizes: Sequence[int], linear: Callable[[int, int], nn.Module], dropout: bool) -> nn.Sequential:
    hidden = ([linear(*pair), nn.ReLU(), *[nn.Dropout(DROP)] * dropout] for pair in pairwise(sizes))
    return nn.Sequential(*(layer for block in hidden for layer in block), linear(sizes[-1], CLASSES))


class StackedPerceptron(Population):
    def __init__(self, sizes: Sequence[int], members: int) -> None:
        super().__init__()
        self.size, noise = members, Noise(torch.device("cpu"))
        self.body = layers(sizes, lambda *pair: StackedLinear(members, *pair, noise), dropout=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)


def stepping(optimizer: Any, loss: Callable[[], Tensor], x: Tensor, half: bool) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
            value = loss()
        value.backward()
        optimizer.step()

    return step


def plain_loop(sizes: Sequence[int], x: Tensor, y: Tensor, half: bool) -> Step:
    def one(own: Tensor, labels: Tensor) -> Step:
        model = layers(sizes, nn.Linear, dropout=True).to(x.device)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=DECAY, fused=True)
        return stepping(optimizer, lambda: F.cross_entropy(model(own), labels), x, half)

    steps = list(map(one, x, y))

    def step() -> None:
        for each in steps:
            each()

    return step


def vmap(sizes: Sequence[int], x: Tensor, y: Tensor, half: bool) -> Step:
    models = [layers(sizes, nn.Linear, dropout=True).to(x.device) for _ in x]
    weights, _ = torch.func.stack_module_state(models)
    template = copy.deepcopy(models[0]).to("meta")
    run = torch.vmap(lambda *inputs: torch.func.functional_call(template, *inputs), randomness="different")
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=DECAY, fused=True)
    return stepping(optimizer, lambda: F.cross_entropy(run(weights, x).flatten(0, 1), y.flatten()), x, half)


def stacked_layers(sizes: Sequence[int], x: Tensor, y: Tensor, half: bool) -> Step:
    """The layers and the optimizer of the built-in networks."""
    model = StackedPerceptron(sizes, len(x)).to(x.device)
    recipe = corral.Recipe(corral.Dropout(DROP, on=nn.ReLU), corral.WeightDecay(DECAY))
    objective = corral.Objective(model, recipe)
    optimizer = MemberOptimizer(objective, [RateGroup(list(model.parameters()), 1e-3)])
    return stepping(optimizer, lambda: objective(x, y), x, half)


def stack(sizes: Sequence[int], x: Tensor, y: Tensor, half: bool) -> Step:
    """A user's own modules and optimizer."""
    model = corral.Stack([layers(sizes, nn.Linear, dropout=False) for _ in x]).to(x.device)
    objective = corral.Objective(model, corral.Dropout(DROP, on=nn.ReLU))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=DECAY, fused=True)
    objective.attach(optimizer)
    return stepping(optimizer, lambda: objective(x, y), x, half)


CONTENDERS = {"plain loop": plain_loop, "vmap": vmap, "Corral": stacked_layers, "corral.Stack": stack}


def seconds_each(step: Callable[[], object], device: torch.device, rounds: int = 5) -> float:
    """The median over rounds of about a fifth of a second."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    timed(3)
    count = max(round(0.2 / timed(2)), 1)
    return sorted(timed(count) for _ in range(rounds))[rounds // 2]


def compare(sizes: Sequence[int], batch: int, members: int, device: torch.device) -> pd.DataFrame:
    x = torch.randn(members, batch, sizes[0], device=device)
    y = torch.randint(CLASSES, (members, batch), device=device)
    weights = [inputs * outputs for inputs, outputs in pairwise([*sizes, CLASSES])]
    operations = 2 * members * batch * (3 * sum(weights) - weights[0])  # the input needs no gradient
    rows = []
    for half in (False, True)[: 1 + has_bfloat16(device)]:
        square = torch.randn(16, 256, 256, device=device).to(torch.bfloat16 if half else torch.float32)
        peak = 2 * 16 * 256**3 / seconds_each(lambda square=square: square.bmm(square), device)
        for name, contender in CONTENDERS.items():
            seconds = seconds_each(contender(sizes, x, y, half), device)
            rows.append((name, str(square.dtype), members / seconds, operations / seconds / peak, peak / 1e9))
    table = pd.DataFrame(rows, columns=["contender", "dtype", "member-steps/s", "of bmm", "bmm GFLOP/s"])
    rate = table["member-steps/s"]
    return table.assign(**{"× float32 loop": rate / rate[0], "× float32 vmap": rate / rate[1]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--members", type=int, default=16)
    arguments = parser.parse_args()
    for sizes, batch in SHAPES:
        # Every contender runs as Corral's fits do: with freed memory kept, and denormal numbers flushed.
        job = partial(compare, sizes, batch, arguments.members, arguments.device)
        (table,) = run_side_by_side([job], 1, torch.get_num_threads())
        print(f"\n{'-'.join(map(str, sizes))}, batch {batch}\n{table.round(2).to_string(index=False)}")


if __name__ == "__main__":
    main()
