"""Fit, report and predict on inputs of awkward shapes, through Python and through the command.

    python benchmarks/shapes.py [--shapes NAME ...]

The data is generated. The commands' times include starting Python and reading the files.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from timing import command, seconds

import corral

IMAGE_SECONDS = 20


def numbers(rows: int, columns: int, classes: int) -> pd.DataFrame:
    draw = np.random.default_rng(0)
    y = draw.integers(classes, size=rows)
    x = draw.normal(size=(rows, columns))
    x[:, :10] += draw.normal(size=(classes, 10))[y]
    return pd.DataFrame(x.round(4)).add_prefix("x").assign(y=[f"class {each}" for each in y])


def categories(rows: int, levels: int) -> pd.DataFrame:
    draw = np.random.default_rng(0)
    shop, size = draw.integers(levels, size=rows), draw.normal(size=rows)
    y = draw.normal(size=levels)[shop] + size + draw.logistic(size=rows) > 0
    return pd.DataFrame({"shop": [f"shop {each}" for each in shop], "size": size, "y": y})


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "small": lambda: numbers(500, 10, 2),
    "500-classes": lambda: numbers(10_000, 20, 500),
    "2000-columns": lambda: numbers(2000, 2000, 2),
    "100000-categories": lambda: categories(400_000, 100_000),
}


def time_commands(data: Path, *options: object) -> dict[str, float]:
    model, predictions = data.with_name("model"), data.with_name("predictions.csv")
    return {
        "corral fit": seconds(command, "fit", data, "--out", model, "--no-report", *options),
        "corral predict": seconds(command, "predict", model, data, "--out", predictions),
    }


def time_table(frame: pd.DataFrame, folder: Path) -> dict[str, float]:
    frame.to_csv(folder / "table.csv", index=False)
    x, model = frame.drop(columns="y"), corral.CorralClassifier(random_state=0)
    times = {"fit": seconds(model.fit, x, frame["y"])}
    times["report"] = seconds(model.report, folder / "report.html", x, frame["y"])
    times["predict"] = seconds(model.predict_proba, x)
    times["one row"] = min(seconds(model.predict_proba, x.head(1)) for _ in range(20))
    return times | time_commands(folder / "table.csv", "--target", "y")


def time_photographs(folder: Path, count: int = 300) -> dict[str, float]:
    draw = np.random.default_rng(0)
    for index in range(count):
        (own := folder / "images" / f"class {index % 3}").mkdir(parents=True, exist_ok=True)
        pixels = draw.integers(150, size=(12, 16, 3)) + 30 * (np.arange(3) == index % 3)
        Image.fromarray(pixels.astype(np.uint8)).resize((4000, 3000), Image.Resampling.NEAREST).save(
            own / f"{index}.jpg"
        )
    return time_commands(folder / "images", "--time-limit", IMAGE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*TABLES, "photographs"]
    parser.add_argument("--shapes", nargs="+", choices=names, default=names)
    for name in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder)
            times = time_table(TABLES[name](), path) if name in TABLES else time_photographs(path)
        print(f"{name}: " + ", ".join(f"{what} {value:.3g} s" for what, value in times.items()), flush=True)


if __name__ == "__main__":
    main()
