"""A part acts exactly once, or is refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import corral
from corral.core.checks import DeferredCheck
from corral.training import hardware
from tests.regularizers.catalogue import attached, final_state, take_steps, trained
from tests.regularizers.oracles import classes, mlp

AT_STEPS = corral.Recipe(corral.WeightDecay(0.5), corral.L1(0.05), corral.EMA(0.5))


def test_a_step_after_only_eval_mode_calls_is_refused_before_it_changes_anything():
    model, (x, y) = mlp().eval(), classes()
    start = copy.deepcopy(model.state_dict())
    objective, optimizer = attached(model, corral.Recipe(AT_STEPS, corral.Dropout(0.2)))
    for step in (
        lambda: take_steps(objective, optimizer, x, y),
        lambda: optimizer.step(lambda: objective(x, y)),
    ):
        with pytest.raises(corral.CorralError, match=r"model\.train\(\)"):
            step()
    assert not model.training
    assert_close(model.state_dict(), start, rtol=0, atol=0)
    for _ in range(2):  # evaluating between a training call and its step is fine
        objective.train()(x, y).backward()
        objective.eval()(x, y)
        optimizer.step()
    assert objective.steps == 2


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    """Like timm's Lookahead, it never calls ``Optimizer.__init__``."""

    def __init__(self, parameters, lr):
        parameters = list(parameters)
        self.inner = [torch.optim.SGD(half, lr) for half in (parameters[:2], parameters[2:])]
        self.param_groups = [group for each in self.inner for group in each.param_groups]

    def zero_grad(self):
        for each in self.inner:
            each.zero_grad()

    def step(self):
        for each in self.inner:
            each.step()


@pytest.mark.parametrize("optimizer", [Subclass, Wrapper])
def test_a_subclass_or_a_wrapper_steps_as_the_plain_optimizer_does(optimizer):
    model, (x, y) = mlp(), classes()
    expected = trained(copy.deepcopy(model), AT_STEPS, x, y)
    objective, stepper = attached(model, AT_STEPS, optimizer=optimizer)
    take_steps(objective, stepper, x, y)
    assert objective.steps == 3
    assert_close(final_state(objective), expected)


def test_a_step_that_raised_does_not_silence_the_next():
    objective, optimizer = attached(mlp(), AT_STEPS, optimizer=Subclass)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    take_steps(objective, optimizer, *classes())
    assert objective.steps == 3


def test_lbfgs_decays_once_however_often_it_calls_the_closure():
    model, (x, y) = nn.ModuleDict({"used": mlp(), "idle": nn.Linear(2, 2)}), classes()
    model.forward = lambda x: model.used(x) + 0 * model.idle.weight.sum()
    start = model.idle.weight.detach().clone()
    objective, optimizer = attached(model, corral.WeightDecay(1.0), optimizer=torch.optim.LBFGS)

    def closure():
        optimizer.zero_grad()
        (loss := objective(x, y)).backward()
        return loss

    optimizer.step(closure)
    assert objective.steps == 1 < optimizer.state_dict()["state"][0]["func_evals"]
    assert_close(model.idle.weight, 0.9 * start)


def test_decay_without_a_learning_rate_is_refused():
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    optimizer.param_groups[0]["lr"] = None
    with pytest.raises(corral.CorralError, match="lr=None"):
        corral.Objective(model, corral.WeightDecay(0.1)).attach(optimizer)


@pytest.mark.parametrize("recipe", [None, corral.Dropout(0.1)])
def test_a_softmax_under_cross_entropy_is_refused_at_the_first_call(recipe):
    with pytest.raises(corral.CorralError, match="softmax"):
        corral.Objective(nn.Sequential(mlp(), nn.Softmax(1)), recipe)(*classes())
    assert corral.Objective(nn.Sequential(mlp(), nn.LogSoftmax(1)), recipe)(*classes()) > 0


@pytest.mark.parametrize("weight", [torch.linspace(-1, 1, 8), torch.full((8,), torch.nan), [1.0] * 8])
def test_what_cannot_be_weights_is_refused(weight):
    with pytest.raises(corral.CorralError, match="weight must be"):
        corral.Objective(mlp())(*classes(), weight=weight)


@pytest.mark.parametrize(
    "foreign", [lambda x: torch.from_numpy(np.array(x.tolist())), torch.Tensor.share_memory_]
)
def test_a_term_reads_a_view_of_memory_that_torch_does_not_own(foreign):
    model, (x, y) = nn.Sequential(nn.Flatten(), mlp()), classes()
    part = corral.SparseActivations(0.1, on="0")
    assert corral.Objective(model, part)(foreign(x.clone()), y) == corral.Objective(model, part)(x, y)


def test_frozen_weights_are_in_no_anchor_and_no_average():
    model = mlp()
    model[0].requires_grad_(False)
    objective = corral.Objective(model, corral.Recipe(corral.L2(0.1, anchor="initial"), corral.EMA(0.9)))
    assert sum(map(torch.numel, objective.buffers())) == 2 * model[2].weight.numel() + model[2].bias.numel()


class OnDevice(torch.Tensor):
    """Says that it is not on the CPU."""

    is_cpu = False


def test_a_check_on_a_device_is_read_rarely_but_forgets_nothing():
    check = DeferredCheck()
    failures = [check.failed(torch.tensor(use not in (5, 70)).as_subclass(OnDevice)) for use in range(1, 200)]
    assert [use for use, failed in enumerate(failures, 1) if failed] == [8, 128]


@pytest.mark.parametrize("bad", [0.5, 3.0])
def test_a_bad_label_on_a_device_gives_nan_until_it_is_reported(bad):
    objective, (x, y) = corral.Objective(mlp()), classes()
    y, wrong = (each.as_subclass(OnDevice) for each in (y, y.double().index_fill(0, torch.tensor(0), bad)))
    assert [bool(objective(x, each).isnan()) for each in (y, y, wrong)] == [False, False, True]
    with pytest.raises(corral.CorralError, match="whole numbers from 0 to 2"):
        objective(x, y)


def test_a_loss_module_and_a_tied_model_follow_the_objective_to_its_device():
    loss = nn.CrossEntropyLoss(torch.ones(3), reduction="none")
    objective = corral.Objective(mlp(), corral.Tie(0.1, to=mlp()), loss).to("meta")
    assert objective(*(each.to("meta") for each in classes())).is_meta
    assert loss.weight.is_meta


def test_auto_passes_over_a_card_on_which_nothing_runs(monkeypatch):
    def no_kernel(device):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "_run_on", no_kernel)
    with pytest.warns(corral.CorralWarning, match="no kernel image"):
        assert hardware.choose_device("auto").type == "cpu"
