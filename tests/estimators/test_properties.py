"""Odd frames and files give a sound fit or a clear error: never a traceback, never a NaN."""

import warnings

import numpy as np
import pandas as pd
import pytest

import corral
from corral.cli import main

CELLS = [
    [0, 1],
    [-3.5, 0.0, 2.25, 7.0, 1e-9],
    [1e308, -1e308, 0.0, np.inf, -np.inf],
    [5e-324, 1e-310, 0.0],
    [2**62, 2**62 + 1, -(2**62)],
    [True, False],
    ["a", " A ", "é", "中文", "=1+1", "x,y", 'q"r', "line\nbreak"],
    ["1,5", "2,25", "?", "-"],
    ["007", "010", "123"],
    ["2020-01-31", "1999-12-01", "2262-01-01"],
    [pd.Timestamp("2020-01-01", tz="UTC"), pd.Timestamp("1900-06-01 12:00", tz="UTC")],
    [pd.Timedelta(0), pd.Timedelta(days=400)],
    [1, "two", 3.0, True],
    ["same"],
    [None],
]


def odd_column(rng, rows):
    pool = CELLS[rng.integers(len(CELLS))]
    cells = [pool[index] for index in rng.integers(len(pool), size=rows)]
    column = pd.Series(cells).mask(rng.random(rows) < rng.choice([0, 0, 0.1, 0.9]))
    return column.astype("category") if rng.random() < 0.15 else column


def odd_frame(seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 2, 3, 7, 25])
    frame = pd.DataFrame({f"c{index}": odd_column(rng, rows) for index in range(rng.integers(1, 5))})
    return frame, odd_column(rng, rows)


@pytest.mark.parametrize("seed", range(60))
def test_odd_frames(seed):
    X, y = odd_frame(seed)
    estimator = (corral.CorralClassifier, corral.CorralRegressor)[seed % 2]("fast", random_state=0, n_jobs=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            estimator.fit(X, y)
        except corral.CorralError:
            estimator.fit(X, np.arange(len(X)) % 2)  # only a target can be beyond use
    (predictions,) = estimator.predict_features(estimator.schema_.apply(X))
    assert len(predictions) == len(X)
    assert np.isfinite(predictions).all()
    assert all(np.isfinite([score.loss, score.skill]).all() for score in estimator.scores_.values() if score)


@pytest.mark.parametrize("seed", range(40))
def test_odd_files(seed, tmp_path, monkeypatch, capsys):
    def status(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code

    monkeypatch.chdir(tmp_path)
    X, y = odd_frame(seed + 1000)
    frame = X.assign(y=y, row=range(len(X)))
    frame.to_csv("odd.csv", index=False, sep=",;\t"[seed % 3], lineterminator=["\n", "\r\n"][seed % 2])
    if status("fit odd.csv --target y --out model --effort fast" + " --no-report" * (seed % 4 > 0)):
        assert capsys.readouterr().err.splitlines()[-1].startswith("Error: ")
        return
    assert status("predict model odd.csv --out out.csv") == 0
    written = pd.read_csv("out.csv", keep_default_na=False, na_values=[""])
    assert len(written) == len(frame)
    assert written.notna().all(axis=None)
