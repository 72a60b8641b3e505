"""Tangent distance on USPS beside 1-NN, and the manifold tangent classifier on MNIST with 1,000 labels.

    python benchmarks/tangents.py distance FOLDER [--seeds 0 1 2] [--develop]
    python benchmarks/tangents.py manifold FOLDER [--seeds 0 1 2] [--develop]

FOLDER holds ``usps.npz`` and ``mnist.npz``. Tangent distance draws nothing, so there a seed only shuffles the
training images and repeats the timing. ``--develop`` scores on training images that it leaves out.
The published error of the manifold tangent classifier with 1,000 labels is 3.64%.
"""

import argparse
import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor
from unlabelled import Digits, compare

import corral

NEIGHBOURS: dict[str, Any] = {
    "two-sided": corral.TangentDistanceClassifier(),
    "one-sided": corral.TangentDistanceClassifier(sides=1),
    "scikit-learn 1-NN": KNeighborsClassifier(1, algorithm="brute"),
}


def compare_distances() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--develop", action="store_true")
    arguments, rows = parser.parse_args(), []
    with np.load(arguments.folder / "usps.npz") as file:
        x, x_test = (file[name].reshape(-1, 256).astype(np.float32) for name in ("x_train", "x_test"))
        y, y_test = file["y_train"], file["y_test"]
    if arguments.develop:
        x, y, x_test, y_test = x[:-2000], y[:-2000], x[-2000:], y[-2000:]
    before = peak_megabytes()
    for seed in arguments.seeds:
        order = np.random.default_rng(seed).permutation(len(y))
        for name, model in NEIGHBOURS.items():
            start = time.perf_counter()
            model.fit(x[order], y[order])
            fitted = time.perf_counter()
            error = 100 * (1 - model.score(x_test, y_test))
            times = {"fit s": fitted - start, "predict s": time.perf_counter() - fitted}
            rows.append({"method": name, "error %": error} | times)
    print(pd.DataFrame(rows).groupby("method", sort=False).agg(["mean", "max"]).round(3))
    print(f"{len(y_test):,} images, {torch.get_num_threads()} thread(s)")
    print(f"Peak memory grew by {peak_megabytes() - before:.0f} MB")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def with_manifold(digits: Digits, seed: int, **parameters: Any) -> Tensor:
    model = corral.ManifoldTangentClassifier(random_state=seed, **parameters)
    return torch.tensor(model.fit(digits.x.numpy(), digits.y.numpy()).predict(digits.x_test.numpy()))


if __name__ == "__main__":
    task = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if task == "distance":
        compare_distances()
    elif task == "manifold":
        methods: dict[str, Any] = {
            "tangents": with_manifold,
            "tangents-off": partial(with_manifold, tangent_weight=0.0),
        }
        compare(methods, 1000, __doc__)
    else:
        sys.exit(__doc__)
