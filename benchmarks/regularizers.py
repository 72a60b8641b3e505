"""Time a training step with each regularizer beside the same step written by hand (see by_hand.py).

    python benchmarks/regularizers.py [--only PATTERN ...] [--quick]

The two sides take turns, and each figure is the median over pairs of turns, so a busy machine
slows both alike. Peak memory is that of all tensors, weights and optimizer state included.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from by_hand import ALL, Case, Hand, cases, problem
from torch import nn

import corral

Work = Callable[[], object]
TIME_LIMIT, MEMORY_LIMIT, EMPTY_LIMIT, DROPOUT_SPEEDUP, RATE_LIMIT = 1.05, 1.10, 50e-6, 3.0, 0.01


class Timing(NamedTuple):
    ours: float
    theirs: float
    ratio: float
    difference: float


def corral_step(model_name: str, case: Case) -> Work:
    model, x, y = problem(model_name)
    objective, optimizer = corral.Objective(model, case.part), torch.optim.Adam(model.parameters())
    objective.attach(optimizer)

    def step() -> None:
        optimizer.zero_grad()
        objective(x, y).backward()
        optimizer.step()

    return step


def hand_step(model_name: str, case: Case) -> Work:
    model, x, y = problem(model_name)
    hand = Hand(model, torch.optim.Adam(model.parameters()), case)

    def step() -> None:
        hand.optimizer.zero_grad()
        case.loss(hand, case.inputs(x) if case.inputs else x, y).backward()
        hand.optimizer.step()
        if case.each_weight:
            with torch.no_grad():
                for weight in hand.weights.values():
                    case.each_weight(hand, weight)
        if case.after:
            case.after(hand)

    return step


def compare(ours: Work, theirs: Work, seconds: float, least: int = 5) -> Timing:
    """Time both in pairs, swapping who goes first, for about ``seconds``."""
    # On one thread, CPU time is the same as wall time but leaves out other processes' turns.
    clock = (
        time.thread_time if torch.get_num_threads() == 1 and sys.platform == "linux" else time.perf_counter
    )
    ours(), theirs()
    pairs: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(pairs) < least or time.perf_counter() < deadline:
        pair = [0.0, 0.0]
        for side in (0, 1) if len(pairs) % 2 else (1, 0):
            started = clock()
            (ours, theirs)[side]()
            pair[side] = clock() - started
        pairs.append(pair)
    return Timing(*map(statistics.median, zip(*((a, b, a / b, a - b) for a, b in pairs), strict=True)))


def peak_bytes(build: Callable[[], Work]) -> int:
    """The most that is allocated at once, from building the model through two steps."""
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        step = build()
        step(), step()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def verdict(met: bool) -> str:
    return "" if met else "  MISSED"


def time_steps(model: str, name: str, case: Case, seconds: float) -> None:
    sides = [partial(build, model, case) for build in (corral_step, hand_step)]
    timing = compare(*(build() for build in sides), seconds / (8 if model == "mlp" else 1))
    line = f"{model:12}{name:19}{timing.ours * 1e3:9.2f}{timing.theirs * 1e3:9.2f}{timing.ratio:8.3f}"
    if model != "mlp":
        memory = peak_bytes(sides[0]) / peak_bytes(sides[1])
        line += f"{memory:8.3f}" + verdict(timing.ratio <= TIME_LIMIT and memory <= MEMORY_LIMIT)
    elif name == "empty":
        line += f"  adds {timing.difference * 1e6:.0f} µs" + verdict(timing.difference <= EMPTY_LIMIT)
    print(line, flush=True)


def time_dropout(seconds: float) -> None:
    print("\nDropout on [256, 1024], forward and backward: rate, realised rate, speed-up over nn.Dropout")
    x, gradient = torch.ones(256, 1024, requires_grad=True), torch.ones(256, 1024)
    for rate in (0.001, 0.01, 0.03, 0.05, 0.07, 0.1, 0.2, 0.5):
        part, strength = corral.Dropout(rate), torch.tensor([rate])

        def ours(
            x: torch.Tensor, part: corral.Dropout = part, strength: torch.Tensor = strength
        ) -> torch.Tensor:
            return part.apply(x.unsqueeze(0), strength, corral.Noise(x.device)).squeeze(0)

        sides = (
            partial(lambda f: torch.autograd.grad(f(x), x, gradient), f) for f in (ours, nn.Dropout(rate))
        )
        speedup = 1 / compare(*sides, seconds / 4).ratio
        realised = statistics.fmean(
            (ours(x) == 0).double().mean().item() for _ in range(20 + int(0.5 / rate))
        )
        met = speedup >= DROPOUT_SPEEDUP and abs(realised / rate - 1) <= RATE_LIMIT
        print(f"{rate:8}{realised:12.6f}{speedup:8.2f}{verdict(met)}")


def time_attack(seconds: float) -> None:
    import foolbox
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    model = corral.train(nn.Sequential(*layers), (x[:1297], y[:1297]), epochs=10, lr=3e-3).model
    x, y, wrapped = x[1297:], y[1297:], foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    print("\nPGD-20 on 500 digits: norm, robust accuracy here and by Foolbox, ms here and by Foolbox, ratio")
    for norm, radius, kind in [("linf", 0.1, foolbox.attacks.LinfPGD), ("l2", 0.5, foolbox.attacks.L2PGD)]:
        attack = corral.PGD(radius, norm=norm, bounds=(0, 1), steps=20, step_size=0.125, random_start=False)
        peer = partial(kind(rel_stepsize=0.125, steps=20, random_start=False), wrapped, x, y, epsilons=radius)
        ours = partial(corral.robust_accuracy, model, x, y, attack, batch_size=len(x))
        found, expected = ours(), 1 - peer()[2].double().mean().item()
        timing = compare(ours, peer, seconds, least=3)
        print(
            f"{norm:8}{found:8.3f}{expected:8.3f}{timing.ours * 1e3:9.1f}{timing.theirs * 1e3:9.1f}"
            f"{timing.ratio:8.3f}{verdict(abs(found - expected) < 1e-9)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="globs over MODEL/CASE, 'masks' and 'foolbox'"
    )
    parser.add_argument("--quick", action="store_true", help="a quarter of the time for each case")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    seconds = 0.5 if arguments.quick else 2.0

    def wanted(*names: str) -> bool:
        return any(fnmatch(name, pattern) for name in names for pattern in arguments.only)

    print(f"{'model':12}{'case':19}{'ms':>9}{'by hand':>9}{'time':>8}{'memory':>8}")
    for model in ALL:
        for name, case in cases(model).items():
            if wanted(model, name, f"{model}/{name}"):
                time_steps(model, name, case, seconds)
    if wanted("masks"):
        time_dropout(seconds)
    if wanted("foolbox"):
        time_attack(seconds)


if __name__ == "__main__":
    main()
