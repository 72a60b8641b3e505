"""Test errors on images against their targets, on as many threads as torch takes.

    python benchmarks/search_images.py FOLDER --cache CACHE [--methods plain search command]
                                              [--tasks mnist ...] [--seeds 0 1 2]

FOLDER holds ``images/`` (mnist.npz, fashion_mnist.npz, cifar10_subset.npz). A run in CACHE is not repeated.

    plain    the small CNN on 1,000 images, after 30 epochs of Adam
    search   the same after a search of 120 s
    command  ``corral fit --time-limit 300`` and ``corral predict`` on the whole file, with peak memory
"""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from search_controls import last_state, predict, recipe_epochs
from search_results import Cache, Result, in_own_process, peak_gb, search_details, task_table
from search_scoring import score
from search_tasks import TASKS
from timing import command, seconds

import corral

FILES = {"mnist": "mnist.npz", "fashion": "fashion_mnist.npz", "cifar": "cifar10_subset.npz"}
ERROR_TARGETS = {
    "plain": {"mnist": np.nan, "fashion": np.nan},
    "search": {"mnist": 1.8, "fashion": 14.7},
    "command": {"mnist": 0.35, "fashion": 5.7, "cifar": 19.0},
}
MEMORY_TARGET_GB = 3.0
SEARCH_SECONDS = 120
COMMAND_SECONDS = 300


def run_small_cnn(method: str, name: str, seed: int, options: argparse.Namespace) -> Result:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    task, started = TASKS[name](options.folder), time.monotonic()
    if method == "search":
        limit = SEARCH_SECONDS * options.time_scale
        found = corral.search(task.make_model, task.train, time_limit=limit, seed=seed)
        model, details = found.model, search_details(found)
    else:
        state = last_state(recipe_epochs(task, task.train, corral.Recipe(), lr=1e-3, epochs=30))
        model, details = task.make_model(), {}
        model.load_state_dict(state)
    taken = time.monotonic() - started
    losses, error = score([(predict(model, task.test[0]), task.test[1])])
    return Result(losses, taken, error, peak_gb(), details=details)


def run_commands(name: str, seed: int, options: argparse.Namespace) -> Result:
    """The seconds are those of ``corral fit``, from start to exit."""
    path = options.folder / "images" / FILES[name]
    flags = ["--time-limit", COMMAND_SECONDS * options.time_scale, "--seed", seed]
    if not options.report:
        flags.append("--no-report")
    with tempfile.TemporaryDirectory() as folder:
        model, predictions = Path(folder, "model"), Path(folder, "predictions.csv")
        taken = seconds(command, "fit", path, "--out", model, *flags)
        command("predict", model, path, "--out", predictions)
        probabilities = torch.tensor(pd.read_csv(predictions).filter(like="probability_").to_numpy())
        recipe = corral.load(model).recipes_[0][0]
    with np.load(path) as arrays:
        labels = torch.tensor(arrays["y_test"]).long().flatten()
    losses, error = score([(probabilities.clamp_min(1e-12).log(), labels)])
    return Result(losses, taken, error, peak_gb(resource.RUSAGE_CHILDREN), details={"recipe": repr(recipe)})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the result of each run")
    parser.add_argument("--methods", nargs="+", choices=ERROR_TARGETS, default=list(ERROR_TARGETS))
    parser.add_argument("--tasks", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--report", action="store_true", help="let corral fit write its report too")
    parser.add_argument("--time-scale", type=float, default=1.0, help="a factor on every limit")
    options = parser.parse_args()
    cache = Cache(options.cache)
    for method in options.methods:
        run = run_commands if method == "command" else partial(run_small_cnn, method)
        label, runs = f"{method}-{options.time_scale:g}x", {}
        for name in ERROR_TARGETS[method]:
            if name in options.tasks:
                for seed in options.seeds:
                    cache.fill(label, name, seed, partial(in_own_process, run, name, seed, options))
                runs[name] = cache.read(label, name, options.seeds)
        if runs:
            table = task_table(runs, controls=()).assign(target=pd.Series(ERROR_TARGETS[method]))
            met = table["error"] <= table["target"]
            if method == "command":
                met &= table["peak_gb"] <= MEMORY_TARGET_GB
            table["met"] = met.where(table["target"].notna())
            print(f"\n{method}\n{table.dropna(axis='columns', how='all').round(4).to_string()}")


if __name__ == "__main__":
    main()
