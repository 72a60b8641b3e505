"""Ten small tasks that need different cures, for ``search.py``.

Data and splits are fixed, so a seed changes only the method. Each model ends in a layer named ``head``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

Pair = tuple[Tensor, Tensor]


@dataclass
class Task:
    """A model and its data.

    Attributes:
        batch_size: For the controls and Optuna. The search chooses its own.
        in_time_order: Whether the controls and Optuna validate on the last rows, not on random ones.
    """

    make_model: Callable[[], nn.Module]
    train: Pair
    test: Pair
    batch_size: int
    loss: str = "cross_entropy"
    in_time_order: bool = False


class Network(nn.Module):
    def __init__(self, *body: nn.Module, width: int, outputs: int) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(*body), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))


class CharacterLSTM(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(symbols, 32), nn.LSTM(32, 192, batch_first=True)
        self.head = nn.Linear(192, symbols)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def mlp(inputs: int, outputs: int, width: int = 128) -> nn.Module:
    body = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return Network(*body, width=width, outputs=outputs)


def grey_cnn() -> nn.Module:
    body: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32)):
        body += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    return Network(*body, nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), width=128, outputs=10)


def colour_cnn() -> nn.Module:
    body: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        body += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return Network(*body, nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU(), width=128, outputs=10)


def window_cnn(channels: int, hours: int) -> nn.Module:
    first = nn.Conv1d(channels, 32, 5, padding=2), nn.ReLU()
    second = nn.Conv1d(32, 32, 5, stride=2, padding=2), nn.ReLU()
    dense = nn.Flatten(), nn.Linear(32 * hours // 2, 64), nn.ReLU()
    return Network(*first, *second, *dense, width=64, outputs=1)


def read_images(path: Path, train_rows: int | None = None) -> tuple[Pair, Pair]:
    """Training and test images as ``[N, C, H, W]`` in [0, 1], with their labels."""
    with np.load(path) as arrays:

        def part(name: str, rows: int | None) -> Pair:
            x = torch.tensor(arrays[f"x_{name}"][:rows]) / 255
            x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2).contiguous()
            return x, torch.tensor(arrays[f"y_{name}"][:rows]).long().flatten()

        return part("train", train_rows), part("test", None)


def read_classes(path: Path) -> tuple[np.ndarray, np.ndarray]:
    frame = pd.read_parquet(path)
    return frame.iloc[:, :-1].to_numpy(np.float32), pd.factorize(frame.iloc[:, -1])[0]


def standardised(train: Tensor, test: Tensor) -> Pair:
    mean, deviation = train.mean(0), train.std(0)
    return (train - mean) / deviation, (test - mean) / deviation


def table_task(x: np.ndarray, y: np.ndarray, train_rows: int, batch_size: int, width: int = 128) -> Task:
    """An MLP that classifies standardised columns."""
    parts = train_test_split(x, y, train_size=train_rows, random_state=0, stratify=y)
    x_train, x_test, y_train, y_test = map(torch.tensor, parts)
    x_train, x_test = standardised(x_train, x_test)
    make_model = partial(mlp, x.shape[1], int(y.max()) + 1, width)
    return Task(make_model, (x_train, y_train), (x_test, y_test), batch_size)


def grey_images(file: str, folder: Path) -> Task:
    return Task(grey_cnn, *read_images(folder / "images" / file, 1000), batch_size=32)


def cifar(folder: Path) -> Task:
    return Task(colour_cnn, *read_images(folder / "images" / "cifar10_subset.npz"), batch_size=64)


def table(folder: Path) -> Task:
    return table_task(*read_classes(folder / "tables" / "satimage.parquet"), train_rows=2000, batch_size=128)


def text(folder: Path) -> Task:
    characters = (folder / "text" / "tiny_shakespeare.txt").read_bytes()[: 1500 * 41]
    symbols, tokens = torch.tensor(list(characters)).unique(return_inverse=True)
    train, test = ((rows[:, :-1], rows[:, 1:]) for rows in tokens.view(-1, 41).split(750))
    return Task(partial(CharacterLSTM, len(symbols)), train, test, batch_size=32)


def sparse(folder: Path) -> Task:
    """Phoneme's 5 columns, among 95 shuffled copies that say nothing of the label."""
    x, y = read_classes(folder / "tables" / "phoneme.parquet")
    useless = np.random.default_rng(0).permuted(np.tile(x, 19), axis=0)
    return table_task(np.hstack([x, useless]), y, train_rows=2000, batch_size=128)


