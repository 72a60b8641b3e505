"""Pretrained models and a little data for each, for ``fine_tuning.py``.

The models are as their libraries give them. Batches are dicts that hold ``labels``.
"""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from search_scoring import IGNORED
from torch import Tensor, nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "resnet18.a1_in1k"
GPT = "distilbert/distilgpt2"

Rows = Sequence[dict[str, Any]]
Batch = Mapping[str, Tensor]


@dataclass(frozen=True)
class Hyperparameters:
    lr: float
    epochs: int
    weight_decay: float = 0.01


@dataclass
class Task:
    """The search is given the first four fields. The rest set up the controls.

    Attributes:
        plain: The settings of the plain fine-tune.
        rate_factors: Factors on its rate, by the start of a parameter's name. Zero freezes the parameter.
        augment: What it does to a training batch.
        features: What the probe reads, if there is a probe.
        causal: Whether the logits at one position predict the label at the next.
    """

    make_model: Callable[[], nn.Module]
    train: Rows
    collate: Callable[[Rows], Batch]
    batch_size: int
    test: Rows
    plain: Hyperparameters
    rate_factors: Mapping[str, float]
    augment: Callable[[Batch], Batch] | None = None
    features: Callable[[nn.Module, Batch], Tensor] | None = None
    causal: bool = False


def first_rows(frame: pd.DataFrame, split: str, count: int) -> pd.DataFrame:
    return frame[frame["split"] == split].head(count)


def mean_token(model: nn.Module, batch: Batch) -> Tensor:
    mask = batch["attention_mask"]
    states = model.base_model(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
    return F.normalize((states * mask[..., None]).sum(1))


def sentences(name: str, folder: Path) -> Task:
    """MiniLM on the first 500 training and 1,000 test sentences."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

    frame = pd.read_parquet(folder / "sentences" / f"{name}.parquet")
    frame["label"], classes = pd.factorize(frame["label"], sort=True)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def rows(split: str, count: int) -> Rows:
        return [
            {**tokenizer(row.text, truncation=True, max_length=64), "labels": row.label}
            for row in first_rows(frame, split, count).itertuples()
        ]

    return Task(
        partial(AutoModelForSequenceClassification.from_pretrained, MINILM, num_labels=len(classes)),
        rows("train", 500),
        DataCollatorWithPadding(tokenizer),
        batch_size=16,
        test=rows("test", 1000),
        plain=Hyperparameters(lr=1e-4, epochs=5),
        rate_factors={"bert.embeddings.": 0, "classifier.": 10},
        features=mean_token,
    )


def crop_and_mirror(batch: Batch) -> Batch:
    """A random square of 35% to 100% of each image, at 176 pixels, mirrored half of the time."""
    crops = []
    for image in batch["x"]:
        side = int(image.shape[-1] * torch.empty(()).uniform_(0.35, 1).sqrt())
        top, left = torch.randint(image.shape[-1] - side + 1, (2,)).tolist()
        crop = F.interpolate(image[None, :, top : top + side, left : left + side], 176, mode="bilinear")
        crops.append(crop.flip(-1) if torch.rand(()) < 0.5 else crop)
    return {**batch, "x": torch.cat(crops)}


def pooled_features(model: nn.Module, batch: Batch) -> Tensor:
    return model.forward_head(model.forward_features(batch["x"]), pre_logits=True)


def photos(name: str, folder: Path) -> Task:
    """ResNet-18 on the central square of each photograph, at 224 pixels."""
    import timm

    config = timm.get_pretrained_cfg(RESNET)
    mean, deviation = torch.tensor([config.mean, config.std])[..., None, None]

    def collate(rows: Rows) -> Batch:
        batch = torch.utils.data.default_collate(rows)
        return {**batch, "x": (batch["x"] / 255 - mean) / deviation}

    with zipfile.ZipFile(folder / "photos" / f"{name}.zip") as archive:
        paths = sorted(PurePosixPath(each) for each in archive.namelist() if each.endswith(".jpg"))
        classes = sorted({path.parent.name for path in paths})

        def row(path: PurePosixPath) -> dict[str, Any]:
            with archive.open(str(path)) as file:
                pixels = np.array(ImageOps.fit(Image.open(file).convert("RGB"), (224, 224)))
            return {"x": torch.from_numpy(pixels).permute(2, 0, 1), "labels": classes.index(path.parent.name)}

        train, test = ([row(path) for path in paths if path.parts[0] == split] for split in ("train", "test"))
    return Task(
        partial(timm.create_model, RESNET, pretrained=True, num_classes=len(classes)),
        train,
        collate,
        batch_size=16,
        test=test,
        plain=Hyperparameters(lr=1e-3, epochs=8),
        rate_factors={"fc.": 5},
        augment=crop_and_mirror,
        features=pooled_features,
    )


def restaurants(folder: Path) -> Task:
    """LoRA on DistilGPT-2, with 200 training and 150 test pairs. Only the responses are scored."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

    frame = pd.read_parquet(folder / "text" / "restaurants.parquet")
    tokenizer = AutoTokenizer.from_pretrained(GPT)
    tokenizer.pad_token = tokenizer.eos_token

    def row(prompt: str, response: str) -> dict[str, Any]:
        given, wanted = tokenizer.encode(prompt + "\n"), tokenizer.encode(response + tokenizer.eos_token)
        return {"input_ids": given + wanted, "labels": [IGNORED] * len(given) + wanted}

    def rows(split: str, count: int) -> Rows:
        return [row(each.prompt, each.response) for each in first_rows(frame, split, count).itertuples()]

    def make_model() -> nn.Module:
        config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(GPT), config)

    return Task(
        make_model,
        rows("train", 200),
        DataCollatorForSeq2Seq(tokenizer),
        batch_size=8,
        test=rows("test", 150),
        plain=Hyperparameters(lr=1e-3, epochs=3),
        rate_factors={},
        causal=True,
    )


DEVELOPMENT: dict[str, Callable[[Path], Task]] = {
    "trec": partial(sentences, "trec"),
    "banking77": partial(sentences, "banking77"),
    "restaurants": restaurants,
    "aerial_scenes": partial(photos, "aerial_scenes"),
}
RESERVED: dict[str, Callable[[Path], Task]] = {
    "sst2": partial(sentences, "sst2"),
    "tweet_emotion": partial(sentences, "tweet_emotion"),
    "groceries": partial(photos, "groceries"),
}
TASKS = DEVELOPMENT | RESERVED
