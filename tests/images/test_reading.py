import os
import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import corral
from corral.data import cache, pixels
from corral.data.images import is_image_data, read_labelled, read_unlabelled
from corral.data.pixels import PixelFormat, as_images

RAMP = np.add.outer(np.arange(16) * 10, np.arange(24) * 4).astype(np.uint8)


def make_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RAMP).save(folder / name, "PNG")


def test_a_folder_gives_its_images_in_order_with_their_classes(tmp_path):
    make_files(
        tmp_path, "猫/b.PNG", "猫/a/1.png", "dog/z.jpg", "dog/._z.jpg", ".cache/x.png", "dog/notes.txt"
    )
    (tmp_path / "dog/again").symlink_to(tmp_path)
    assert is_image_data(tmp_path)
    for images in (read_labelled(tmp_path), read_unlabelled(tmp_path)):
        assert images.names == ["dog/z.jpg", "猫/a/1.png", "猫/b.PNG"]
        assert images.labels.tolist() == ["dog", "猫", "猫"]
    assert read_unlabelled(tmp_path / "猫").labels is None
    assert read_unlabelled(tmp_path / "dog/z.jpg").names == ["z.jpg"]
    make_files(tmp_path, "loose.png")
    with pytest.warns(UserWarning, match="in no class folder"):
        assert len(read_labelled(tmp_path).images) == 3


@pytest.mark.parametrize("names", [["a.png"], ["one/a.png"], ["train/cat/a.png", "test/cat/a.png"]])
def test_a_folder_without_class_folders_is_refused(tmp_path, names):
    make_files(tmp_path, *names)
    with pytest.raises(corral.CorralError, match="class folders"):
        read_labelled(tmp_path)


