"""``corral.search`` on pretrained models, beside a plain fine-tune, a tuned probe and Optuna.

    python benchmarks/fine_tuning.py FOLDER --cache CACHE --methods plain probe
    python benchmarks/fine_tuning.py FOLDER --cache CACHE --label NAME [--tasks trec ...]
    python benchmarks/fine_tuning.py FOLDER --cache CACHE --methods optuna --budget 8 --seeds 0
    python benchmarks/fine_tuning.py --cache CACHE [--tasks development reserved]

FOLDER holds the data that ``fine_tuning_tasks.py`` reads. The models come from the Hugging Face hub; they
need transformers, and peft or timm for some tasks. Each run has one thread and a process of its own. A run
in CACHE is not repeated. The reserved tasks are for confirming a result, never for choosing.

    plain   AdamW at set rates. A second run, on four fifths of the rows, gives its temperature,
            and counts towards neither its time nor its memory
    probe   logistic regression on frozen features; the language model has none
    search  whichever ``corral`` is imported, with the time of --budget plain fine-tunes; stored as NAME-4x
    optuna  TPE over the rate, the epochs and the decay, likewise; stored as optuna-8x
"""

import time
from functools import partial
from pathlib import Path
from statistics import mean

import fine_tuning_controls as controls
import torch
from fine_tuning_tasks import DEVELOPMENT, RESERVED, TASKS, Task
from search_results import (
    Cache,
    Result,
    in_own_process,
    make_parser,
    peak_gb,
    print_summary,
    search_details,
    select_tasks,
)
from search_scoring import score

import corral

SPLITS = {"development": DEVELOPMENT, "reserved": RESERVED}
CONTROLS = dict.fromkeys(TASKS, ("plain", "probe")) | {"restaurants": ("plain",)}


def fit(method: str, task: Task, limit: float | None, seed: int) -> controls.Fitted:
    if method == "plain":
        return controls.Fitted.of(controls.fine_tune(task, task.train, task.plain))
    if method == "probe":
        return controls.tuned_probe(task, seed)
    if method == "optuna":
        return controls.optuna_search(task, limit, seed)
    loader = torch.utils.data.DataLoader(task.train, task.batch_size, shuffle=True, collate_fn=task.collate)
    found = corral.search(task.make_model, loader, time_limit=limit, seed=seed, device="cpu")
    return controls.Fitted.of(found.model, **search_details(found))


def run(method: str, name: str, folder: Path, limit: float | None, seed: int) -> Result:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = TASKS[name](folder)
    task.make_model()  # so that no download or import is timed
    torch.manual_seed(seed)
    started = time.monotonic()
    fitted = fit(method, task, limit, seed)
    taken, peak = time.monotonic() - started, peak_gb()
    if method == "plain":
        _, fitted.temperature = controls.validate(task, *controls.hold_out(task), task.plain)
    losses, error = score(controls.predictions(task, fitted, task.test))
    return Result(losses, taken, error, peak, limit, fitted.details | {"temperature": fitted.temperature})


def main() -> None:
    parser = make_parser(__doc__, SPLITS, ["plain", "probe", "search", "optuna"])
    parser.add_argument("--budget", type=float, default=4, help="the time limit, in plain fine-tunes")
    options = parser.parse_args()
    cache, splits = Cache(options.cache), select_tasks(SPLITS, options.tasks)

    def fill(label: str, method: str, name: str, limit: float | None = None) -> None:
        for seed in options.seeds:
            arguments = method, name, options.folder, limit, seed
            cache.fill(label, name, seed, partial(in_own_process, run, *arguments))

    to_run = [name for names in splits.values() for name in names] if options.folder else []
    for name in to_run:
        for method in options.methods:
            if method in CONTROLS[name]:
                fill(method, method, name)
            elif method in ("search", "optuna"):
                fill("plain", "plain", name)
                plain_seconds = mean(
                    each.seconds for each in cache.read("plain", name, options.seeds).values()
                )
                label = f"{options.label if method == 'search' else method}-{options.budget:g}x"
                fill(label, method, name, options.budget * plain_seconds)
    print_summary(cache, splits, CONTROLS, options)


if __name__ == "__main__":
    main()