def underfit(folder: Path) -> Task:
    """Many clean rows for a narrow network, which most regularizers only harm."""
    x, y = read_classes(folder / "tables" / "letter.parquet")
    return table_task(x, y, train_rows=12_000, batch_size=256, width=32)


def wrong_labels(folder: Path) -> Task:
    """USPS digits with a fifth of the labels drawn at random.

    The test labels are too, or the loss would punish a model for being calibrated on its validation rows.
    """
    generator = torch.Generator().manual_seed(0)

    def corrupted(x: Tensor, y: Tensor) -> Pair:
        redrawn = torch.rand(y.shape, generator=generator) < 0.2
        return x.flatten(1), torch.randint(10, y.shape, generator=generator).where(redrawn, y)

    train, test = read_images(folder / "images" / "usps.npz", 2000)
    return Task(partial(mlp, 256, 10), corrupted(*train), corrupted(*test), batch_size=32)


def noisy_table(folder: Path) -> Task:
    """Crime rates from the columns that have no missing value."""
    frame = pd.read_parquet(folder / "tables" / "communities_crime.parquet").dropna(axis="columns")
    parts = train_test_split(frame.to_numpy(np.float32), train_size=800, random_state=0)
    train, test = ((rows[:, :-1], rows[:, -1:]) for rows in standardised(*map(torch.tensor, parts)))
    return Task(partial(mlp, train[0].shape[1], 1), train, test, batch_size=64, loss="mse")


def windows(folder: Path) -> Task:
    """From a day of five air-quality sensors and the hour, the first sensor three hours later.

    Training windows overlap, and come from the first 60% of the year. Test windows come from the rest.
    """
    hours, horizon = 24, 3
    frame = pd.read_csv(folder / "raw" / "AirQualityUCI.csv", sep=";", decimal=",").dropna(subset="Time")
    angle = frame["Time"].str[:2].astype(int) * 2 * np.pi / 24
    series = frame.filter(like="PT08").replace(-200, np.nan).assign(sin=np.sin(angle), cos=np.cos(angle))
    cut = len(series) * 3 // 5
    values = torch.tensor(((series - series[:cut].mean()) / series[:cut].std()).to_numpy(np.float32))

    def complete_windows(rows: Tensor, stride: int) -> Pair:
        spans = rows.unfold(0, hours + horizon, stride)
        spans = spans[spans.isfinite().flatten(1).all(1)]
        return spans[:, :, :hours].contiguous(), spans[:, :1, -1].contiguous()

    train, test = complete_windows(values[:cut], 3), complete_windows(values[cut:], 5)
    make_model = partial(window_cnn, values.shape[1], hours)
    return Task(make_model, train, test, batch_size=32, loss="mse", in_time_order=True)


DEVELOPMENT: dict[str, Callable[[Path], Task]] = {
    "mnist": partial(grey_images, "mnist.npz"),
    "text": text,
    "cifar": cifar,
    "sparse": sparse,
    "underfit": underfit,
}
RESERVED: dict[str, Callable[[Path], Task]] = {
    "fashion": partial(grey_images, "fashion_mnist.npz"),
    "table": table,
    "wrong_labels": wrong_labels,
    "noisy_table": noisy_table,
    "windows": windows,
}
TASKS = DEVELOPMENT | RESERVED
