"""Backbones are tiny and random, and the hub is a mock or a closed port."""

import json
import pickle
import shutil
import signal
import socket
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import corral
from corral.data.pixels import PixelFormat
from corral.estimators import image_backbone, image_ensemble
from corral.estimators.image_backbone import default_backbone, load_encoder
from corral.estimators.saving import read_folder
from corral.models import hub
from corral.models.image_features import ImageEncoder
from corral.training.budget import Budget
from corral.training.loop import Loop
from corral.tuning.images import ImageProblem
from corral.tuning.probing import Mixture
from tests.images.shapes import drawings

NAMES = ["bar", "ring", "dash"]
NEW = drawings(NAMES, 30, seed=1)
PIXELS = PixelFormat(12, 12, 1, deviation=0.3)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 12}


@pytest.fixture(autouse=True)
def _closed_hub_and_short_runs(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub, "model_info", client.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(ImageProblem, "usual_steps", 30)
        yield


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones") / "tiny"
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=24, **SIZES)).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


def classifier(backbone, effort="fast", **options):
    return corral.CorralImageClassifier(effort, backbone=backbone, random_state=0, n_jobs=1, **options)


def test_a_saved_model_is_whole_and_its_report_names_the_mistakes(tiny, tmp_path):
    images, labels = drawings(NAMES, 90)
    labels[7], labels[0] = "bar", ""
    paths = [tmp_path / "photos" / f"private-{row}.png" for row in range(90)]
    paths[0].parent.mkdir()
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    labels, said, state = [each or None for each in labels.tolist()], [], torch.get_rng_state()
    fitted = classifier(shutil.copytree(tiny, tmp_path / "copy")).fit(paths, labels, announce=said.append)
    assert torch.equal(state, torch.get_rng_state())
    assert said[0].startswith("Using copy (licence: mit) at 48 × 48 pixels. The fit should take about")
    assert fitted.score(*NEW) == 1

    fitted.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "copy")
    text = (tmp_path / "model/model.json").read_text()
    assert json.loads(text)["settings"]["backbone"]["licence"] == "mit"
    assert json.loads(text)["corral_format"] == 2
    assert "private-" not in text
    assert tmp_path.name not in text
    assert sum("cls_token" in name for name in read_folder(tmp_path / "model").tensors) == 1
    for again in (corral.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert np.array_equal(again.predict_proba(NEW[0]), fitted.predict_proba(NEW[0]))
        assert (again.recipes_, again.model_.backbone) == (fitted.recipes_, fitted.model_.backbone)
    assert fitted.predict_proba(NEW[0][-1:])[0] == pytest.approx(fitted.predict_proba(NEW[0])[-1], abs=1e-4)

    report = fitted.report(None, paths, labels)
    assert report.mistakes[0][:3] == ("private-7.png", "bar", "ring")
    assert report.frames()["backbone"]["part"][0] == "The backbone"
    assert "What the backbone bought" in report.to_html()
    assert "private-7.png" in report.to_html()


def test_a_network_that_joins_is_scored_on_more_folds_and_adds_its_logits(tiny, monkeypatch):
    ensemble = image_ensemble.ImageEnsemble
    even = property(lambda self: Mixture(torch.tensor([0, 0.5, 0.5]), 2.0, self.pair.validation))
    monkeypatch.setattr(ensemble, "network_is_promising", True)
    monkeypatch.setattr(ensemble, "chosen", even)
    fitted = classifier(tiny, "default", recipe=corral.Recipe()).fit(*drawings(NAMES, 60))
    model = fitted.model_
    assert (fitted.scores_["y"].rows, len(model.predictor.networks)) == (36, 4)
    images = NEW[0][..., None]
    network = model.predictor(torch.from_numpy(next(model.pixels.batches(images))).movedim(-1, 1))
    expected = (network.log() + model.probe.logits(images, model.pixels)).softmax(1)
    assert fitted.predict_proba(images) == pytest.approx(expected.numpy(), abs=1e-3)


def slowed(monkeypatch, seconds_an_image):
    clock, parts, step = [0.0], ImageEncoder.parts, Loop._train_step

    def slow_parts(encoder, images, *rest):
        clock[0] += seconds_an_image * len(images)
        return parts(encoder, images, *rest)

    def slow_step(loop, rate):
        clock[0] += 0.5
        step(loop, rate)

    monkeypatch.setattr(ImageEncoder, "parts", slow_parts)
    monkeypatch.setattr(Loop, "_train_step", slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    return clock


def test_a_time_limit_holds_though_not_every_image_is_read(tiny, monkeypatch):
    clock = slowed(monkeypatch, 1.0)
    fitted = classifier(tiny, time_limit=100).fit(*drawings(NAMES))
    assert 90 <= clock[0] <= 100
    assert "time for the backbone to read 80 of the images" in fitted.notes_[1]
    with pytest.raises(corral.CorralError, match="Raise the limit"):
        classifier(tiny, time_limit=30).fit(*drawings(NAMES))


def test_ctrl_c_after_the_features_keeps_the_probes(tiny, monkeypatch):
    fit_probes, estimator = image_backbone.fit_probes, classifier(tiny)
    monkeypatch.setattr(
        image_backbone, "fit_probes", lambda *args: (signal.raise_signal(signal.SIGINT), fit_probes(*args))[1]
    )
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(*drawings(NAMES, 60))
    assert estimator.score(*NEW) == 1
    assert estimator.recipes_


def test_without_the_hub_a_default_is_left_out_and_a_named_backbone_is_an_error():
    images, labels = drawings(NAMES, 30)
    images = images.repeat(3, 1).repeat(3, 2)
    with pytest.warns(corral.CorralWarning, match="dinov2-small.*goes on without it"):
        assert classifier("auto").fit(images, labels).model_.probe is None
    with pytest.raises(corral.CorralError, match="could not be had"):
        classifier("facebook/dinov2-small").fit(images, labels)


def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: released.wait())
    monkeypatch.setattr(hub, "_ANSWER_SECONDS", 0.01)
    with pytest.raises(hub.BackboneUnavailableError, match="took too long"):
        hub.locate("someone/model")
    released.set()


def test_a_download_is_announced_first_and_takes_neither_code_nor_pickles(tiny, monkeypatch):
    files, events = ["README.md", "config.json", "model.py", "model.safetensors", "pytorch_model.bin"], []
    info = SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=name) for name in files])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: SimpleNamespace(size=88e6))
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name: events.append(name) or tiny / name
    )
    assert load_encoder("someone/model", PIXELS, Budget(), events.append).backbone.licence == "mit"
    assert "88 MB" in events[0]
    assert events[1:] == ["config.json", "README.md", "model.safetensors"]


