"""Timing a call, and running the command, for the benchmarks that do either."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any


def seconds(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def command(*arguments: object) -> None:
    python("-m", "corral.cli", *arguments)
