"""Section 7.7: tasks that need the same feature share the cost of learning it, and others do harm."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import corral
from corral.guide.comparisons import Comparison, above, close
from corral.guide.drawing import BLUE, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import copies, fresh_seed, margin, predict
from corral.guide.experiments.problems import white_rows

ROWS = 50
FEATURES = 20
NOISE = 0.4
REPEATS = 16
COUNTS = (1, 2, 3, 4, 6)
TASKS = [f"task {number}" for number in range(max(COUNTS))]


def run(figure: Figure) -> Iterator[Comparison]:
    x, counts = white_rows(ROWS, FEATURES), torch.tensor(COUNTS)
    directions = F.normalize(torch.randn(2, len(COUNTS), REPEATS, len(TASKS), FEATURES).double(), dim=-1)
    directions[0] = directions[0, :, :, :1].clone()  # related tasks all depend on one direction
    present = (torch.arange(len(TASKS)) < counts[:, None])[:, None]
    clean = directions @ x.T
    errors = _fit(x, (clean + NOISE * torch.randn_like(clean)).where(present[..., None], torch.nan)) - clean
    related, unrelated = (errors.square().mean(-1) * present).sum(-1) / counts[:, None]
    predicted = NOISE**2 * (FEATURES + counts - 1) / (ROWS * counts)

    left, right = figure.subplots(1, 2)
    theory_and_measurement(left, counts, predicted, related.mean(1), BLUE, "related tasks")
    left.set(title="Related tasks split the cost of the trunk")
    right.plot(counts, unrelated.mean(1), "o-", color=ORANGE, label="unrelated tasks")
    right.set(title="Unrelated tasks fight over it")
    for axes in (left, right):
        axes.axhline(float(predicted[0]), color=GREY, ls="--", label="each task alone")
        axes.set(xlabel="tasks that share the trunk", ylabel="error a task, above the noise", ylim=(0, None))
    theory_legend(left, "lower left")
    right.legend()

    for index in (0, 1, 4):
        own = related[index]
        yield close("related", predicted[index], own.mean(), margin(own), tasks=COUNTS[index])
    yield above("unrelated", predicted[0], unrelated[1].mean(), tasks=COUNTS[1])


def _shared_trunk() -> nn.Module:
    """One shared feature, and a head of one weight for each task."""
    heads = {task: nn.Linear(1, 1, bias=False) for task in TASKS}
    return corral.MultiTask(nn.Linear(FEATURES, 1, bias=False), heads)


def _fit(x: Tensor, targets: Tensor) -> Tensor:
    """Fit one member to each ``[tasks, rows]`` of the targets, in which NaN marks an absent task."""
    members = targets.shape[:-2].numel()
    population = copies(_shared_trunk, members)
    by_task = targets.movedim(-2, 0).flatten(1)
    corral.train(
        population,
        (x.repeat(members, 1), dict(zip(TASKS, by_task, strict=True))),
        rows=list(torch.arange(members * ROWS).view(members, ROWS)),
        loss=dict.fromkeys(TASKS, "mse"),
        optimizer=torch.optim.SGD,
        lr=0.08,
        epochs=2,
        batch_size=ROWS,
        seed=fresh_seed(),
    )
    return torch.stack(list(predict(population, x).values()), 1).view(targets.shape)
