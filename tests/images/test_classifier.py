import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import corral
from corral.data import cache
from corral.data.images import read_labelled
from corral.estimators.saving import read_folder, write_folder
from corral.training.loop import Loop
from corral.tuning.images import ImageProblem
from tests.images.shapes import drawings

NAMES = ["bar", "roof", "floor"]
NEW = drawings(NAMES, 60, seed=1)


def classifier(**options):
    return corral.CorralImageClassifier(**{"effort": "fast", "random_state": 0, "n_jobs": 1} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Mixed sizes, formats and modes."""
    folder = tmp_path_factory.mktemp("images")
    for index, (image, label) in enumerate(zip(*drawings(NAMES), strict=True)):
        (folder / label).mkdir(exist_ok=True)
        picture = Image.fromarray(image).resize((12, 12) if index % 5 else (30, 20))
        picture.convert(["L", "RGB"][index % 2]).save(
            folder / label / f"{index}.{'png' if index % 4 else 'jpg'}"
        )
    return folder


@pytest.fixture(scope="module")
def fitted(folder):
    return classifier().fit(*read_labelled(folder)[:2], checkpoint=folder / "trials.json")


def test_it_learns_from_a_folder_and_says_what_it_refused(fitted):
    assert fitted.classes_.tolist() == sorted(NAMES)
    assert fitted.score(*NEW) == fitted.scores_["y"].skill == 1
    assert "Mirroring left to right keeps labels" in fitted.notes_[0]
    assert "top to bottom is refused" in fitted.notes_[1]
    assert corral.Mirror(0.5) in fitted.recipes_[0][0].parts


def test_a_prediction_depends_on_its_own_image_alone(fitted):
    many = fitted.predict_proba(np.tile(NEW[0], (5, 1, 1)))
    assert many.sum(1) == pytest.approx(1)
    assert fitted.predict_proba([NEW[0][-1][:, ::-1] / 255])[0] == pytest.approx(many[-1], abs=1e-5)


def test_a_second_fit_resumes_to_the_same_model_on_any_number_of_cores(fitted, folder):
    state = torch.get_rng_state()
    again = (
        clone(fitted).set_params(n_jobs=2).fit(*read_labelled(folder)[:2], checkpoint=folder / "trials.json")
    )
    assert "came from the checkpoint" in again.notes_[-1]
    assert np.array_equal(again.predict_proba(NEW[0]), fitted.predict_proba(NEW[0]))
    assert torch.equal(state, torch.get_rng_state())


def test_a_loaded_model_predicts_and_reports(fitted, folder, tmp_path):
    fitted.save(tmp_path / "model")
    loaded = corral.load(tmp_path / "model")
    assert np.array_equal(loaded.predict_proba(NEW[0]), fitted.predict_proba(NEW[0]))
    assert (loaded.scores_, loaded.recipes_, loaded.notes_) == (
        fitted.scores_,
        fitted.recipes_,
        fitted.notes_,
    )
    (findings,) = loaded.report(tmp_path / "report.html", *read_labelled(folder)[:2]).findings
    assert findings.has_skill
    assert sorted(findings.classes["name"]) == sorted(NAMES)
    assert "top to bottom is refused" in (tmp_path / "report.html").read_text("utf-8")


def test_a_model_of_format_1_predicts_as_it_did():
    folder = Path(__file__).parent
    probabilities = corral.load(folder / "format-1").predict_proba(NEW[0][:6])
    assert np.log(probabilities) == pytest.approx(np.loadtxt(folder / "format-1.txt"), abs=1e-3)


def test_a_network_design_that_no_release_wrote_is_refused(tmp_path):
    saved = read_folder(Path(__file__).parent / "format-1")
    del saved.settings["fit"]["design"]
    write_folder(tmp_path / "old", saved)
    with pytest.raises(corral.CorralError, match=r"design 1.*Fit it again"):
        corral.load(tmp_path / "old")


def test_the_images_of_a_group_are_scored_together():
    random, groups = np.random.default_rng(0), np.arange(120) // 6
    images = random.integers(200, size=(20, 8, 8))[groups] + random.integers(50, size=(120, 8, 8))
    fitted = classifier(recipe=corral.Recipe()).fit(images.astype("uint8"), groups % 2, groups=groups)
    assert fitted.scores_["y"].interval[1] > np.log(2)


def test_images_too_many_for_memory_train_from_a_mapped_file_to_the_same_model(
    fitted, folder, tmp_path, monkeypatch
):
    trained_on, of = [], ImageProblem.of
    monkeypatch.setattr(cache, "available_memory", lambda: 1000)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(
        ImageProblem, "of", lambda *args, **more: (trained_on.append(args[-1]), of(*args, **more))[1]
    )
    mapped = classifier().fit(*read_labelled(folder)[:2])
    assert trained_on == [True]
    assert np.array_equal(mapped.predict_proba(NEW[0]), fitted.predict_proba(NEW[0]))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_given_recipe_is_used_as_it_is_on_larger_colour_images():
    images, labels = drawings(NAMES, 40)
    images = np.kron(images[..., None], np.array([1, 0.5, 0]) * np.ones((5, 4, 1)))
    fitted = classifier(recipe=corral.Cutout(0.2)).fit(images, [None, *labels[1:]])
    assert fitted.recipes_ == [(corral.Recipe(corral.Cutout(0.2)), 1.0)]
    assert fitted.score(images, labels) == 1


def test_a_time_limit_is_used_and_kept(monkeypatch):
    clock, step = [0.0], Loop._train_step

    def slow_step(loop, rate):
        clock[0] += 0.1
        step(loop, rate)

    monkeypatch.setattr(Loop, "_train_step", slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    assert classifier(time_limit=15).fit(*drawings(NAMES)).score(*NEW) == 1
    assert 13.5 <= clock[0] <= 15


def test_ctrl_c_keeps_the_best_model_so_far(monkeypatch):
    step, estimator = Loop._train_step, classifier(effort="default")

    def interrupted_step(loop, rate):
        step(loop, rate)
        if loop.step == 40:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Loop, "_train_step", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(*drawings(NAMES))
    assert estimator.score(*NEW) > 0.9
    assert "interrupted" in estimator.notes_[-1]


def test_bad_input_is_refused():
    images, labels = drawings(NAMES)
    with pytest.raises(NotFittedError):
        classifier().predict(images)
    for X, y in ((images, labels[1:]), (images, ["one"] * 120), (images[:6], labels[:6])):
        with pytest.raises(corral.CorralError):
            classifier().fit(X, y)
