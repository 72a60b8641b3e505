"""One model for all of a table's targets, beside a model for each: held-out loss and time.

    python benchmarks/multi_target.py FOLDER [--seeds 0 1 2]

FOLDER holds Parquet files and an ``index.json`` that lists each one's name, targets and task. Loss is test
log loss or RMSE, as a mean over the targets. Time is fit plus predict.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import corral


def losses(split: list[pd.DataFrame], targets: list[str], classify: bool, seed: int) -> list[float]:
    """Each target's test loss under one model of them all."""
    x, x_test, y, y_test = split
    model = (corral.CorralClassifier if classify else corral.CorralRegressor)(random_state=seed)
    predictions = model.fit(x, y[targets]).predict_features(model.schema_.apply(x_test))
    loss = log_loss if classify else root_mean_squared_error
    return [loss(y_test[target], own) for target, own in zip(targets, predictions, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments, rows = parser.parse_args(), []
    corral.CorralRegressor("fast").fit(np.eye(10), np.arange(10))  # so that imports are not timed
    for table in json.loads((arguments.folder / "index.json").read_text()):
        frame, targets = pd.read_parquet(arguments.folder / f"{table['name']}.parquet"), table["targets"]
        for seed in arguments.seeds:
            split = train_test_split(
                frame.drop(columns=targets), frame[targets], test_size=0.3, random_state=seed
            )
            for method, groups in {"one model": [targets], "one each": [[each] for each in targets]}.items():
                start = time.perf_counter()
                found = [losses(split, group, table["task"] != "regression", seed) for group in groups]
                figures = {"loss": np.mean(found), "seconds": time.perf_counter() - start}
                rows.append({"table": table["name"], "method": method} | figures)
    print(pd.DataFrame(rows).groupby(["table", "method"], sort=False).mean().round(4))


if __name__ == "__main__":
    main()
