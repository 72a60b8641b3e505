"""Corral's search beside Optuna, and the command line on images, against their targets.

    python benchmarks/search.py FOLDER [--parts peer errors images] [--tasks mnist ...] [--seeds 0 1 2]
                                       [--threads 1] [--out results.jsonl]
    python benchmarks/search.py --merge results.jsonl more.jsonl

FOLDER holds ``images/`` (mnist.npz, fashion_mnist.npz, cifar10_subset.npz), ``tables/satimage.parquet``
and ``text/tiny_shakespeare.txt``. Test rows are scored once, after each method has returned its model.

    peer    test loss of ``corral.search`` with 60 s, and of Optuna over the same space with 180 s
    errors  test error of the small CNN on 1,000 images, plain and after a search of 120 s
    images  test error and peak memory of ``corral fit --time-limit 300`` and ``corral predict``

The table and the text played no part in choosing the search's portfolio. Each run has a process of its own.
"""

import argparse
import copy
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import corral
from corral.tuning.material import batch_size_for
from corral.tuning.scoring import SHARPNESS

IMAGE_FILES = {"mnist": "mnist.npz", "fashion": "fashion_mnist.npz", "cifar": "cifar10_subset.npz"}
PARTS = {
    "peer": (["mnist", "fashion", "table", "text"], {"corral": 60, "optuna": 180}),
    "errors": (["mnist", "fashion"], {"plain": 0, "corral": 120}),
    "images": (["mnist", "fashion", "cifar"], {"command": 300}),
}
ERROR_TARGETS = {
    "errors": {"mnist": 1.8, "fashion": 14.7},
    "images": {"mnist": 0.35, "fashion": 5.7, "cifar": 19.0},
}
MEMORY_TARGET_GB = 3.0
PEER_EPOCHS = (5, 300)  # up to the most that Corral trains for

Pair = tuple[Tensor, Tensor]


@dataclass
class Task:
    """Each model ends in a layer named ``head``."""

    make_model: Callable[[], nn.Module]
    train: Pair
    test: Pair
    stacks: bool = False

    @property
    def batch_size(self) -> int:
        """As Corral's search sets it under a time limit."""
        return batch_size_for(len(self.train[0]), cheap_rows=self.stacks)


class Classifier(nn.Module):
    def __init__(self, *body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(*body), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))


