"""The blocks of the manual that need files or a process group around them run as written."""

import gc
import re
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from transformers import BertConfig, BertForSequenceClassification

import corral
from tests.cli.conftest import corral_command  # noqa: F401
from tests.estimators.tables import mixed_table
from tests.images.shapes import drawings
from tests.test_docs import PAGES

PLACEHOLDER = re.compile(r"\b[A-Z]{3,}\b")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [(page.name, block) for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]


def commands(block):
    """Its ``corral`` lines, apart from those of a synopsis, unless it needs a running scheduler."""
    if "://" in block or "dask" in block.lower():
        return []
    lines = re.findall(r"^corral ([^#\n]+)", block, re.MULTILINE)
    return [line for line in lines if not PLACEHOLDER.search(line)]


def write_the_readers_files():
    frame, signal = mixed_table(80)
    frame.assign(Survived=(signal > 0).astype(int)).to_csv("passengers.csv", index=False)
    frame.to_csv("new.csv", index=False)
    for index, (image, label) in enumerate(zip(*drawings(["bar", "ring"], 40), strict=True)):
        for folder in (Path("photos", label), Path("new-photos")):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")


@pytest.mark.parametrize(
    "lines", [pytest.param(commands(block), id=page) for page, block in blocks("sh") if commands(block)]
)
def test_commands_run(lines, request):
    run = request.getfixturevalue("corral_command")
    write_the_readers_files()
    for line in lines:
        outcome = run(f"{line} --effort fast --time-limit 2" if line.startswith("fit") else line)
        assert outcome.status == 0, outcome.err


def py_blocks(with_timm):
    return [pytest.param(block, id=page) for page, block in blocks("py") if ("timm" in block) == with_timm]


@pytest.mark.parametrize("block", py_blocks(with_timm=True))
def test_timm_blocks_run(block):
    pytest.importorskip("timm")
    exec(block, given := {})
    assert given["run"].model is given["model"]


def model_and_inputs(block):
    if "gradient_checkpointing_enable" in block:
        config = BertConfig(
            vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
        )
        return BertForSequenceClassification(config), torch.randint(9, (2, 3))
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(nn.Linear(4, 2)))), torch.rand(2, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("block", py_blocks(with_timm=False))
def test_distributed_blocks_run_in_a_group_of_one(block, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x = model_and_inputs(block)
    given = {"corral": corral, "torch": torch, "nn": nn, "fully_shard": fully_shard, "rank": 0}
    given |= {"model": model, "recipe": corral.LabelSmoothing(0.1), "x": x, "y": torch.arange(2)}
    given |= {"optimizer": torch.optim.SGD(model.parameters())}
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        exec(block, given)
    finally:
        # If DDP outlives the group, it joins Gloo's threads while holding the GIL, which can deadlock.
        given.clear()
        gc.collect()
        distributed.destroy_process_group()
    assert all(weight.grad is not None for weight in model.parameters())
