"""What ``search.py`` compares the search with: two controls, and Optuna.

They use Corral's public names only, so a change inside the search leaves them as they are.
"""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from search_scoring import calibrate, mean_loss
from search_tasks import Pair, Task
from torch import Tensor, nn

import corral
from corral import Dropout, LabelSmoothing, Recipe, WeightDecay

ADAMW_RATES = (1e-3, 3e-3, 1e-2)
ADAMW_PATIENCE = 20
OPTUNA_EPOCHS = (5, 300)

Fitted = tuple[nn.Module, dict[str, Any]]
"""A model, and what was chosen for it."""

_EMA = corral.EMA(0.97)
_USUAL = Recipe(Dropout(0.25), WeightDecay(0.1), _EMA)
_FOR_GREY_IMAGES = Recipe(_USUAL, LabelSmoothing(0.1))
_FOR_VECTORS = Recipe(_USUAL, corral.InputNoise(0.1))
_FOR_TEXT = Recipe(
    corral.DropConnect(0.25, on="*weight_hh*"),
    Dropout(0.25),
    Dropout(0.1, on=nn.Embedding),
    LabelSmoothing(0.03),
    WeightDecay(0.03),
    _EMA,
)
# Weaker than the others, as the search weakens its first recipe where there is time for only 20 epochs.
_FOR_CIFAR = Recipe(
    corral.Mirror(0.5), corral.Shift(1.6), Dropout(0.18), LabelSmoothing(0.065), WeightDecay(0.049), _EMA
)
_WARP = corral.Affine(1.0, degrees=12.0, scale=0.2, shear=0.4, shift=0.08)

STARTING_RECIPES = {
    "mnist": (Recipe(_FOR_GREY_IMAGES, _WARP), 0.0056),
    "fashion": (Recipe(_FOR_GREY_IMAGES, corral.Mirror(0.5), corral.Shift(1.8)), 0.0056),
    "cifar": (_FOR_CIFAR, 0.0064),
    "text": (_FOR_TEXT, 0.0059),
    "table": (Recipe(_FOR_VECTORS, LabelSmoothing(0.03)), 0.008),
    "sparse": (Recipe(_FOR_VECTORS, LabelSmoothing(0.03)), 0.008),
    "underfit": (Recipe(_FOR_VECTORS, LabelSmoothing(0.03)), 0.008),
    "wrong_labels": (Recipe(_USUAL, corral.InputNoise(0.035), LabelSmoothing(0.03)), 0.008),
    "noisy_table": (_FOR_VECTORS, 0.008),
    "windows": (_FOR_VECTORS, 0.008),
}
"""The recipe and the learning rate that the search of commit 15762b4 starts from on each task."""


@dataclass(order=True)
class Checkpoint:
    """Weights, ordered by their validation loss after calibration."""

    loss: float
    temperature: float = field(compare=False)
    state: dict[str, Tensor] = field(compare=False)
    settings: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, model: nn.Module, valid: Pair, **settings: Any) -> "Checkpoint":
        return cls(*calibrate(predict(model, valid[0]), valid[1]), copy_state(model), settings)

    def restore(self, task: Task) -> Fitted:
        """A new model with these weights, and the temperature folded into its last layer."""
        model = task.make_model()
        model.load_state_dict(self.state)
        for weight in model.head.parameters():
            weight.detach().div_(self.temperature)
        return model, self.settings | {"temperature": self.temperature}


def copy_state(model: nn.Module) -> dict[str, Tensor]:
    return copy.deepcopy(model.state_dict())


@torch.no_grad()
def predict(model: nn.Module, x: Tensor) -> Tensor:
    model.eval()
    return torch.cat([model(batch) for batch in x.split(250)])


