"""What ``fine_tuning.py`` compares the search with: a plain fine-tune, a tuned probe and Optuna.

None uses Corral. Each fits a temperature on validation rows, and its final model trains on every row.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from fine_tuning_tasks import Batch, Hyperparameters, Rows, Task
from search_scoring import IGNORED, calibrate, mean_loss
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

PROBE_CS = (0.001, 0.01, 0.1, 1, 10, 100, 1000)
WARM_UP = 0.1


@dataclass
class Fitted:
    """A function from a batch to its logits, what was chosen for it, and the temperature to apply."""

    logits: Callable[[Batch], Tensor]
    details: dict[str, Any]
    temperature: float = 1.0

    @classmethod
    def of(cls, model: nn.Module, temperature: float = 1.0, **details: Any) -> "Fitted":
        return cls(partial(forward, model.eval()), details, temperature)


def forward(model: nn.Module, batch: Batch) -> Tensor:
    output = model(**{name: values for name, values in batch.items() if name != "labels"})
    return getattr(output, "logits", output)


def targets(task: Task, batch: Batch) -> Tensor:
    """The labels, in line with the logits."""
    labels = batch["labels"]
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if task.causal else labels


def by_length(task: Task, rows: Rows) -> list[Rows]:
    """The rows of each batch, shortest first, so that a batch has little padding."""
    rows = sorted(rows, key=lambda row: len(row.get("input_ids", ())))
    return [rows[start : start + task.batch_size] for start in range(0, len(rows), task.batch_size)]


@torch.no_grad()
def predictions(task: Task, fitted: Fitted, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits and labels a batch at a time, as a vocabulary's would fill the memory."""
    for batch in map(task.collate, by_length(task, rows)):
        yield fitted.logits(batch) / fitted.temperature, targets(task, batch)


def shuffled(items: Sequence[Any]) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items))]


def fine_tune(task: Task, rows: Rows, settings: Hyperparameters) -> nn.Module:
    """AdamW with warm-up, linear decay and clipping."""
    model, groups = task.make_model().train(), {}
    for name, parameter in model.named_parameters():
        factor = next((each for start, each in task.rate_factors.items() if name.startswith(start)), 1)
        if factor == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            groups.setdefault(factor, {"params": [], "lr": factor * settings.lr})["params"].append(parameter)
    optimizer = torch.optim.AdamW(groups.values(), weight_decay=settings.weight_decay, fused=True)
    batches = [each for _ in range(settings.epochs) for each in shuffled(by_length(task, shuffled(rows)))]

    def rate_factor(step: int) -> float:
        progress = (step + 0.5) / len(batches)
        return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    for batch in map(task.collate, batches):
        if task.augment:
            batch = task.augment(batch)
        mean_loss(forward(model, batch), targets(task, batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def hold_out(task: Task) -> tuple[Rows, Rows]:
    """Four fifths of the rows to train on, and a fifth to validate on."""
    rows = shuffled(task.train)
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def validate(task: Task, train: Rows, valid: Rows, settings: Hyperparameters) -> tuple[float, float]:
    """The calibrated validation loss of a fine-tune, and its temperature."""
    batches = predictions(task, Fitted.of(fine_tune(task, train, settings)), valid)
    labelled = [(logits[labels != IGNORED], labels[labels != IGNORED]) for logits, labels in batches]
    return calibrate(*map(torch.cat, zip(*labelled, strict=True)))


@torch.no_grad()
def tuned_probe(task: Task, seed: int) -> Fitted:
    """Logistic regression on frozen features, with C and the temperature from four-fold cross-validation."""
    model = task.make_model().eval()
    batches = [task.collate(rows) for rows in by_length(task, task.train)]
    x = torch.cat([task.features(model, batch) for batch in batches])
    y = torch.cat([batch["labels"] for batch in batches])
    classes = forward(model, batches[0]).shape[-1]
    # Sentence embeddings come normalised, and an image network's features do not.
    standardise = "input_ids" not in batches[0]

    def fit(c: float, rows: Any) -> Any:
        scaler = StandardScaler(with_mean=standardise, with_std=standardise)
        return make_pipeline(scaler, LogisticRegression(C=c, max_iter=1000)).fit(x[rows].double(), y[rows])

    def logits(probe: Any, features: Tensor) -> Tensor:
        """A class that was not among the training rows ties with the least likely one that was."""
        known = torch.tensor(probe.predict_log_proba(features.double())).float()
        every = known.amin(1, keepdim=True).repeat(1, classes)
        every[:, probe.classes_] = known
        return every

    def cross_validate(c: float) -> tuple[float, float, float]:
        out_of_fold = torch.empty(len(x), classes)
        for train, valid in KFold(4, shuffle=True, random_state=seed).split(x):
            out_of_fold[valid] = logits(fit(c, train), x[valid])
        return *calibrate(out_of_fold, y), c

    _, temperature, c = min(map(cross_validate, PROBE_CS))
    probe = fit(c, slice(None))
    return Fitted(lambda batch: logits(probe, task.features(model, batch)), {"C": c}, temperature)


def optuna_search(task: Task, seconds: float, seed: int) -> Fitted:
    """TPE over the rate, the epochs and the decay, from the plain fine-tune; then the best on all rows."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    deadline = time.monotonic() + seconds
    train, valid = hold_out(task)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3))
    study.enqueue_trial(asdict(task.plain))
    most_epochs, epochs_run = 2 * task.plain.epochs, 0
    while most_epochs >= 1:
        trial = study.ask()
        settings = Hyperparameters(
            trial.suggest_float("lr", task.plain.lr / 5, task.plain.lr * 5, log=True),
            trial.suggest_int("epochs", 1, most_epochs),
            trial.suggest_float("weight_decay", 0.01, 10, log=True),
        )
        loss, temperature = validate(task, train, valid, settings)
        trial.set_user_attr("temperature", temperature)
        study.tell(trial, loss)
        # The next trial must leave time to retrain the winner, whether that is the best so far or itself.
        epochs_run += settings.epochs
        left = deadline - time.monotonic()
        epochs_left, growth = epochs_run * left / (seconds - left), len(task.train) / len(train)
        affordable = min(epochs_left - growth * study.best_params["epochs"], epochs_left / (1 + growth))
        most_epochs = min(most_epochs, int(affordable))
    best = study.best_trial
    model = fine_tune(task, task.train, Hyperparameters(**best.params))
    return Fitted.of(model, best.user_attrs["temperature"], **best.params, trials=len(study.trials))
