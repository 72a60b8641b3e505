"""Tables with 90% of their training targets blanked: the loss with those rows, and with them dropped.

    python benchmarks/blanked.py FOLDER [--seeds 0 1 2] [--tables dna letter]

FOLDER is that of ``tables.py``. A seed picks the split, the labels that are kept and the estimator's seed.
Validation uses only the labels that are kept. A table's ratio is the geometric mean over the seeds.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from tables import load_split

import corral


def measure(folder: Path, table: dict[str, Any], seed: int) -> dict[str, Any]:
    x, x_test, y, y_test = load_split(folder, table, seed)
    classify, rows = table["task"] != "regression", np.arange(len(y))
    kept = np.isin(
        rows, train_test_split(rows, train_size=0.1, random_state=seed, stratify=y if classify else None)[0]
    )
    found: dict[str, Any] = {"table": table["name"], "seed": seed}
    for name, data in {"dropped": (x[kept], y[kept]), "blanked": (x, np.where(kept, y, np.nan))}.items():
        start = time.perf_counter()
        model = (corral.CorralClassifier if classify else corral.CorralRegressor)(random_state=seed).fit(
            *data
        )
        found[f"{name} s"] = time.perf_counter() - start
        if classify:
            found[name] = log_loss(y_test, model.predict_proba(x_test))
        else:
            found[name] = root_mean_squared_error(y_test, model.predict(x_test))
    used = any(recipe.reads_unlabelled for recipe, _ in model.recipes_)
    return found | {"ratio": found["blanked"] / found["dropped"], "used": used}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tables", nargs="+", help="only these tables")
    arguments, rows = parser.parse_args(), []
    tables = json.loads((arguments.folder / "index.json").read_text())
    for seed in arguments.seeds:
        for table in (table for table in tables if not arguments.tables or table["name"] in arguments.tables):
            rows.append(measure(arguments.folder, table, seed))
            print("{table}, seed {seed}: ratio {ratio:.3f}, used {used}".format(**rows[-1]), flush=True)
    results = pd.DataFrame(rows)
    ratios = results.pivot_table("ratio", "table", "seed")
    means = np.exp(np.log(ratios).mean(axis=1))
    print(f"\n{ratios.assign(mean=means, used=results.groupby('table')['used'].sum()).round(3)}")
    print(f"\nGeometric mean {np.exp(np.log(means).mean()):.3f}; worst table {means.max():.3f}")
    print(f"Seconds a seed\n{results[['dropped s', 'blanked s']].sum().div(len(arguments.seeds)).round(1)}")


if __name__ == "__main__":
    main()
