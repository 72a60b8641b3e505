"""How fast a fitted table model predicts: one row, many rows, and through the command.

    python benchmarks/prediction.py FOLDER [--tables NAME ...] [--realmlp]

FOLDER is that of ``tables.py``. The RealMLP-TD beside it trains for one epoch only, which leaves its
cost of prediction as it is.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tables import load_split, make_corral, make_realmlp
from timing import command, python, seconds

BULK_ROWS = 50_000
LIBRARIES = "import torch, pandas, sklearn.base, duckdb, pyarrow, safetensors.torch, typer"


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    return float(np.median([seconds(call) for _ in range(repeats)]))


def command_seconds(model: Any, rows: pd.DataFrame) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model")
        rows.to_csv(f"{folder}/rows.csv", index=False)
        paths = f"{folder}/model", f"{folder}/rows.csv", "--out", f"{folder}/out.csv"
        return median_seconds(lambda: command("predict", *paths), 3)


def measure(folder: Path, table: dict[str, Any], realmlp: bool) -> dict[str, Any]:
    x, x_test, y, _ = load_split(folder, table, 0)
    classify, one, bulk = (
        table["task"] != "regression",
        x_test.head(1),
        x_test.sample(BULK_ROWS, replace=True),
    )
    model = make_corral(x, classify).fit(x, y)
    row = {
        "table": table["name"],
        "networks": sum(each.network.size for each in model.model_.ensemble.populations),
        "one row, ms": 1000 * median_seconds(lambda: model.predict(one), 50),
        "bulk, s": median_seconds(lambda: model.predict(bulk), 3),
        "command, s": command_seconds(model, x_test.head(100)),
    }
    if realmlp:
        peer = make_realmlp(x, classify, n_epochs=1)
        peer.fit(x, y)
        row["RealMLP bulk, s"] = median_seconds(lambda: peer.predict(bulk), 3)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", help="only these tables")
    parser.add_argument("--realmlp", action="store_true")
    arguments = parser.parse_args()
    tables = json.loads((arguments.folder / "index.json").read_text())
    chosen = [table for table in tables if not arguments.tables or table["name"] in arguments.tables]
    rows = [measure(arguments.folder, table, arguments.realmlp) for table in chosen]
    print(pd.DataFrame(rows).round(2).to_string(index=False))
    print(f"Importing the libraries alone: {median_seconds(lambda: python('-c', LIBRARIES), 3):.2f} s")


if __name__ == "__main__":
    main()
