"""Corral beside its peers on a folder of tables: held-out loss and time.

    python benchmarks/tables.py FOLDER [--methods corral catboost] [--splits 3] [--cache FILE]

FOLDER holds Parquet files and an ``index.json`` that lists each one's name, target and task.
Loss is test log loss or RMSE; time is fit plus predict. Each method runs in a process of its own,
one after the other, so that no thread pool or peak of memory carries over.
"""

import argparse
import contextlib
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

BASELINE = "catboost"
TRIALS = 20
QUIET = SimpleNamespace(info=len, warning=len)  # LightGBM warns at every round


def text_columns(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes(exclude=["number", "bool"]).columns)


def label_gaps(frame: pd.DataFrame, dtype: str) -> pd.DataFrame:
    """The peers refuse a gap in a category, so it becomes a level."""
    filled = {name: frame[name].astype(object).fillna("missing").astype(str) for name in text_columns(frame)}
    return frame.assign(**{name: column.astype(dtype) for name, column in filled.items()})


def make_corral(frame: pd.DataFrame, classify: bool, effort: str = "default") -> Any:
    import corral

    return (corral.CorralClassifier if classify else corral.CorralRegressor)(effort=effort, random_state=0)


def make_corral_float32(frame: pd.DataFrame, classify: bool) -> Any:
    """As on a CPU without bfloat16, for the rest of this process."""
    from corral.families import table

    table.has_bfloat16 = lambda device: False
    return make_corral(frame, classify)


def make_catboost(frame: pd.DataFrame, classify: bool) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    model = (CatBoostClassifier if classify else CatBoostRegressor)(
        cat_features=text_columns(frame), verbose=0, random_seed=0, allow_writing_files=False
    )
    return Prepared(model, partial(label_gaps, dtype="object"))


def make_lightgbm(frame: pd.DataFrame, classify: bool) -> Any:
    import lightgbm
    from pytabkit import LGBM_TD_Classifier, LGBM_TD_Regressor

    lightgbm.register_logger(QUIET)
    if classify:
        return for_pytabkit(LGBM_TD_Classifier(val_metric_name="cross_entropy", random_state=0), frame)
    return for_pytabkit(LGBM_TD_Regressor(random_state=0), frame)


def make_realmlp(frame: pd.DataFrame, classify: bool, **options: Any) -> Any:
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    if classify:
        model = RealMLP_TD_Classifier(
            val_metric_name="cross_entropy", use_ls=False, random_state=0, **options
        )
        return for_pytabkit(model, frame)
    return for_pytabkit(RealMLP_TD_Regressor(random_state=0, **options), frame)


def make_tuned(frame: pd.DataFrame, classify: bool, family: str) -> Any:
    """Bagged over five folds, after pytabkit's random search."""
    import lightgbm
    import pytabkit

    lightgbm.register_logger(QUIET)
    kind = getattr(pytabkit, f"{family}_HPO_{'Classifier' if classify else 'Regressor'}")
    model = kind(n_cv=5, n_hyperopt_steps=TRIALS, n_threads=joblib.cpu_count(), random_state=0)
    # LightGBM's constructor takes no metric, and would select by accuracy.
    model._get_default_params = lambda: {"val_metric_name": "cross_entropy" if classify else "rmse"}
    return for_pytabkit(model, frame)


def for_pytabkit(model: Any, frame: pd.DataFrame) -> "Prepared":
    medians = frame.median(numeric_only=True)
    return Prepared(model, lambda rows: label_gaps(rows.fillna(medians), "category"))


def make_mlp(frame: pd.DataFrame, classify: bool) -> Any:
    from sklearn.compose import TransformedTargetRegressor, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), text_columns(frame)),
        remainder=make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
    )
    network = (MLPClassifier if classify else MLPRegressor)(early_stopping=True, random_state=0)
    if not classify:
        network = TransformedTargetRegressor(network, transformer=StandardScaler())
    return Prepared(make_pipeline(encode, network), partial(label_gaps, dtype="object"))


class Prepared:
    """A peer behind the least preparation that it needs."""

    def __init__(self, model: Any, prepare: Callable[[pd.DataFrame], pd.DataFrame]) -> None:
        self.model, self.prepare = model, prepare

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda frame, *rest: getattr(self.model, method)(self.prepare(frame), *rest)


METHODS: dict[str, Callable[[pd.DataFrame, bool], Any]] = {
    "corral": make_corral,
    "corral-fast": partial(make_corral, effort="fast"),
    "corral-high": partial(make_corral, effort="high"),
    "corral-float32": make_corral_float32,
    "catboost": make_catboost,
    "lightgbm": make_lightgbm,
    "realmlp": make_realmlp,
    "mlp": make_mlp,
    "lightgbm-tuned": partial(make_tuned, family="LGBM"),
    "realmlp-tuned": partial(make_tuned, family="RealMLP"),
}


