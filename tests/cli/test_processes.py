"""The command in a process of its own: a terminal, Ctrl-C, a full disk and a memory cap."""

import mmap
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import corral

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses terminals, signals and resource limits")

COMMAND = [sys.executable, "-m", "corral.cli"]
FIT = "fit train.csv --target amount --drop sign --out model --no-report"


def run_limited(line, limit):
    return subprocess.run(
        ["bash", "-c", f'ulimit {limit}; exec "$@"', "-", *COMMAND, *line.split()],
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_terminal_shows_progress_and_ctrl_c_keeps_the_best_model_so_far(corral_command, table):
    import pty

    X = np.random.default_rng(0).normal(size=(8000, 3))
    frame = pd.DataFrame(X, columns=["a", "b", "sign"]).assign(amount=X[:, 0] * X[:, 1])
    frame.to_csv("train.csv", index=False)
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, *FIT.split(), "--effort", "high"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    shown = b""
    while not re.search(rb"Training.* [3-9]%", shown):
        shown += os.read(screen, 4096)
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=120)
    os.close(screen)
    assert process.returncode == 130
    assert b"Saved the model" in out
    assert corral.load("model").score(frame, frame["amount"]) > 0.5


def test_a_full_disk_leaves_the_old_model_and_predictions_whole(corral_command, table):
    corral_command(f"{FIT} --effort fast")
    corral_command("predict model train.csv --out out.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for line in (f"{FIT} --effort fast --seed 1", "predict model train.csv --out out.csv --keep id"):
        run = run_limited(line, "-f 1")
        assert run.returncode == 1
        assert "Free some space" in run.stderr
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_table_too_large_for_a_memory_cap_is_refused(corral_command):
    columns = {f"c{index}": np.zeros(4_000_000, np.int8) for index in range(60)}
    pd.DataFrame(columns).to_parquet("large.parquet")
    imported = "import corral.cli.fitting; print(open('/proc/self/statm').read())"
    kilobytes = (
        int(subprocess.check_output([sys.executable, "-c", imported]).split()[0]) * mmap.PAGESIZE // 1024
    )
    run = run_limited("fit large.parquet --target c0 --out model", f"-v {kilobytes + 2_000_000}")
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "MB of memory" in run.stderr
