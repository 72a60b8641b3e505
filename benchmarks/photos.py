"""Test log loss on photographs, through the command, against the peers that a careful user would write.

    python benchmarks/photos.py FOLDER --cache CACHE [--methods frozen resnet fast default] [--tasks ...]

FOLDER holds ``photos/``, with zip files of ``train/CLASS/*.jpg`` and ``test/CLASS/*.jpg``. A run in CACHE is
not repeated. Seconds cover importing the model, fitting and predicting.

    frozen         DINOv2-small at 224 pixels; a logistic regression on the class token and the mean patch
    resnet         ResNet-18, fine-tuned; it needs timm, and is passed over without it
    fast, default  ``corral fit --effort ... --no-report`` and ``corral predict``
"""

import importlib.util
import math
import resource
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from search_results import Cache, Result, in_own_process, make_parser, peak_gb, print_summary, select_tasks
from search_scoring import score
from timing import command
from torch import Tensor

from corral.data.images import read_labelled
from corral.training.hardware import has_bfloat16

SPLITS = {"development": ["flowers", "solar_cells"], "reserved": ["aerial_scenes", "groceries"]}
PEERS = ["frozen", "resnet"]
EFFORTS = ["fast", "default"]
MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
BATCH = 16


def read(folder: Path) -> tuple[list[Path], np.ndarray]:
    images = read_labelled(folder)
    return images.images, images.labels


def as_batch(pictures: list[Image.Image]) -> Tensor:
    pixels = torch.from_numpy(np.stack(pictures)).movedim(-1, 1) / 255
    return (pixels - MEAN) / DEVIATION


def centre_crops(paths: list[Path]) -> list[Tensor]:
    pictures = [ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)) for path in paths]
    return [as_batch(pictures[start : start + BATCH]) for start in range(0, len(paths), BATCH)]


def random_crop(path: Path, random: np.random.Generator) -> Image.Image:
    picture = Image.open(path).convert("RGB")
    area, stretch = random.uniform(0.35, 1), np.exp(random.uniform(-0.29, 0.29))
    size = np.minimum(np.sqrt(area * np.prod(picture.size) * np.array([stretch, 1 / stretch])), picture.size)
    corner = random.uniform(0, 1, 2) * (picture.size - size)
    crop = picture.resize((176, 176), box=(*corner, *np.minimum(corner + size, picture.size)))
    return ImageOps.mirror(crop) if random.random() < 0.5 else crop


def autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(torch.device("cpu")))


def frozen(train: list[Path], labels: np.ndarray, test: list[Path], seed: int) -> Tensor:
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def features(paths: list[Path]) -> np.ndarray:
        with torch.no_grad(), autocast():
            tokens = (model(batch).last_hidden_state.float() for batch in centre_crops(paths))
            return torch.cat([torch.cat([each[:, 0], each[:, 1:].mean(1)], 1) for each in tokens]).numpy()

    folds = int(np.clip(np.bincount(labels).min(), 2, 5))
    regression = LogisticRegressionCV(
        Cs=np.logspace(-3, 2, 6), cv=folds, scoring="neg_log_loss", max_iter=500
    )
    pipeline = make_pipeline(StandardScaler(), regression).fit(features(train), labels)
    return torch.from_numpy(pipeline.predict_log_proba(features(test)))


def resnet(train: list[Path], labels: np.ndarray, test: list[Path], seed: int) -> Tensor:
    import timm

    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=int(labels.max()) + 1)
    body = [weight for name, weight in model.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": model.fc.parameters(), "lr": 5e-3}], 1e-3)
    epochs = max(8, math.ceil(2400 / len(train)))
    order = np.concatenate([random.permutation(len(train)) for _ in range(epochs)])
    steps = len(order) // BATCH
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    for rows in order[: steps * BATCH].reshape(steps, BATCH):
        with autocast():
            logits = model(as_batch([random_crop(train[row], random) for row in rows]))
        optimizer.zero_grad()
        F.cross_entropy(logits.float(), torch.from_numpy(labels[rows])).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad(), autocast():
        return torch.cat([model.eval()(batch).float() for batch in centre_crops(test)])


def through_command(folder: Path, effort: str, seed: int) -> tuple[Tensor, dict[str, object]]:
    model, predictions = folder.with_name("model"), folder.with_name("predictions.csv")
    command("fit", folder, "--out", model, "--effort", effort, "--seed", seed, "--no-report")
    command("predict", model, folder / "test", "--out", predictions)
    probabilities = torch.tensor(pd.read_csv(predictions).filter(like="probability_").to_numpy())
    return probabilities.log(), {"model": (model / "model.json").read_text("utf-8")}


def run(method: str, archive: Path, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as name:
        shutil.unpack_archive(archive, folder := Path(name, "photos"))
        (train, train_labels), (test, test_labels) = read(folder / "train"), read(folder / "test")
        classes, labels = np.unique(train_labels, return_inverse=True)
        started = time.monotonic()
        if method in EFFORTS:
            (logits, details), who = through_command(folder, method, seed), resource.RUSAGE_CHILDREN
        else:
            peer = frozen if method == "frozen" else resnet
            logits, details, who = peer(train, labels, test, seed), {}, resource.RUSAGE_SELF
        taken = time.monotonic() - started
    losses, error = score([(logits, torch.from_numpy(np.searchsorted(classes, test_labels)))])
    usage = resource.getrusage(who)
    return Result(
        losses, taken, error, peak_gb(who), details=details | {"cpu": usage.ru_utime + usage.ru_stime}
    )


def main() -> None:
    parser = make_parser(__doc__, SPLITS, [*PEERS, *EFFORTS])
    parser.set_defaults(methods=[*PEERS, *EFFORTS], seeds=[0], label="corral")
    options = parser.parse_args()
    cache, tasks = Cache(options.cache), [task for each in SPLITS.values() for task in each]
    methods = [each for each in options.methods if each != "resnet" or importlib.util.find_spec("timm")]
    if options.folder is not None:
        for task in (task for each in select_tasks(SPLITS, options.tasks).values() for task in each):
            archive = options.folder / "photos" / f"{task}.zip"
            for method in methods:
                label = method if method in PEERS else f"{options.label}-{method}"
                for seed in options.seeds:
                    cache.fill(label, task, seed, partial(in_own_process, run, method, archive, seed))
    peers = [each for each in PEERS if each in cache.labels()]
    print_summary(cache, SPLITS, dict.fromkeys(tasks, peers), options)


if __name__ == "__main__":
    main()
