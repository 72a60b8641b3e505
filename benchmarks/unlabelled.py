"""MNIST with 100 labels and the rest unlabelled: test error beside the labels alone and ``LabelSpreading``.

    python benchmarks/unlabelled.py FOLDER [--seeds 0 1 2] [--methods semi-supervised labels-alone]

FOLDER holds ``mnist.npz``. A seed draws ten labels of each class. There is no validation set: the mean
of three small networks is scored. ``--develop`` scores on the last 10,000 training images, left out.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import corral

HELD_OUT = 10_000
NETWORKS, STEPS, BATCH_SIZE = 3, 1000, 25


class Digits(NamedTuple):
    """Images from 0 to 1. ``y`` is −1 where the label is hidden."""

    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor


def load_digits(folder: Path, labels: int, seed: int, develop: bool) -> Digits:
    with np.load(folder / "mnist.npz") as file:
        x, x_test = (torch.tensor(file[name])[:, None] / 255 for name in ("x_train", "x_test"))
        y, y_test = (torch.tensor(file[name]).long() for name in ("y_train", "y_test"))
    if develop:
        x, y, x_test, y_test = x[:-HELD_OUT], y[:-HELD_OUT], x[-HELD_OUT:], y[-HELD_OUT:]
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    shown = torch.cat([order[y[order] == digit][: labels // 10] for digit in range(10)])
    return Digits(x, torch.full_like(y, -1).index_copy(0, shown, y[shown]), x_test, y_test)


def make_network() -> nn.Module:
    def block(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    blocks = *block(1, 16, 5, 2), *block(16, 32, 3, 2), *block(32, 32, 3, 1), *block(32, 64, 3, 2)
    network = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def train_network(digits: Digits, seed: int, *terms: corral.Regularizer) -> nn.Module:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # a confident network's gradients underflow, which is slow
    known, augmentation = digits.y >= 0, (corral.Affine(1.3), corral.InputNoise(0.1))
    spare = DataLoader(TensorDataset(digits.x[~known]), 64, shuffle=True, drop_last=True)
    run = corral.train(
        make_network(),
        (digits.x[known], digits.y[known]),
        unlabelled=spare if terms else None,
        recipe=corral.Recipe(*augmentation, corral.WeightDecay(0.05), corral.EMA(0.99), *terms),
        epochs=STEPS * BATCH_SIZE // int(known.sum()),
        batch_size=BATCH_SIZE,
        lr=6e-3,
        schedule=corral.flat_then_linear,
        seed=seed,
    )
    return run.model


def with_networks(digits: Digits, seed: int, *terms: corral.Regularizer) -> Tensor:
    """Several short runs, since a single one can settle on a wrong guess for a whole style of digit."""
    networks = [train_network(digits, NETWORKS * seed + index, *terms) for index in range(NETWORKS)]
    return corral.Ensemble(networks).predict(digits.x_test).mean.argmax(1)


def with_unlabelled(digits: Digits, seed: int) -> Tensor:
    guesses = corral.PseudoLabels(corral.LinearSchedule(0.0, 2.0, STEPS), shares=[0.1] * 10)
    return with_networks(digits, seed, guesses, corral.VAT(2.2, weight=3.0))


def with_label_spreading(digits: Digits, seed: int) -> Tensor:
    """On 50 principal components, which is both faster and more accurate than on the pixels."""
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.semi_supervised import LabelSpreading

    spreading = LabelSpreading("knn", n_neighbors=7, alpha=0.99, max_iter=1000)
    model = make_pipeline(PCA(50, random_state=seed), spreading).fit(
        digits.x.flatten(1).numpy(), digits.y.numpy()
    )
    return torch.tensor(model.predict(digits.x_test.flatten(1).numpy()))


METHODS: dict[str, Callable[[Digits, int], Tensor]] = {
    "semi-supervised": with_unlabelled,
    "labels-alone": with_networks,
    "label-spreading": with_label_spreading,
}


def compare(
    methods: dict[str, Callable[[Digits, int], Tensor]], labels: int, description: str | None
) -> None:
    """The command line: each chosen method's error and time on each seed."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--develop", action="store_true")
    arguments, rows = parser.parse_args(), []
    for seed in arguments.seeds:
        digits = load_digits(arguments.folder, labels, seed, arguments.develop)
        for name in arguments.methods:
            start = time.perf_counter()
            error = 100 * (methods[name](digits, seed) != digits.y_test).double().mean().item()
            rows.append({"method": name, "error %": error, "seconds": time.perf_counter() - start})
            print(f"seed {seed}, {name}: {error:.2f}% in {rows[-1]['seconds']:.0f} s", flush=True)
    summary = pd.DataFrame(rows).groupby("method", sort=False).agg(["mean", "max"])
    print(f"\n{labels:,} labels, {torch.get_num_threads()} thread(s)\n{summary.round(2)}")


if __name__ == "__main__":
    compare(METHODS, 100, __doc__)
