"""The CUDA checks and timings, on generated data.

    PYTHONPATH=src python benchmarks/gpu.py [--device cuda] [--rows 20000 1000000]

It needs only torch, scikit-learn and pandas. The exit status is the number of checks that failed.
"""

import argparse
import sys
import time
import traceback

import torch
from engine import compare
from generated import mixed_task
from gpu_checks import CHECKS
from sklearn.metrics import log_loss

import corral

MEMBERS, SIZES, BATCH = 64, (256, 256, 256, 256), 256
MOST_SECONDS = 150  # for one fit, so that the whole run ends within eight minutes


def run_checks(device: torch.device) -> int:
    failures = 0
    for check in CHECKS:
        try:
            check(device)
            print(f"passed: {check.__name__}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED: {check.__name__}\n{traceback.format_exc()}", flush=True)
    return failures


def time_fit(rows: int, device: torch.device) -> None:
    (x, y), (x_test, y_test) = mixed_task(rows, seed=0), mixed_task(50_000, seed=1)
    start = time.perf_counter()
    model = corral.CorralClassifier(time_limit=MOST_SECONDS, random_state=0, device=device).fit(x, y)
    seconds = time.perf_counter() - start
    loss = log_loss(y_test, model.predict_proba(x_test))
    print(f"A default fit of {rows:,} rows: {seconds:.1f} s, test log loss {loss:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rows", nargs="*", type=int, default=[20_000, 1_000_000])
    arguments = parser.parse_args()
    if arguments.device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("This needs CUDA, but torch finds none. To try the script itself, pass --device cpu.")
        print(torch.cuda.get_device_name(arguments.device))

    failures = run_checks(arguments.device)
    table = compare(SIZES, BATCH, MEMBERS, arguments.device)
    print(f"\n{MEMBERS} perceptrons of 3 × 256, batch {BATCH}\n{table.round(2).to_string(index=False)}\n")
    for rows in arguments.rows:
        time_fit(rows, arguments.device)
    sys.exit(failures)


if __name__ == "__main__":
    main()