def hold_out(task: Task) -> tuple[Pair, Pair]:
    """Four fifths of the rows to train on, and a fifth to validate on."""
    x, y = task.train
    order = torch.arange(len(x)) if task.in_time_order else torch.randperm(len(x))
    train, valid = order.tensor_split([len(x) - len(x) // 5])
    return (x[train], y[train]), (x[valid], y[valid])


def fast_model(task: Task) -> nn.Module:
    return task.make_model().to(memory_format=torch.channels_last)


def recipe_epochs(
    task: Task, data: Pair, recipe: Recipe, lr: float, epochs: float, deadline: float = math.inf
) -> Iterator[nn.Module]:
    """Yield the model after each epoch. The schedule ends with ``epochs`` or at ``deadline``, if sooner."""
    model = fast_model(task)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    objective = corral.Objective(model, recipe, loss=task.loss)
    objective.attach(optimizer)
    x, y = data
    started = time.monotonic()

    def progress(epochs_done: float) -> float:
        return max(epochs_done / epochs, (time.monotonic() - started) / max(deadline - started, 1e-9))

    for epoch in itertools.count():
        model.train()
        batches = torch.randperm(len(x)).split(task.batch_size)
        for index, rows in enumerate(batches):
            if (done := progress(epoch + index / len(batches))) >= 1:
                break
            optimizer.param_groups[0]["lr"] = lr * corral.flat_then_linear(done)
            optimizer.zero_grad()
            objective(x[rows], y[rows]).backward()
            optimizer.step()
        with objective.averaged():
            yield model
        if progress(epoch + 1) >= 1:
            return


def last_state(models: Iterator[nn.Module]) -> dict[str, Tensor]:
    for model in models:
        state = copy_state(model)
    return state


def plain_adamw(task: Task, seconds: float) -> Fitted:
    """No Corral: torch's AdamW at three constant rates, each stopped early or when its share of time ends."""
    deadline = time.monotonic() + seconds
    (x, y), valid = hold_out(task)

    def train(lr: float, cutoff: float) -> Checkpoint:
        model = fast_model(task)
        optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
        best = Checkpoint.of(model, valid, lr=lr, epoch=0)
        for epoch in itertools.count(1):
            model.train()
            for rows in torch.randperm(len(x)).split(task.batch_size):
                optimizer.zero_grad()
                mean_loss(model(x[rows]), y[rows]).backward()
                optimizer.step()
                if time.monotonic() > cutoff:
                    break
            best = min(best, Checkpoint.of(model, valid, lr=lr, epoch=epoch))
            if epoch - best.settings["epoch"] >= ADAMW_PATIENCE or time.monotonic() > cutoff:
                break
        return best

    trials = []
    for index, lr in enumerate(ADAMW_RATES):
        share = (deadline - time.monotonic()) / (len(ADAMW_RATES) - index)
        trials.append(train(lr, time.monotonic() + share))
    return min(trials).restore(task)


def starting_recipe(task: Task, recipe: Recipe, lr: float, seconds: float) -> Fitted:
    """One schedule that fills the time, and its best state by validation."""
    deadline = time.monotonic() + seconds
    train, valid = hold_out(task)
    best, next_check = None, 1.0
    for epoch, model in enumerate(recipe_epochs(task, train, recipe, lr, math.inf, deadline), 1):
        # A small task runs a thousand epochs, and validating after each would take time from training.
        if epoch >= next_check or time.monotonic() >= deadline:
            latest = Checkpoint.of(model, valid, lr=lr, epoch=epoch)
            best = min(best or latest, latest)
            next_check = 1.05 * epoch
    best.settings["epochs"] = epoch
    return best.restore(task)


def optuna_search(task: Task, seconds: float, seed: int) -> Fitted:
    """TPE with median pruning over the search's space; then the best settings on all rows."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    deadline = time.monotonic() + seconds
    space = corral.propose_space(task.make_model, task.train, loss=task.loss)
    train, valid = hold_out(task)

    def settings(trial: Any) -> tuple[Recipe, float, int]:
        strengths = [
            trial.suggest_float(f"strength {index}", each.low, each.high, log=True)
            if trial.suggest_categorical(f"on {index}", [False, True])
            else None
            for index, each in enumerate(space.ranges)
        ]
        lr = trial.suggest_float("lr", 3e-4, 3e-2, log=True)
        return space.recipe(strengths), lr, trial.suggest_int("epochs", *OPTUNA_EPOCHS, log=True)

    def time_left(study: Any) -> float:
        """Less what retraining the best trial on all rows will take."""
        done = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        retraining = 1.3 * study.best_trial.duration.total_seconds() if done else seconds / 2
        return deadline - time.monotonic() - retraining

    def score(trial: Any) -> float:
        cutoff = time.monotonic() + min(time_left(trial.study), seconds / 4)
        for epoch, model in enumerate(recipe_epochs(task, train, *settings(trial), cutoff)):
            loss, temperature = calibrate(predict(model, valid[0]), valid[1])
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        trial.set_user_attr("temperature", temperature)
        return loss

    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=5)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    while not study.trials or time_left(study) > seconds / 100:
        study.optimize(score, n_trials=1)
    best = study.best_trial
    recipe, lr, epochs = settings(best)
    state = last_state(recipe_epochs(task, task.train, recipe, lr, epochs, deadline + seconds / 20))
    chosen = {"recipe": repr(recipe), "lr": lr, "epochs": epochs, "trials": len(study.trials)}
    return Checkpoint(best.value, best.user_attrs["temperature"], state, chosen).restore(task)
