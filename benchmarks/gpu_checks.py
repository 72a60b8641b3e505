"""What must hold on an accelerator. Each check takes the device, and needs no test runner."""

import copy
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import torch
from generated import mixed_task
from sklearn.metrics import log_loss
from torch import Tensor, nn

import corral
from corral.data.encoding import Encoder
from corral.data.schema import Schema
from corral.estimators.labels import read_classes, target_frame
from corral.estimators.preparation import Answers, Rows
from corral.estimators.table_training import table_family
from corral.families.table_presets import configs_for, portfolio_for
from corral.models.heads import Classification
from corral.trials.types import NO_ROWS, Trial
from corral.validation.splits import Split

CPU = torch.device("cpu")


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def halves(rows: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows))
    return x, (x.sum(1) > 0).long()


@contextmanager
def no_synchronising(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def a_recipe_steps_as_on_the_cpu(device: torch.device) -> None:
    recipe = corral.Recipe(corral.L1(1e-3), corral.WeightDecay(0.1), corral.MaxNorm(1.0), corral.EMA(0.9))
    start, (x, y), ends = perceptron(), halves(64), []
    for place in (CPU, device):
        model = copy.deepcopy(start).to(place)
        objective, optimizer = corral.Objective(model, recipe), torch.optim.SGD(model.parameters(), 0.1)
        objective.attach(optimizer)
        for _ in range(10):
            optimizer.zero_grad()
            objective(x.to(place), y.to(place)).backward()
            optimizer.step()
        ends.append(model.cpu().state_dict())
    torch.testing.assert_close(*ends, atol=1e-4, rtol=0)


def a_table_step_never_synchronises(device: torch.device) -> None:
    x, y = mixed_task(5000, seed=0)
    schema, targets = Schema.infer(x), [read_classes(cells) for _, cells in target_frame(y, len(y)).items()]
    rows = Rows(schema.apply(x), Answers(targets, np.ones(len(y))))
    tasks = [Classification.fit(each.values, rows.answers.weights, len(each.classes)) for each in targets]
    family = table_family(Encoder.fit(rows.features, schema.cardinalities), tasks, rows, device)
    for config in configs_for(family, portfolio_for("default", len(y), 2, device), len(y)):
        loop = family.start([Trial(config, Split(np.arange(len(y)), NO_ROWS), seed) for seed in range(2)])
        loop.advance(0.01)
        with no_synchronising(device):
            loss = loop.advance(0.1)
        assert loss is not None
        assert loss.isfinite().all()


def a_table_fit_is_as_good_and_leaves_the_device(device: torch.device) -> None:
    (x, y), (x_test, y_test) = mixed_task(1500, seed=0), mixed_task(5000, seed=1)
    models = [
        corral.CorralClassifier("fast", random_state=0, device=each).fit(x, y) for each in (CPU, device)
    ]
    on_cpu, on_device = (log_loss(y_test, model.predict_proba(x_test)) for model in models)
    assert on_device < 1.03 * on_cpu
    assert b"cuda" not in pickle.dumps(models[1].model_)


def a_search_learns(device: torch.device) -> None:
    x, y = (each.to(device) for each in halves(500))
    found = corral.search(lambda: perceptron().to(device), (x, y), time_limit=3, seed=0)
    x, y = (each.to(next(found.model.parameters()).device) for each in halves(2000))
    assert (found.model(x).argmax(1) == y).float().mean() > 0.8


def an_image_fit_learns(device: torch.device) -> None:
    draw = np.random.default_rng(0)
    labels = draw.integers(2, size=200)
    images = (draw.integers(100, size=(200, 12, 12)) + 100 * labels[:, None, None]).astype(np.uint8)
    model = corral.CorralImageClassifier("fast", time_limit=4, random_state=0, device=device)
    assert model.fit(images[:150], labels[:150]).score(images[150:], labels[150:]) > 0.9


CHECKS = (
    a_recipe_steps_as_on_the_cpu,
    a_table_step_never_synchronises,
    a_table_fit_is_as_good_and_leaves_the_device,
    a_search_learns,
    *[an_image_fit_learns] * bool(find_spec("PIL")),
)
