import codecs
import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from corral.data import atomic
from corral.data.atomic import check_writable, replacing_file, replacing_folder
from corral.data.predictions import writing_predictions
from corral.errors import CorralError

# Replaces a folder of three files, and a lone file, for ever; each version is one repeated letter.
REWRITER = """
import itertools, sys
from corral.data.atomic import replacing_file, replacing_folder
for turn, letter in enumerate(itertools.cycle("abc")):
    with replacing_folder(sys.argv[1] + "/model", lambda folder: True) as folder:
        for name in "123":
            (folder / name).write_text(letter * 50_000)
    with replacing_file(sys.argv[1] + "/file") as file:
        file.write_text(letter * 50_000)
    if turn == 0:
        print(flush=True)
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"


def assert_whole(folder):
    assert len({(folder / "model" / name).read_text() for name in "123"}) == 1
    assert (folder / "file").stat().st_size == (folder / "model" / "3").stat().st_size == 50_000


def anything(folder):
    return True


@pytest.mark.skipif(sys.platform == "win32", reason="folders cannot be swapped in one step")
def test_kills_and_a_full_disk_leave_a_whole_version(tmp_path):
    delays = random.Random(0)
    for _ in range(15):
        with subprocess.Popen([sys.executable, "-c", REWRITER, tmp_path], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            time.sleep(delays.uniform(0, 0.03))
            child.kill()
        assert_whole(tmp_path)
    before = sorted(tmp_path.iterdir())
    child = subprocess.run(
        [sys.executable, "-c", FULL_DISK + REWRITER, tmp_path], capture_output=True, text=True
    )
    assert "Free some space" in child.stderr
    assert sorted(tmp_path.iterdir()) == before
    assert_whole(tmp_path)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_replaced_whole_and_nothing_is_left_over(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)
    for name in ("old", "new"):
        with replacing_folder(tmp_path / "model", anything) as folder:
            (folder / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "new"]


def test_other_folders_are_never_replaced(tmp_path, monkeypatch):
    (tmp_path / "thesis.txt").touch()
    with (
        pytest.raises(CorralError, match="only what it wrote"),
        replacing_folder(tmp_path, lambda folder: False),
    ):
        pass
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CorralError, match="working folder"), replacing_folder(".", anything):
        pass


def test_an_interrupt_keeps_the_old_file_and_a_link_stays_a_link(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with pytest.raises(KeyboardInterrupt), replacing_file(link):
        raise KeyboardInterrupt
    assert real.read_text() == "old"
    with replacing_file(link) as draft:
        draft.write_text("new")
    assert (real.read_text(), real.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_an_unwritable_path_fails_early_and_a_check_leaves_nothing(tmp_path):
    check_writable(tmp_path / "new" / "deep" / "model")
    assert not any(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(CorralError, match="Cannot write"):
        check_writable(tmp_path / "file" / "model")


def test_saving_uses_nothing_that_fails_on_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", None)  # raises there before Python 3.12
    monkeypatch.setattr(tempfile, "TemporaryFile", None)  # hangs there in a protected folder
    with replacing_folder(tmp_path / "model", anything) as folder:
        (folder / "file").touch()
    assert (tmp_path / "model" / "file").exists()


def test_text_cannot_become_a_formula_and_numbers_stay_numbers(tmp_path):
    labels = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "a;=1", "-1", "-1.5e3", 'say "é",\nok', None]
    with writing_predictions(path := tmp_path / "out.csv") as write:
        write(pd.DataFrame({"=key": labels, "predicted_y": np.full(9, -0.1, np.float32)}))
        write(pd.DataFrame({"=key": ["more"], "predicted_y": [2]}))
    with path.open(encoding="utf-8-sig", newline="") as file:
        keys, predicted = zip(*csv.reader(file), strict=True)
    assert keys == ("'=key", "'=1+1", "' @SUM(A1)", "'-2+3", "'\tx", "a;'=1", *labels[5:8], "", "more")
    assert predicted == ("predicted_y", *["-0.1"] * 9, "2")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("p.csv", pd.read_csv),
        ("p.csv.gz", pd.read_csv),
        ("p.TSV", pd.read_table),
        ("p.parquet", pd.read_parquet),
        ("p.jsonl", lambda path: pd.read_json(path, lines=True)),
    ],
)
def test_the_name_gives_the_format(tmp_path, name, read):
    rows = pd.DataFrame({"input_row": [1, 3], "predicted_y": ["猫", "a,b"], "probability_y_猫": [0.25, 0.5]})
    for _ in range(2):  # the second replaces the first
        with writing_predictions(path := tmp_path / name) as write:
            write(rows[:1])
            write(rows[1:])
    pd.testing.assert_frame_equal(read(path), rows)
    assert path.read_bytes().startswith(codecs.BOM_UTF8) == (name in ("p.csv", "p.TSV"))


@pytest.mark.parametrize(
    ("old", "is_input", "allowed"),
    [
        ("predicted_y,probability_y_a\n1,1\n", False, True),
        ("key,predicted_y\n1,1\n", False, True),
        ("", False, True),
        ("predicted_y\n1\n", True, False),
        ("age,predicted_y\n1,1\n", False, False),
        ("key\n1\n", False, False),
        ("\0\1", False, False),
    ],
)
def test_only_earlier_predictions_are_replaced(tmp_path, old, is_input, allowed):
    (path := tmp_path / "out.csv").write_text(old)
    try:
        with writing_predictions(path, inputs=[path] * is_input, keep=["key"]) as write:
            write(pd.DataFrame({"predicted_z": [5]}))
    except CorralError:
        assert not allowed
    assert path.read_text() == ("predicted_z\n5\n" if allowed else old)
