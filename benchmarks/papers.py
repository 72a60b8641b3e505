"""Three published results on MNIST, reproduced with Corral's public API at a size for one CPU core.

    python benchmarks/papers.py FOLDER [--parts srivastava goodfellow madry] [--seed 0] [--develop]

FOLDER holds ``mnist.npz``, with ``x_train``, ``y_train``, ``x_test`` and ``y_test`` and pixels from 0 to 255.
``--develop`` scores on the last 10,000 training images, which it leaves out; choose settings with it.
``madry`` needs Foolbox. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from papers_common import Reproduction, read_digits

PARTS = ("srivastava", "goodfellow", "madry")


def show(result: Reproduction) -> None:
    print(f"\n## {result.title}\n\n| | Published, % | Corral, % |\n|---|---|---|")
    for figure in result.figures:
        print(f"| {figure.name} | {figure.published or ''} | {figure.measured:.2f} |")
    print("\n| Set-up | Paper | Here |\n|---|---|---|")
    for item, (paper, here) in result.differences.items():
        print(f"| {item} | {paper} | {here} |")
    print()
    for target, met in result.targets.items():
        print(f"{'Met' if met else 'MISSED'}: {target}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--develop", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.folder / "mnist.npz").is_file():
        parser.error(f"{arguments.folder} holds no mnist.npz")
    if "madry" in arguments.parts and not find_spec("foolbox"):
        parser.error("madry needs Foolbox: run make benchmark-setup")
    digits, met = read_digits(arguments.folder, arguments.develop), True
    scored = f"{len(digits.y_scored):,} {'held-out training' if arguments.develop else 'test'} images"
    for part in arguments.parts:
        torch.manual_seed(arguments.seed)
        start = time.process_time()
        result = import_module(f"papers_{part}").reproduce(digits, arguments.seed)
        show(result)
        seconds, threads = time.process_time() - start, torch.get_num_threads()
        print(f"{scored}, seed {arguments.seed}, {seconds:.0f} CPU seconds, {threads} thread(s)", flush=True)
        met &= all(result.targets.values())
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
