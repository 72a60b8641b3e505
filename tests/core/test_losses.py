import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.oracles import classes, gradients, mlp


class Scale(nn.Module):
    """Returns its input, so that a test chooses the output."""

    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.factor


def loss_of(loss, output, y, **settings):
    return corral.Objective(Scale(), loss=loss)(output, y, **settings)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 3), 1), ((6, 3, 4, 5), 1), ((6, 4, 3), 2), ((20, 3), 1), ((6, 20, 3), 2)]
)
def test_cross_entropy_finds_the_class_axis_and_matches_torch(shape, axis, weighted):
    output, settings = torch.randn(shape), {"weight": torch.full(shape[:1], 2.0)} if weighted else {}
    hard, soft = torch.randint_like(output.select(axis, 0), 3).long(), torch.rand(shape).softmax(axis)
    hard[0] = -100
    logits = output.movedim(axis, 1)
    assert_close(loss_of("cross_entropy", output, hard, **settings), F.cross_entropy(logits, hard))
    expected = F.cross_entropy(logits, soft.movedim(axis, 1))
    assert_close(loss_of("cross_entropy", output, soft, **settings), expected)


def test_an_ambiguous_class_axis_is_refused_until_given():
    output, y = torch.randn(2, 3, 3), torch.randint(3, (2, 3))
    with pytest.raises(corral.CorralError, match="class_axis"):
        loss_of("cross_entropy", output, y)
    assert_close(loss_of(corral.CrossEntropy(class_axis=-1), output, y), F.cross_entropy(output.mT, y))


@pytest.mark.parametrize(
    ("loss", "plain", "missing"),
    [
        ("mse", F.mse_loss, math.nan),
        ("binary_cross_entropy", F.binary_cross_entropy_with_logits, math.nan),
        ("binary_cross_entropy", F.binary_cross_entropy_with_logits, -100),
        (nn.L1Loss(reduction="none"), F.l1_loss, math.nan),
    ],
)
def test_missing_targets_reach_neither_the_loss_nor_the_gradient(loss, plain, missing):
    model, x, y = mlp(), torch.randn(8, 4), torch.rand(8, 3)
    present = torch.rand(8, 3) < 0.6
    found = corral.Objective(model, loss=loss)(x, y.where(present, missing))
    expected = plain(model(x)[present], y[present])
    assert_close((found, gradients(found, model)), (expected, gradients(expected, model)))


def test_a_column_of_outputs_is_never_broadcast_against_a_row_of_targets():
    output, y = torch.randn(5, 1), torch.randn(5)
    assert_close(loss_of("mse", output, y), F.mse_loss(output[:, 0], y))


def test_a_weight_counts_as_repeating_the_example():
    (output, y), counts = classes(4, 3), torch.tensor([0, 1, 2, 3])
    expected = F.cross_entropy(output.repeat_interleave(counts, 0), y.repeat_interleave(counts))
    assert_close(loss_of("cross_entropy", output, y, weight=counts), expected)


def test_a_diverged_output_is_not_mistaken_for_a_missing_target():
    assert loss_of("cross_entropy", torch.full((2, 3), math.nan), torch.zeros(2).long()).isnan()
    assert loss_of("cross_entropy", torch.ones(2, 3), torch.full((2,), -100)) == 0


def test_each_task_is_averaged_over_its_own_labels():
    class Heads(Scale):
        def forward(self, x):
            return {"kind": super().forward(x), "size": x[:, 0]}

    (x, kind), size = classes(6, 3), torch.tensor([1, 2, *[math.nan] * 4])
    recipe = corral.Recipe(corral.LabelSmoothing(0.1))
    objective = corral.Objective(Heads(), recipe, {"kind": "cross_entropy", "size": "mse"})
    total = objective(x, {"kind": kind, "size": size})
    expected = {"kind": F.cross_entropy(x, kind, label_smoothing=0.1), "size": F.mse_loss(x[:2, 0], size[:2])}
    assert_close((total, objective.task_losses), (sum(expected.values()), expected))


def test_a_lone_task_needs_no_name_on_the_output():
    output, y = classes(6, 3)
    assert_close(loss_of({"kind": "cross_entropy"}, output, {"kind": y}), F.cross_entropy(output, y))


@pytest.mark.parametrize(
    ("loss", "y", "settings", "message"),
    [
        ("cross_entropy", torch.tensor([0, 3]), {}, "from 0 to 2"),
        ("cross_entropy", torch.tensor([0.5, 1.0]), {}, "fractions"),
        ("cross_entropy", [0, 1], {}, "must be a tensor"),
        ("cross_entropy", torch.tensor([0, 1]), {"weight": torch.ones(3)}, "class_weights"),
        ("mse", torch.ones(2), {}, "Reshape"),
        ("mae", torch.ones(2, 3), {}, "must be one of"),
        (F.mse_loss, torch.ones(2, 3).double(), {}, "reduction='none'"),
        ({"a": "mse", "b": "mse"}, {}, {}, "must be a dict with 'a'"),
    ],
)
def test_bad_losses_and_targets_are_refused(loss, y, settings, message):
    with pytest.raises(corral.CorralError, match=message):
        loss_of(loss, torch.ones(2, 3), y, **settings)
