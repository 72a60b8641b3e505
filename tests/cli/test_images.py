"""Fitting and predicting images from the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

DIGITS = load_digits(n_class=2)
PIXELS = (DIGITS.images * 15).astype(np.uint8)


def test_a_folder_of_class_folders(corral_command):
    for index in range(60):
        path = Path("photos", ["zero", "one"][DIGITS.target[index]], f"{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[index]).save(path)
    assert "Leave out --target" in corral_command("fit photos --target label --out model").err
    fit = corral_command("fit photos --out model --effort fast --no-report")
    assert fit.status == 0
    assert "60 images of 2 classes" in fit.out
    assert sorted(path.name for path in Path().iterdir()) == ["model", "photos"]
    for _ in range(2):  # the second run replaces the first one's file
        assert "accuracy" in corral_command("predict model photos --out out.csv").out
    written = pd.read_csv("out.csv")
    assert list(written) == ["image", "predicted_label", "probability_label_one", "probability_label_zero"]
    assert (written["image"].str.split("/").str[0] == written["predicted_label"]).mean() > 0.9
    assert "needs images" in corral_command("predict model out.csv --out other.csv").err

    Path("photos/one/broken.png").write_bytes(b"no image")
    assert "broken.png" in corral_command("predict model photos --out out.csv").err
    assert len(pd.read_csv("out.csv")) == 60


def test_an_npz_file_with_a_report(corral_command):
    np.savez(
        "digits.npz",
        x_train=PIXELS[:60],
        y_train=DIGITS.target[:60],
        x_test=PIXELS[60:90],
        y_test=DIGITS.target[60:90],
    )
    assert corral_command("fit digits.npz --out model --effort fast").status == 0
    assert Path("model/report.html").exists()
    assert "30 rows with an answer" in corral_command("predict model digits.npz --out out.csv").out