class CharacterLSTM(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(symbols, 32), nn.LSTM(32, 192, batch_first=True)
        self.head = nn.Linear(192, symbols)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def small_cnn() -> nn.Module:
    blocks = [(nn.Conv2d(i, o, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for i, o in ((1, 16), (16, 32))]
    dense = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU()
    return Classifier(*blocks[0], *blocks[1], *dense, width=128, classes=10)


def mlp(inputs: int, classes: int) -> nn.Module:
    return Classifier(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), width=128, classes=classes
    )


def load_task(folder: Path, name: str) -> Task:
    if name in IMAGE_FILES:
        with np.load(folder / "images" / IMAGE_FILES[name]) as arrays:
            train, test = (
                (
                    torch.tensor(arrays[f"x_{part}"][:rows, None]) / 255,
                    torch.tensor(arrays[f"y_{part}"][:rows]).long(),
                )
                for part, rows in (("train", 1000), ("test", None))
            )
        return Task(small_cnn, train, test)
    if name == "table":
        frame = pd.read_parquet(folder / "tables" / "satimage.parquet")
        x, y = frame.iloc[:, :-1].to_numpy(np.float32), pd.factorize(frame.iloc[:, -1])[0]
        x, x_test, y, y_test = map(
            torch.tensor, train_test_split(x, y, train_size=2000, random_state=0, stratify=y)
        )
        scaled, scaled_test = ((each - x.mean(0)) / x.std(0) for each in (x, x_test))
        return Task(partial(mlp, x.shape[1], int(y.max()) + 1), (scaled, y), (scaled_test, y_test), True)
    text = (folder / "text" / "tiny_shakespeare.txt").read_bytes()[: 1500 * 41]
    symbols, tokens = torch.tensor(list(text)).unique(return_inverse=True)
    train, test = ((rows[:, :-1], rows[:, 1:]) for rows in tokens.view(-1, 41).split(750))
    return Task(partial(CharacterLSTM, len(symbols)), train, test)


@torch.no_grad()
def flat_logits(model: nn.Module, data: Pair) -> Pair:
    model.eval()
    return torch.cat([model(x) for x in data[0].split(250)]).flatten(0, -2), data[1].flatten()


def calibrated_loss(model: nn.Module, data: Pair) -> tuple[float, float]:
    """The lowest log loss over the factors that Corral's search tries, and that factor."""
    logits, labels = flat_logits(model, data)
    return min((F.cross_entropy(logits * each, labels).nan_to_num(1e9).item(), each) for each in SHARPNESS)


def plain_loop(
    task: Task, data: Pair, recipe: corral.Recipe, lr: float, epochs: int, deadline: float = np.inf
) -> Iterator[nn.Module]:
    """An ordinary PyTorch loop that yields the model after each epoch, and hurries to meet ``deadline``."""
    model = task.make_model().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    objective = corral.Objective(model, recipe)
    objective.attach(optimizer)
    (x, y), started = data, time.monotonic()
    for epoch in range(epochs):
        model.train()
        batches = torch.randperm(len(x)).split(task.batch_size)
        for index, rows in enumerate(batches):
            progress = max(
                (epoch + index / len(batches)) / epochs, (time.monotonic() - started) / (deadline - started)
            )
            if not 0 <= progress < 1:
                return
            optimizer.param_groups[0]["lr"] = lr * corral.flat_then_linear(progress)
            optimizer.zero_grad()
            objective(x[rows], y[rows]).backward()
            optimizer.step()
        with objective.averaged():
            yield model


def last_model(models: Iterator[nn.Module]) -> nn.Module:
    for model in models:
        last = copy.deepcopy(model)
    return last


def run_optuna(task: Task, seconds: float, seed: int) -> nn.Module:
    """TPE with median pruning; then the best settings on all rows, with the same calibration as Corral's."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    deadline, space = time.monotonic() + seconds, corral.propose_space(task.make_model, task.train)
    order = torch.randperm(len(task.train[0]))
    valid, train = (
        tuple(each[rows] for each in task.train) for rows in order.tensor_split([len(order) // 5])
    )

    def settings(trial: Any) -> tuple[corral.Recipe, float, int]:
        strengths = [
            trial.suggest_float(f"strength {index}", each.low, each.high, log=True)
            if trial.suggest_categorical(f"on {index}", [False, True])
            else None
            for index, each in enumerate(space.ranges)
        ]
        lr = trial.suggest_float("lr", 3e-4, 3e-2, log=True)
        return space.recipe(strengths), lr, trial.suggest_int("epochs", *PEER_EPOCHS, log=True)

    def time_left(study: Any) -> float:
        """Less what retraining the best trial on all rows will take."""
        done = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        retraining = 1.3 * study.best_trial.duration.total_seconds() if done else seconds / 2
        return deadline - time.monotonic() - retraining

    def score(trial: Any) -> float:
        loss = sharpness = np.nan
        cut = time.monotonic() + min(time_left(trial.study), seconds / 4)
        for epoch, model in enumerate(plain_loop(task, train, *settings(trial), cut)):
            loss, sharpness = calibrated_loss(model, valid)
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        trial.set_user_attr("sharpness", sharpness)
        return loss

    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=5)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    while time_left(study) > seconds / 100:
        study.optimize(score, n_trials=1)
    best = study.best_trial
    model = last_model(plain_loop(task, task.train, *settings(best), deadline + seconds / 20))
    for weight in model.head.parameters():
        weight.detach().mul_(best.user_attrs["sharpness"])
    return model


def run_commands(path: Path, seconds: float, seed: int, report: bool) -> tuple[Pair, float, corral.Recipe]:
    """Test logits and labels, the seconds that ``corral fit`` took from start to exit, and its recipe."""
    with tempfile.TemporaryDirectory() as folder:
        model, answers = Path(folder, "model"), Path(folder, "answers.csv")

        def command(*arguments: object) -> None:
            subprocess.run(
                [sys.executable, "-m", "corral.cli", *map(str, arguments)], check=True, stdout=sys.stderr
            )

        started = time.monotonic()
        command(
            "fit",
            path,
            "--out",
            model,
            "--time-limit",
            seconds,
            "--seed",
            seed,
            *["--no-report"] * (not report),
        )
        taken = time.monotonic() - started
        command("predict", model, path, "--out", answers)
        probabilities = pd.read_csv(answers).filter(like="probability_").to_numpy()
        with np.load(path) as arrays:
            labels = torch.tensor(arrays["y_test"]).long().flatten()
        return (
            (torch.tensor(probabilities).clamp_min(1e-12).log(), labels),
            taken,
            corral.load(model).recipes_[0][0],
        )


def run(folder: Path, name: str, method: str, seconds: float, seed: int, report: bool) -> dict[str, Any]:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    if method == "command":
        (logits, truth), taken, recipe = run_commands(
            folder / "images" / IMAGE_FILES[name], seconds, seed, report
        )
    else:
        task, recipe, started = load_task(folder, name), None, time.monotonic()
        if method == "corral":
            found = corral.search(task.make_model, task.train, time_limit=seconds, seed=seed)
            model, recipe = found.model, found.recipe
            print(f"lr {found.lr}, taken at step {found.stop} of {found.steps}", flush=True)
        elif method == "optuna":
            model = run_optuna(task, seconds, seed)
        else:
            model = last_model(plain_loop(task, task.train, corral.Recipe(), 1e-3, 30))
        taken = time.monotonic() - started
        logits, truth = flat_logits(model, task.test)
    measured = resource.RUSAGE_CHILDREN if method == "command" else resource.RUSAGE_SELF
    return {
        "loss": F.cross_entropy(logits, truth).item(),
        "error": 100 * (logits.argmax(1) != truth).float().mean().item(),
        "limit": seconds,
        "seconds": taken,
        "threads": torch.get_num_threads(),
        "gb": resource.getrusage(measured).ru_maxrss * 1024 / 1e9,
        "recipe": " ".join(repr(part).removeprefix("corral.") for part in recipe or ()),
    }


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Of two results for one run, the later counts."""
    keys = ["part", "task", "method"]
    groups = results.drop_duplicates([*keys, "seed"], keep="last").groupby(keys)
    largest = dict.fromkeys(["limit", "seconds", "threads", "gb"], "max")
    table = groups.agg({"seed": "count", "loss": "mean", "error": "mean"} | largest)
    table = table.rename(columns={"seed": "seeds"}).assign(target="", met="")
    for (part, task, method), row in table.iterrows():
        if method == "corral" and (part, task, "optuna") in table.index:
            peer = table.loc[(part, task, "optuna"), "loss"]
            target, met = f"loss ≤ {peer:.4f}", row.loss <= peer
        elif method != "plain" and part in ERROR_TARGETS:
            most = ERROR_TARGETS[part][task]
            target, met = f"error ≤ {most}%", row.error <= most
            if part == "images":
                target, met = f"{target}, {MEMORY_TARGET_GB:g} GB", met and row.gb <= MEMORY_TARGET_GB
        else:
            continue
        table.loc[(part, task, method), ["target", "met"]] = target, "yes" if met else "no"
    return table.round({"loss": 4, "error": 2, "seconds": 1, "gb": 2})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tasks", nargs="+", choices=[*IMAGE_FILES, "table", "text"])
    parser.add_argument("--methods", nargs="+", choices=["corral", "optuna", "plain", "command"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--threads", type=int, help="for each run; by default as many as torch takes")
    parser.add_argument("--report", action="store_true", help="let corral fit write its report too")
    parser.add_argument("--out", type=Path, help="a JSON-lines file to append each result to")
    parser.add_argument(
        "--merge", nargs="+", type=Path, help="run nothing, and print the table of these files"
    )
    parser.add_argument(
        "--time-scale", type=float, default=1.0, help="a factor on every limit, for a smoke test"
    )
    options, results = parser.parse_args(), []
    if options.merge:
        results = [json.loads(line) for path in options.merge for line in path.read_text().splitlines()]
        print(summarise(pd.DataFrame(results)).to_string())
        return
    if options.folder is None:
        parser.error("give FOLDER or --merge")
    if options.threads:
        os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(options.threads)))
    runs = [
        {"part": part, "task": task, "method": method, "seed": seed}
        for seed in options.seeds
        for part in options.parts
        for task in PARTS[part][0]
        for method in PARTS[part][1]
        if task in (options.tasks or [task]) and method in (options.methods or [method])
    ]
    if not runs:
        parser.error("no run matches those parts, tasks and methods")
    for each in runs:
        seconds = PARTS[each["part"]][1][each["method"]] * options.time_scale
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(
                run, options.folder, each["task"], each["method"], seconds, each["seed"], options.report
            )
            results.append(each | job.result())
        print(json.dumps(results[-1]), flush=True)
        if options.out:
            with options.out.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print(f"\ntorch {torch.__version__}")
    print(summarise(pd.DataFrame(results)).to_string())


if __name__ == "__main__":
    main()
