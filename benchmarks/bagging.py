"""Bagging 16 small perceptrons, beside torchensemble and skorch under ``BaggingClassifier``.

    python benchmarks/bagging.py FOLDER [--tables satimage spambase] [--seeds 0 1 2]

FOLDER is that of ``tables.py``. All three train the same network with Adam at the same rate, batch size and
number of epochs, on standardised inputs. Loss is test log loss; time is fit plus predict.
Install torchensemble with ``pip install --no-deps``: it asks for torchvision, which it does not need here.
"""

import argparse
import contextlib
import importlib
import io
import json
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from tables import load_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchensemble import BaggingClassifier as TorchBagging

import corral

MEMBERS, EPOCHS, BATCH_SIZE, RATE, WIDTH = 16, 15, 64, 1e-3, 64


class Perceptron(nn.Sequential):
    def __init__(self, inputs: int, classes: int) -> None:
        hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        super().__init__(*hidden, nn.Linear(WIDTH, classes))


def with_corral(x: Tensor, y: Tensor, new: Tensor, seed: int, jobs: int) -> np.ndarray:
    make_model = partial(Perceptron, x.shape[1], int(y.max()) + 1)
    options: dict[str, Any] = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "lr": RATE}
    return corral.bag(make_model, (x, y), members=MEMBERS, seed=seed, **options).predict(new).mean.numpy()


def with_torchensemble(x: Tensor, y: Tensor, new: Tensor, seed: int, jobs: int) -> np.ndarray:
    shape = {"inputs": x.shape[1], "classes": int(y.max()) + 1}
    model = TorchBagging(Perceptron, MEMBERS, shape, cuda=False, n_jobs=jobs)
    model.set_optimizer("Adam", lr=RATE)
    loader = DataLoader(TensorDataset(x, y), BATCH_SIZE, shuffle=True)
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(loader, epochs=EPOCHS, log_interval=10**9, save_model=False)
    return model.predict(new).numpy()


def with_skorch(x: Tensor, y: Tensor, new: Tensor, seed: int, jobs: int) -> np.ndarray:
    network = NeuralNetClassifier(
        partial(Perceptron, x.shape[1], int(y.max()) + 1),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=RATE,
        max_epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        iterator_train__shuffle=True,
        train_split=None,
        callbacks="disable",
    )
    model = BaggingClassifier(network, MEMBERS, n_jobs=jobs, random_state=seed)
    return model.fit(x.numpy(), y.numpy()).predict_proba(new.numpy())


METHODS: dict[str, Callable[..., np.ndarray]] = {
    "corral": with_corral,
    "torchensemble": with_torchensemble,
    "skorch": with_skorch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=["satimage"], help="of numbers only, without gaps")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--jobs", type=int, default=1, help="the peers' n_jobs")
    arguments, rows = parser.parse_args(), []
    logging.disable(logging.INFO)
    tables = {table["name"]: table for table in json.loads((arguments.folder / "index.json").read_text())}
    for name in arguments.tables:
        for seed in arguments.seeds:
            x, new, y, answers = load_split(arguments.folder, tables[name], seed)
            scaler = StandardScaler().fit(x)
            x, new = (torch.tensor(scaler.transform(each), dtype=torch.float32) for each in (x, new))
            for method in arguments.methods:
                torch.manual_seed(seed)
                torch.optim.Adam(
                    [torch.zeros(1)]
                )  # the first optimizer of a process takes a second to import
                start = time.perf_counter()
                probabilities = METHODS[method](x, torch.tensor(y), new, seed, arguments.jobs)
                seconds, loss = time.perf_counter() - start, log_loss(answers, probabilities)
                rows.append({"table": name, "method": method, "loss": loss, "seconds": seconds})
                print(f"{name}, seed {seed}, {method}: loss {loss:.4f} in {seconds:.1f} s", flush=True)
    print(f"\n{pd.DataFrame(rows).groupby(['table', 'method'], sort=False).mean().round(4)}")


if __name__ == "__main__":
    # By its own name, so that the peers' worker processes can unpickle the network.
    importlib.import_module("bagging").main()
