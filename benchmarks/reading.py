"""Time reading and encoding a CSV against DuckDB's own load of it. The goal is at most 3×.

python benchmarks/reading.py [--rows 1000000] [--columns 50] [--repeats 3]
"""

import argparse
import tempfile
from pathlib import Path

import duckdb
from timing import seconds

from corral.data.files import read_table
from corral.data.schema import Schema

GOAL = 3.0
# Of every ten columns: six measurements (one with gaps), two counts and two categories.
CELLS = (
    *["round(random() * 200 - 100, 4)"] * 5,
    "CASE WHEN random() < 0.1 THEN NULL ELSE round(random(), 6) END",
    "floor(random() * 100)::INTEGER",
    "floor(random() * 1000000)::INTEGER",
    "['red', 'green', 'blue'][1 + floor(random() * 3)::INTEGER]",
    "'shop ' || floor(random() * 200)::INTEGER",
)


def write_csv(path: Path, n_rows: int, n_columns: int) -> None:
    columns = ", ".join(f"{CELLS[i % len(CELLS)]} AS c{i}" for i in range(n_columns))
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false; SELECT setseed(0)").fetchall()
        connection.sql(f"SELECT {columns} FROM range({n_rows})").write_csv(str(path))


def load_with_duckdb(path: Path) -> None:
    with duckdb.connect() as connection:
        connection.sql("SET enable_progress_bar = false")
        connection.execute("CREATE TABLE loaded AS FROM read_csv(?)", [str(path)]).fetchall()


def read_and_encode(path: Path) -> None:
    table = read_table(path)
    Schema.infer(table.frame, decimal=table.decimal).apply(table.frame)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        write_csv(path, arguments.rows, arguments.columns)
        print(f"{arguments.rows:,} × {arguments.columns}, {path.stat().st_size / 1e6:,.0f} MB")
        runs = [
            (seconds(load_with_duckdb, path), seconds(read_and_encode, path))
            for _ in range(arguments.repeats)
        ]
    baseline, corral = map(min, zip(*runs, strict=True))
    print(f"DuckDB {baseline:.2f} s, Corral {corral:.2f} s: {corral / baseline:.2f}× (goal {GOAL:g}×)")
    raise SystemExit(corral > GOAL * baseline)


if __name__ == "__main__":
    main()
