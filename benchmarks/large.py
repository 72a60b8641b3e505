"""How time, memory and loss change with the rows, beside boosted trees that are given the same time.

    python benchmarks/large.py [--rows 20000 200000 2000000] [--mnist FILE.npz] [--time-limit S]

The table is generated, with 50 mixed columns. Each fit runs in a process of its own, and its peak of
memory includes the libraries and the caller's data frame. A peer trains until Corral's time is up or
until it stops gaining on rows that it holds out, and keeps its best round.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from generated import mixed_task
from sklearn.metrics import log_loss

TEST_ROWS = 50_000
ROUNDS, PATIENCE, RATE = 100_000, 100, 0.1


def load(task: int | Path) -> tuple[Any, ...]:
    if isinstance(task, int):
        return *mixed_task(task, seed=0), *mixed_task(TEST_ROWS, seed=1)
    with np.load(task) as images:
        x, x_test = (pd.DataFrame(images[name].reshape(-1, 784)) for name in ("x_train", "x_test"))
        return x, images["y_train"], x_test, images["y_test"]


def fit_corral(x: pd.DataFrame, y: np.ndarray, seconds: float | None) -> Any:
    import corral

    return corral.CorralClassifier(time_limit=seconds, random_state=0).fit(x, y)


def held_out(x: pd.DataFrame, y: np.ndarray) -> tuple[Any, ...]:
    """The rows are in random order already."""
    held = min(len(y) // 10, 20_000)
    return x.iloc[held:], y[held:], x.iloc[:held], y[:held]


def fit_lightgbm(x: pd.DataFrame, y: np.ndarray, seconds: float) -> Any:
    import lightgbm

    deadline, best = time.perf_counter() + seconds, {"loss": np.inf, "round": 0}

    def stop(state: Any) -> None:
        if (loss := state.evaluation_result_list[0][2]) < best["loss"]:
            best.update(loss=loss, round=state.iteration)
        if time.perf_counter() > deadline or state.iteration > best["round"] + PATIENCE:
            raise lightgbm.EarlyStopException(best["round"], state.evaluation_result_list)

    x, y, x_held, y_held = held_out(x, y)
    model = lightgbm.LGBMClassifier(n_estimators=ROUNDS, learning_rate=RATE, verbose=-1, random_state=0)
    return model.fit(x, y, eval_X=(x_held,), eval_y=(y_held,), callbacks=[stop])


def fit_catboost(x: pd.DataFrame, y: np.ndarray, seconds: float) -> Any:
    from catboost import CatBoostClassifier

    deadline = time.perf_counter() + seconds
    timer = SimpleNamespace(after_iteration=lambda _: time.perf_counter() < deadline)
    categories = list(x.select_dtypes("category").columns)
    x, y, *valid = held_out(x, y)
    # Few rounds fit in the time, so it gets a high rate.
    model = CatBoostClassifier(ROUNDS, 3 * RATE, cat_features=categories, allow_writing_files=False)
    return model.fit(
        x, y, eval_set=tuple(valid), early_stopping_rounds=PATIENCE, callbacks=[timer], verbose=0
    )


METHODS = {"corral": fit_corral, "lightgbm": fit_lightgbm, "catboost": fit_catboost}


def measure(method: str, task: int | Path, seconds: float | None) -> dict[str, Any]:
    x, y, x_test, y_test = load(task)
    start = time.perf_counter()
    import_module("corral.estimators" if method == "corral" else method)
    importing = time.perf_counter() - start
    model = METHODS[method](x, y, seconds)
    taken = time.perf_counter() - start
    return {
        "task": f"{len(x):,} × {x.shape[1]}",
        "method": method,
        "loss": log_loss(y_test, model.predict_proba(x_test)),
        "seconds": taken,
        "of which importing": importing,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "float32 GB": 4 * x.size / 1e9,
    }


def apart(*arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        row = process.submit(measure, *arguments).result()
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="*", type=int, default=[20_000, 200_000, 2_000_000])
    parser.add_argument("--mnist", type=Path, help="also MNIST as a table, from x_train, y_train and so on")
    parser.add_argument("--peers", nargs="*", choices=list(METHODS)[1:], default=list(METHODS)[1:])
    parser.add_argument("--time-limit", type=float)
    arguments = parser.parse_args()

    rows = []
    for task in [*arguments.rows, *filter(None, [arguments.mnist])]:
        rows.append(ours := apart("corral", task, arguments.time_limit))
        rows += [apart(peer, task, ours["seconds"]) for peer in arguments.peers]
    print(pd.DataFrame(rows).round(4).to_string(index=False))


if __name__ == "__main__":
    main()
