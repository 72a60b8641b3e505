import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import corral
from tests.estimators.tables import mixed_table

X, SIGNAL = mixed_table(120)


@pytest.fixture(scope="module")
def estimator():
    return corral.CorralRegressor("fast", random_state=0, recipe=corral.Dropout(0.1)).fit(X, SIGNAL)


@pytest.fixture
def folder(estimator, tmp_path):
    estimator.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("cls", "y"),
    [
        (corral.CorralClassifier, SIGNAL > 0),
        (corral.CorralClassifier, np.array(["低", "mid", "=high"])[np.digitize(SIGNAL, [-1, 0])]),
        (corral.CorralClassifier, pd.DataFrame({"a": SIGNAL > 0, "b": (SIGNAL > 1) * 7})),
        (corral.CorralRegressor, SIGNAL),
        (corral.CorralRegressor, np.ones(120)),
        (corral.CorralTableModel, pd.DataFrame({"a": SIGNAL, "b": SIGNAL > 0})),
    ],
)
def test_a_loaded_model_is_the_one_saved(cls, y, tmp_path):
    saved = cls("fast", random_state=0).fit(X, y)
    saved.save(tmp_path / "model")
    loaded = corral.load(tmp_path / "model")
    assert type(loaded) is cls
    assert (loaded.scores_, loaded.recipes_, loaded.get_params()) == (
        saved.scores_,
        saved.recipes_,
        saved.get_params(),
    )
    pd.testing.assert_frame_equal(
        pd.DataFrame(loaded.predict(X)), pd.DataFrame(saved.predict(X)), check_exact=True
    )


def test_the_folder_is_versioned_json_and_safetensors_without_rows(folder):
    assert sorted(path.name for path in folder.iterdir()) == ["model.json", "weights.safetensors"]
    text = (folder / "model.json").read_text()
    assert json.loads(text)["corral_format"] == 1
    assert "row-0-" not in text


def test_other_line_ends_are_no_damage(estimator, folder):
    settings = folder / "model.json"
    settings.write_bytes(settings.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(corral.load(folder).predict(X), estimator.predict(X))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda data: data[:-9], "cut short or altered"),
        ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "cut short or altered"),
        ("model.json", lambda data: data[:200], "cut short or altered"),
        ("model.json", lambda data: b"[]", "cut short or altered"),
        ("model.json", lambda data: data.replace(b'"red"', b'"rot"'), "cut short or altered"),
        ("model.json", lambda data: data.replace(b'format": ', b'format": 9'), "Upgrade Corral"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(corral.CorralError, match=message):
        corral.load(folder)


def test_a_missing_folder_or_file_is_refused(folder):
    with pytest.raises(corral.CorralError, match="A saved model is a folder"):
        corral.load(folder.parent)
    (folder / "weights.safetensors").unlink()
    with pytest.raises(corral.CorralError, match="cut short"):
        corral.load(folder)


@pytest.mark.parametrize("name", ["notes.txt", "report.html"])
def test_saving_replaces_an_earlier_model_and_nothing_else(estimator, folder, name):
    estimator.save(folder)
    (folder / name).write_text("mine")
    with pytest.raises(corral.CorralError, match="only what it wrote"):
        estimator.save(folder)
    assert (folder / name).read_text() == "mine"


@pytest.mark.parametrize(
    "kind", ["CorralClassifier", "CorralRegressor", "CorralRegressor-waves", "CorralTableModel"]
)
def test_a_model_of_format_1_predicts_as_it_did(kind):
    folder = Path(__file__).parent / "format-1"
    model, rows = corral.load(folder / kind), pd.read_csv(folder / "rows.csv", dtype=str)
    assert type(model).__name__ == kind.partition("-")[0]
    predictions = np.column_stack(model.predict_features(model.schema_.apply(rows)))
    np.testing.assert_allclose(predictions, np.loadtxt(folder / f"{kind}.txt", ndmin=2), atol=1e-5)