@pytest.mark.parametrize(
    "layout",
    [
        ("train/{}", "test/{}", "val/{}"),
        ("Training Set/{}", "test_set/{}", "samples"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "seg_pred"),
        ("pets/train/{}", "pets/valid/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_are_never_read_as_classes(tmp_path, layout):
    train, test, *_ = ([f"{part.format(pet)}/{pet}.png" for pet in ("cat", "dog")] for part in layout)
    make_files(tmp_path, *(f"{part.format(pet)}/{pet}.png" for part in layout for pet in ("cat", "dog")))
    images = read_labelled(tmp_path)
    assert (images.names, images.labels.tolist()) == (train, ["cat", "dog"])
    assert "holds splits" in images.notes[0]
    images = read_unlabelled(tmp_path)
    assert len(images.names) == 2 * len(layout)
    scored = {name: label for name, label in zip(images.names, images.labels, strict=True) if label}
    assert scored == dict(zip(test, ["cat", "dog"], strict=True))


@pytest.mark.parametrize("classes", [["car", "train"], ["invalid", "valid"], ["bullet_train", "test_tube"]])
def test_a_class_may_have_the_name_of_a_split(tmp_path, classes):
    make_files(tmp_path, *(f"{name}/a.png" for name in classes))
    assert read_labelled(tmp_path).labels.tolist() == classes


def test_fitting_never_opens_the_test_arrays(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x_train=np.zeros((3, 8, 8)), y_train=[[0], [1], [0]], x_test=np.array([{}], object))
    assert read_labelled(path).labels.tolist() == [0, 1, 0]
    with pytest.raises(corral.CorralError, match="Cannot read"):  # and prediction unpickles nothing
        read_unlabelled(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(corral.CorralError, match="Cannot read"):
        read_labelled(path)


def test_every_form_of_one_picture_reads_alike(tmp_path):
    picture, colour = Image.fromarray(RAMP), np.dstack([RAMP] * 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=turned, quality=98)
    picture.resize((960, 640), Image.Resampling.BICUBIC).convert("CMYK").save(tmp_path / "large.jpg")
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    picture.convert("P").save(tmp_path / "palette.png")
    Image.fromarray(np.dstack([0 * colour, 255 - RAMP])).save(tmp_path / "ink.png")
    forms = [*tmp_path.iterdir(), picture, RAMP, RAMP / 255, colour, colour.transpose(2, 0, 1)]
    for channels in (1, 3):
        read = PixelFormat(16, 24, channels).read_all(as_images(forms))
        assert np.abs(read - RAMP[..., None] / 255).max() < 0.03


def test_a_set_too_large_for_memory_is_mapped_and_never_held(monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(10_000, 16, 16, 3), dtype=np.uint8)
    form, wanted = PixelFormat.fit(images), np.arange(len(images)) % 7 > 0
    held = form.read_all(images)
    monkeypatch.setattr(cache, "available_memory", lambda: held.nbytes)
    tracemalloc.start()
    try:
        mapped, peak = form.read_all(images, wanted), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(mapped, held[wanted])
    assert peak < held.nbytes / 3
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    with pytest.raises(corral.CorralError, match=r"cache of 15 MB.*1 MB is free.*TMPDIR"):
        form.read_all(images)


def test_the_format_follows_the_typical_image():
    large, colour = np.zeros((200, 400), np.uint8), np.dstack([RAMP, RAMP, 0 * RAMP])
    grey, mixed = (PixelFormat.fit(as_images([large, large, last])) for last in (RAMP, colour))
    assert (grey.height, grey.width, grey.channels, mixed.channels) == (32, 64, 1, 3)


@pytest.mark.parametrize("keep", [0, 20, 50])
def test_a_corrupt_image_is_named(tmp_path, keep):
    make_files(tmp_path, "good.png", "bad.png")
    (tmp_path / "bad.png").write_bytes((tmp_path / "bad.png").read_bytes()[:keep])
    with pytest.raises(corral.CorralError, match=r"Cannot read the image .*bad\.png"):
        PixelFormat(8, 8, 1).read_all(read_unlabelled(tmp_path).images)


def test_an_image_past_the_limit_is_named(tmp_path, monkeypatch):
    make_files(tmp_path, "huge.png")
    monkeypatch.setattr(pixels, "MAX_PIXELS", 100)
    with pytest.raises(corral.CorralError, match=r"100 pixels, but .*huge\.png"):
        PixelFormat.fit([tmp_path / "huge.png"])


@pytest.mark.parametrize(
    "X", ["folder", [], np.zeros((5, 64)), np.zeros((5, 8, 8, 7)), np.full((5, 8, 8), np.nan)]
)
def test_what_is_not_images_is_refused(X):
    with pytest.raises(corral.CorralError):
        PixelFormat.fit(as_images(X))


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_a_signed_tiff_keeps_its_order(tmp_path, dtype):
    ramp = np.array([-1000, -500, -1, 0, 1, 500, 1000, np.iinfo(dtype).max // 2], dtype)
    Image.fromarray(np.tile(ramp, (8, 1))).save(tmp_path / "scan.tif")
    np.testing.assert_allclose(PixelFormat(8, 8, 1).read([tmp_path / "scan.tif"])[0, 0, :, 0], ramp / 65535)


BYTES = np.random.default_rng(0).integers(256, size=(20, 8, 8, 1), dtype=np.uint8)
SCALES = [BYTES, BYTES / 255, BYTES.astype(np.float32), BYTES.astype(np.uint16) * 257]


@pytest.mark.parametrize("training", SCALES)
def test_images_on_another_usual_scale_are_read_as_in_training(training):
    form = PixelFormat.fit(training)
    for new in [*SCALES, BYTES * 257.0]:
        np.testing.assert_allclose(form.read_all(new), form.read_all(training), atol=0.01)
        np.testing.assert_allclose(form.read_all([new[0]]), form.read_all(training[:1]), atol=0.01)
    assert np.ptp(form.read_all(0 * training)) == 0


def test_images_on_an_unknown_scale_are_refused():
    signed = BYTES / 127.5 - 1
    for training, new in [(BYTES, signed), (signed, BYTES), (BYTES, BYTES.astype(np.int32) * 257)]:
        with pytest.raises(corral.CorralError, match="scale of training"):
            PixelFormat.fit(training).read_all(new)
    with pytest.warns(corral.CorralWarning, match="scale of training"):
        PixelFormat.fit(BYTES).read_all(BYTES.astype(np.uint16))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_names_that_are_not_utf_8_become_text(tmp_path):
    make_files(tmp_path, os.fsdecode(b"caf\xe9/\xff.png"), "tea/a.png")
    images = read_labelled(tmp_path)
    assert (images.names[0], images.labels[0]) == (r"caf\xe9/\xff.png", r"caf\xe9")
