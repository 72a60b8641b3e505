"""``corral demo``: the two main commands, on a table that needs no download."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from corral.cli.fitting import FitRequest, fit_data
from corral.cli.options import Reading
from corral.cli.predicting import predict_data
from corral.cli.terminal import say
from corral.data.roles import Roles


def run_demo(out: Path) -> None:
    dataset = load_breast_cancer(as_frame=True)
    table = dataset.data.assign(diagnosis=dataset.target_names[dataset.target])
    training, new = train_test_split(table, test_size=0.25, random_state=0, stratify=table["diagnosis"])
    say("Breast Cancer Wisconsin (Wolberg, Street and Mangasarian, 1995); a quarter is held back.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training.to_csv(folder / "tumours.csv", index=False)
        new.to_csv(folder / "new.csv", index=False)
        say()
        say(f"$ corral fit tumours.csv --target diagnosis --out {out}")
        fit_data(
            FitRequest(folder / "tumours.csv", out, Roles(["diagnosis"]), Reading(), {"random_state": 0})
        )
        say()
        say(f"$ corral predict {out} new.csv --out predictions.csv")
        predict_data(out, folder / "new.csv", folder / "predictions.csv", [], Reading())
