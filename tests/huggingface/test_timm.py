"""The manual's timm example, which the test of all pages leaves out because timm is often missing."""

import re
from pathlib import Path

import pytest
import torch.nn.functional as F


def test_the_manuals_example_trains_a_timm_model():
    pytest.importorskip("timm")
    page = (Path(__file__).parents[2] / "docs" / "fine-tuning.md").read_text(encoding="utf-8")
    (block,) = re.findall(r"^```py\n(import corral\nimport timm\n.*?)^```", page, re.DOTALL | re.MULTILINE)
    exec(block, names := {})
    run, images, labels = names["run"], names["images"][8:], names["labels"][8:]
    assert run.best_loss == pytest.approx(F.cross_entropy(run.model(images), labels).item(), rel=1e-4)
