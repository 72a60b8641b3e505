"""Stored runs, their summary, and the options that ``search.py`` and ``fine_tuning.py`` share."""

import argparse
import json
import multiprocessing
import resource
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean

Splits = Mapping[str, Collection[str]]
"""The names of the development tasks, and of the reserved ones."""

TOLERANCE = 1.02


@dataclass
class Result:
    """One method's run on one task with one seed.

    Attributes:
        losses: The loss on each test example.
        error: The percentage of wrong test predictions, if there are classes.
        limit: The seconds that the method was given, if the label does not say.
        details: What the method chose.
    """

    losses: list[float]
    seconds: float
    error: float | None = None
    peak_gb: float | None = None
    limit: float | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Cache:
    """A folder of ``LABEL/TASK-SEED.json``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, label: str, task: str, seed: int) -> Path:
        return self.folder / label / f"{task}-{seed}.json"

    def labels(self) -> list[str]:
        return sorted({path.parent.name for path in self.folder.glob("*/*.json")})

    def read(self, label: str, task: str, seeds: Sequence[int]) -> dict[int, Result]:
        """The results that exist, by seed."""
        paths = {seed: self.path(label, task, seed) for seed in seeds}
        return {seed: Result(**json.loads(path.read_text())) for seed, path in paths.items() if path.exists()}

    def fill(self, label: str, task: str, seed: int, run: Callable[[], Result]) -> None:
        """Store the result of ``run``, unless there is one already."""
        path = self.path(label, task, seed)
        if path.exists():
            return
        result = run()
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(asdict(result)))
        unfinished.replace(path)
        loss = np.mean(result.losses)
        print(f"{label} {task} seed {seed}: {loss:.4f} in {result.seconds:.1f} s", flush=True)


def in_own_process(run: Callable[..., Result], *arguments: Any) -> Result:
    """A process's peak memory never falls, so a run that measures it needs a new one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, *arguments).result()


def peak_gb(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss * 1024 / 1e9


def search_details(found: Any) -> dict[str, Any]:
    return {
        "recipe": " ".join(repr(part).removeprefix("corral.") for part in found.recipe),
        "lr": found.lr,
        "estimated_loss": found.loss.value,
        "notes": list(found.notes),
        "trials": found.trials.drop(columns="recipe", errors="ignore").to_csv(index=False),
    }


def mean_losses(results: Mapping[int, Result], seeds: Collection[int]) -> np.ndarray:
    """Each test example's loss, averaged over seeds."""
    return np.mean([results[seed].losses for seed in seeds], axis=0)


def paired_ratio(ours: Mapping[int, Result], theirs: Mapping[int, Result]) -> tuple[float, float]:
    """The ratio of mean losses on the seeds that both have, and its standard error over test examples."""
    seeds = ours.keys() & theirs.keys()
    if not seeds:
        return np.nan, np.nan
    above, below = mean_losses(ours, seeds), mean_losses(theirs, seeds)
    ratio = above.mean() / below.mean()
    return ratio, np.std(above - ratio * below, ddof=1) / np.sqrt(len(below)) / below.mean()


def task_table(runs: Mapping[str, Mapping[int, Result]], controls: Collection[str]) -> pd.DataFrame:
    """A row for each label. The ratio is left out until every control has run."""
    rows = {}
    for label, results in runs.items():
        each_seed = pd.DataFrame(map(vars, results.values()))
        each_seed = each_seed[["error", "seconds", "limit", "peak_gb"]].astype(float)
        rows[label] = {
            "seeds": len(results),
            "loss": mean_losses(results, results).mean(),
            "error": each_seed["error"].mean(),
            "seconds": each_seed["seconds"].max(),
            "limit": each_seed["limit"].max(),
            "peak_gb": each_seed["peak_gb"].max(),
        }
        if controls and all(control in runs for control in controls):
            # The better control is the one against which the ratio is highest.
            ratio, error = max(paired_ratio(results, runs[control]) for control in controls)
            verdict = "yes" if ratio - 2 * error > TOLERANCE else ""
            rows[label] |= {"to_control": ratio, "std_error": error, "clearly_worse": verdict}
    return pd.DataFrame.from_dict(rows, orient="index")


def geometric_mean(ratios: Sequence[float]) -> str:
    known = [ratio for ratio in ratios if not np.isnan(ratio)]
    return f"{gmean(known):.3f} ({len(known)})" if known else ""


def print_summary(
    cache: Cache, splits: Splits, controls: Mapping[str, Collection[str]], options: argparse.Namespace
) -> None:
    """For each split, every task's losses, and then the geometric means. ``controls`` is by task."""
    labels = cache.labels()
    if options.only:
        wanted = {*options.only, *(label for each in controls.values() for label in each)}
        labels = [label for label in labels if label in wanted]
    for split, tasks in splits.items():
        runs = {}
        for task in tasks:
            results = {label: cache.read(label, task, options.seeds) for label in labels}
            if any(results.values()):
                runs[task] = {label: each for label, each in results.items() if each}
        if not runs:
            continue
        table = pd.concat({task: task_table(runs[task], controls[task]) for task in runs})
        shown = table.dropna(axis="columns", how="all")
        shown = shown.round({"error": 2, "seconds": 1, "limit": 1, "peak_gb": 2})
        print(f"\n{split.capitalize()} tasks\n{shown.round(4).to_string(na_rep='')}")
        means = pd.DataFrame(index=table.index.unique(1))
        if "to_control" in table:
            means["better control"] = table["to_control"].groupby(level=1).agg(geometric_mean)
        for theirs in means.index:
            for ours in means.index:
                ratios = [paired_ratio(each.get(ours, {}), each.get(theirs, {}))[0] for each in runs.values()]
                means.loc[ours, theirs] = geometric_mean(ratios)
        print(f"\nGeometric mean of the row's loss over the column's (number of tasks)\n{means.to_string()}")


def make_parser(description: str | None, splits: Splits, methods: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*splits, *(task for tasks in splits.values() for task in tasks)]
    parser.add_argument("folder", type=Path, nargs="?", help="the data; without it, only the summary is made")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the result of each run")
    parser.add_argument("--tasks", nargs="+", choices=names, default=["development"])
    parser.add_argument("--methods", nargs="+", choices=methods, default=["search"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--label", default="search", help="a name for this version of the search")
    parser.add_argument("--only", nargs="+", metavar="LABEL", help="what to summarise, besides the controls")
    return parser


def select_tasks(splits: Splits, names: Collection[str]) -> dict[str, list[str]]:
    """The tasks that are named, alone or by their split."""
    return {
        split: [task for task in tasks if task in names or split in names] for split, tasks in splits.items()
    }