@pytest.mark.parametrize(
    ("side", "rows", "used"), [(8, 1797, False), (28, 60_000, False), (32, 50_000, False), (32, 5000, True)]
)
def test_tiny_images_and_large_sets_of_small_ones_get_no_backbone(side, rows, used):
    assert (default_backbone(PixelFormat(side, side, 3), rows, None) is not None) == used


def test_other_architectures_give_features_at_any_size(tmp_path):
    resnet = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    vit = transformers.ViTConfig(image_size=24, intermediate_size=8, **SIZES)
    for model in (transformers.ResNetModel(resnet), transformers.ViTForImageClassification(vit)):
        model.save_pretrained(folder := tmp_path / type(model).__name__)
        encoder = load_encoder(folder, PIXELS, Budget(), print).sized(48, PixelFormat(12, 24, 1))
        assert encoder.width > encoder.height
        features = encoder.features(NEW[0][:2, ..., None], PIXELS)
        assert torch.equal(
            pickle.loads(pickle.dumps(encoder)).features(NEW[0][:2, ..., None], PIXELS), features
        )
        halved = encoder.features(NEW[0][:2, ..., None], PIXELS, bfloat16=True)
        assert (halved - features).norm() < 0.05 * features.norm()


def test_a_folder_with_only_a_pickle_or_with_code_of_its_own_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit")
    with pytest.raises(corral.CorralError, match="no code of its own"):
        load_encoder(folder, PIXELS, Budget(), print)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(corral.CorralError, match=r"has no model\.safetensors"):
        load_encoder(folder, PIXELS, Budget(), print)
