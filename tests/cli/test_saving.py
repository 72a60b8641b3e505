"""Whatever happens during a fit, no finished model and no file of the user's is lost."""

import contextlib
import os
import re
from pathlib import Path

import pytest

import corral

FIT = "fit train.csv --target y --out model --no-report"
STORED = Path(__file__).parents[1] / "estimators" / "format-1" / "CorralRegressor"


@pytest.fixture
def during_fit(corral_command, monkeypatch):
    """Things to call while a stored model stands in for the one being trained."""
    actions = []

    def fit(self, *data, **options):
        vars(self).update(vars(corral.load(STORED)), notes_=[], training_notes_=[])
        for action in actions:
            action()

    monkeypatch.setattr(corral.CorralRegressor, "fit", fit)
    Path("train.csv").write_text("x,y\n" + "".join(f"{row % 7},{row / 4}\n" for row in range(20)))
    return actions


def interrupt():
    raise KeyboardInterrupt


def test_an_interrupted_fit_never_replaces_a_finished_model(corral_command, during_fit):
    assert corral_command(FIT).status == 0
    Path("model/.DS_Store").touch()  # would go if the folder were replaced
    during_fit.append(interrupt)
    status, _, err = corral_command(FIT)
    assert status == 130
    assert Path("model/.DS_Store").exists()
    assert corral.load(re.search(r"It is in (\S+),", err)[1]).recipes_


def test_a_fit_is_saved_elsewhere_if_its_folder_was_taken_meanwhile(corral_command, during_fit):
    Path("model").mkdir()
    during_fit.append(lambda: Path("model/notes.txt").write_text("mine"))
    status, _, err = corral_command(FIT)
    assert (status, Path("model/notes.txt").read_text()) == (1, "mine")
    assert corral.load(re.search(r"saved in (\S+) instead", err)[1]).recipes_


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("output", "status"),
    [(closed_pipe, 0), (contextlib.nullcontext, 0), (lambda: Path("/dev/full").open("w"), 1)],  # noqa: SIM115
)
def test_a_fit_is_saved_though_its_messages_are_lost(corral_command, during_fit, output, status):
    with output() as stream, contextlib.redirect_stdout(stream):
        assert corral_command(FIT).status == status
    assert corral.load("model").recipes_
