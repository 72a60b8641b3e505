"""What a Dask cluster costs: each task, the data, and a whole fit beside the same fit on local threads.

    python benchmarks/cluster.py [--workers 2] [--rows 20000]

It starts a scheduler and workers of one thread each on 127.0.0.1.
"""

import argparse

import joblib
import numpy as np
from distributed import Client, LocalCluster
from generated import mixed_task
from timing import seconds

import corral
from corral.training.cluster import Shared
from corral.training.parallel import spread

HOST, TASKS, MEGABYTES = "127.0.0.1", 100, 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_args()
    workers, (x, y), small = arguments.workers, mixed_task(arguments.rows, seed=0), Shared("x")

    def fit(rows: int = arguments.rows) -> None:
        corral.CorralClassifier(random_state=0, n_jobs=workers).fit(x[:rows], y[:rows])

    fit(100)
    print(f"A fit of {len(x):,} rows on {workers} threads: {seconds(fit):.1f} s")
    addresses = {"host": HOST, "dashboard_address": f"{HOST}:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **addresses) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        print(f"A first fit of 100 rows, while workers import torch: {seconds(lambda: fit(100)):.1f} s")
        print(f"A fit of {len(x):,} rows on {workers} workers: {seconds(fit):.1f} s")
        alone = seconds(lambda: [spread([len], small, workers) for _ in range(10)]) / 10
        print(f"A round of one empty task: {1000 * alone:.0f} ms")
        among = seconds(lambda: spread([len] * TASKS, small, workers)) / TASKS
        print(f"Each of {TASKS} empty tasks in a round: {1000 * among:.1f} ms")
        data = Shared(np.random.default_rng(0).bytes(MEGABYTES * 10**6))
        print(f"Sending {MEGABYTES} MB: {seconds(lambda: spread([len] * TASKS, data, workers)):.1f} s")


if __name__ == "__main__":
    main()
