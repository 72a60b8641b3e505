from typing import NamedTuple

import pytest

from corral.cli import main
from tests.estimators.tables import mixed_table


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def corral_command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def table(tmp_path):
    """train.csv: inputs of every kind, with a class and an amount to predict."""
    frame, signal = mixed_table(150)
    frame = frame.assign(sign=(signal > 0).astype(int), amount=signal.round(3))
    frame.to_csv(tmp_path / "train.csv", index=False)
    return frame