def load_split(folder: Path, table: dict[str, Any], split: int) -> list[Any]:
    frame = pd.read_parquet(folder / f"{table['name']}.parquet")
    target = frame.pop(table["target"])
    classify = table["task"] != "regression"
    y = pd.factorize(target, sort=True)[0] if classify else target.to_numpy(float)
    return train_test_split(frame, y, test_size=0.3, random_state=split, stratify=y if classify else None)


def measure(method: str, folder: Path, table: dict[str, Any], split: int) -> dict[str, Any]:
    x_train, x_test, y_train, y_test = load_split(folder, table, split)
    classify = table["task"] != "regression"
    model = METHODS[method](x_train, classify)
    start = time.perf_counter()
    with contextlib.redirect_stdout(None):  # pytabkit prints each trial
        model.fit(x_train, y_train)
    predicted = model.predict_proba(x_test) if classify else model.predict(x_test)
    seconds = time.perf_counter() - start
    loss = (log_loss if classify else root_mean_squared_error)(y_test, predicted)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row = {"method": method, "table": table["name"], "split": split}
    return row | {"loss": float(loss), "seconds": seconds, "peak_gb": peak}


def summarize(rows: list[dict[str, Any]]) -> pd.DataFrame:
    results = pd.DataFrame(rows)
    losses = results.pivot_table(index=["table", "split"], columns="method", values="loss")
    log_ratios = np.log(losses.div(losses[BASELINE], axis=0)).groupby("table").mean()
    seconds = results.pivot_table(index="table", columns="method", values="seconds")
    summary = {
        "loss": np.exp(log_ratios.mean()),
        "median": np.exp(log_ratios.median()),
        "worst": np.exp(log_ratios.max()),
        "wins": (log_ratios < 0).sum(),
        "seconds": seconds.sum(),
        "time": seconds.sum() / seconds[BASELINE].sum(),
        "peak GB": results.groupby("method")["peak_gb"].max(),
    }
    print(f"\nLoss as a ratio to {BASELINE}\n{np.exp(log_ratios).round(3).to_string()}")
    print(f"\nSeconds\n{seconds.round(1).to_string()}\n\n{pd.DataFrame(summary).round(3).to_string()}")
    return pd.DataFrame(summary)


def plot(summary: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    ours = summary[summary.index.isin(["corral-fast", "corral", "corral-high"])].sort_values("seconds")
    axes.plot(ours["seconds"], ours["loss"], "o-", color="tab:blue")
    axes.plot(*summary.drop(ours.index)[["seconds", "loss"]].to_numpy().T, "s", color="dimgrey")
    for method, row in summary.iterrows():
        axes.annotate(method, (row["seconds"], row["loss"]), xytext=(5, 5), textcoords="offset points")
    axes.set(xscale="log", xlabel="Seconds for all tables", ylabel="Test loss as a ratio to CatBoost")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda value, _: f"{value:g}" * (f"{value:e}"[0] in "25"))
    axes.margins(0.15)
    axes.grid(alpha=0.3, which="both")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    default_methods = [method for method in METHODS if "-" not in method]
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=default_methods)
    parser.add_argument("--tables", nargs="+", help="only these tables")
    parser.add_argument("--splits", type=int, default=1)
    parser.add_argument(
        "--cache", type=Path, help="reuse peers' results; their times are then not side by side"
    )
    parser.add_argument("--plot", type=Path, help="draw loss against time in this file")
    arguments = parser.parse_args()

    tables = json.loads((arguments.folder / "index.json").read_text())
    tables = [table for table in tables if not arguments.tables or table["name"] in arguments.tables]
    cache = json.loads(arguments.cache.read_text()) if arguments.cache and arguments.cache.exists() else {}
    rows = []
    for method in dict.fromkeys([BASELINE, *arguments.methods]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for split in range(arguments.splits):
                for table in tables:
                    key = f"{method}/{table['name']}/{split}"
                    row = (
                        cache.get(key)
                        or process.submit(measure, method, arguments.folder, table, split).result()
                    )
                    rows.append(row)
                    print(f"{key}: loss {row['loss']:.4f} in {row['seconds']:.1f} s", flush=True)
                    if arguments.cache and not method.startswith("corral"):
                        cache[key] = row
                        arguments.cache.write_text(json.dumps(cache))
    summary = summarize(rows)
    if arguments.plot:
        plot(summary, arguments.plot)


if __name__ == "__main__":
    main()
