"""``corral.search`` beside two controls and Optuna, on ten tasks, each run on one thread.

    python benchmarks/search.py FOLDER --cache CACHE --methods adamw starting-recipe
    python benchmarks/search.py FOLDER --cache CACHE --label NAME [--time-limit 30] [--tasks cifar ...]
    python benchmarks/search.py FOLDER --cache CACHE --methods optuna --time-limit 180
    python benchmarks/search.py --cache CACHE [--tasks development reserved]

FOLDER holds the data that ``search_tasks.py`` reads. A run that is in CACHE is not repeated, so give each
version of the search a label of its own. The reserved tasks are for confirming a result, never for choosing.

    search           whichever ``corral`` is imported; stored as NAME-30s
    adamw            plain AdamW at the best of three rates, with early stopping, in at most 30 s
    starting-recipe  the search's first recipe alone for 30 s, at its best state by validation
    optuna           TPE over the search's space; stored as optuna-180s
"""

import time
from functools import cache, partial

import search_controls as controls
import torch
from search_results import Cache, Result, make_parser, print_summary, search_details, select_tasks
from search_scoring import score
from search_tasks import DEVELOPMENT, RESERVED, TASKS, Task

import corral

CONTROLS = ("adamw", "starting-recipe")
CONTROL_SECONDS = 30
SPLITS = {"development": DEVELOPMENT, "reserved": RESERVED}


@cache
def warm_up() -> None:
    """Make the imports that torch and Corral put off, so that the first run does not pay for them."""
    x = torch.randn(40, 2)
    model = partial(torch.nn.Linear, 2, 2)
    torch.optim.AdamW(model().parameters())
    corral.search(model, (x, (x[:, 0] > 0).long()), time_limit=0.5)


def fit(method: str, name: str, task: Task, seconds: float, seed: int) -> controls.Fitted:
    if method == "adamw":
        return controls.plain_adamw(task, seconds)
    if method == "starting-recipe":
        return controls.starting_recipe(task, *controls.STARTING_RECIPES[name], seconds)
    if method == "optuna":
        return controls.optuna_search(task, seconds, seed)
    found = corral.search(
        task.make_model, task.train, loss=task.loss, time_limit=seconds, seed=seed, device="cpu"
    )
    return found.model, search_details(found)


def run(method: str, name: str, task: Task, seconds: float, seed: int) -> Result:
    warm_up()
    torch.manual_seed(seed)
    started = time.monotonic()
    model, details = fit(method, name, task, seconds, seed)
    taken = time.monotonic() - started
    losses, error = score([(controls.predict(model, task.test[0]), task.test[1])])
    return Result(losses, taken, error, details=details)


def main() -> None:
    parser = make_parser(__doc__, SPLITS, ["search", *CONTROLS, "optuna"])
    parser.add_argument("--time-limit", type=float, default=30, help="seconds for the search or Optuna")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results, splits = Cache(options.cache), select_tasks(SPLITS, options.tasks)
    to_run = [name for names in splits.values() for name in names] if options.folder else []
    for name in to_run:
        task = TASKS[name](options.folder)
        for method in options.methods:
            if method in CONTROLS:
                label, seconds = method, CONTROL_SECONDS
            else:
                seconds = options.time_limit
                label = f"{options.label if method == 'search' else method}-{seconds:g}s"
            for seed in options.seeds:
                results.fill(label, name, seed, partial(run, method, name, task, seconds, seed))
    print_summary(results, splits, dict.fromkeys(TASKS, CONTROLS), options)


if __name__ == "__main__":
    main()
