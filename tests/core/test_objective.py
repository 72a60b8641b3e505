import copy
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import attached, everything, final_state, problem, take_steps, trained
from tests.regularizers.oracles import classes, mlp

AT_STEPS = corral.Recipe(corral.WeightDecay(0.5), corral.L1(0.05), corral.MaxNorm(0.6), corral.EMA(0.5))


@dataclass(frozen=True)
class LearnedScale(corral.LossTerm):
    """A term with a parameter of its own, which should settle at the log of the data loss."""

    def initial_state(self, weights, members):
        return nn.ParameterDict({"log": nn.Parameter(torch.zeros(members))})

    def term(self, view, strength):
        return strength * (view.task_losses[""].detach() / view.state.log.exp() + view.state.log)


def test_the_last_calls_values_are_kept_detached():
    model, (x, y) = mlp(), classes()
    objective = corral.Objective(model, corral.L2(0.1))
    assert (objective.output, objective.terms) == (None, {})
    for mode in (True, False):
        objective.train(mode)(x, y).div_(4)
        assert_close((objective.output, objective.data_loss), (model(x), F.cross_entropy(model(x), y)))
        assert not objective.output.requires_grad
        assert not objective.data_loss.requires_grad


def test_schedules_tick_with_steps_not_calls():
    model, (x, y), seen = mlp(), classes(), []
    objective, optimizer = attached(model, corral.L2(lambda step: 2.0 * step, on="0"), lr=0.0)
    for _ in range(3):
        for _ in range(2):
            objective(x, y).backward()
            seen.append(objective.terms["L2"].item() / model[0].weight.square().sum().item())
        optimizer.step()
    assert seen == pytest.approx([0, 0, 1, 1, 2, 2])


def test_four_micro_batches_equal_one_batch():
    model, (x, y) = mlp(), classes(12)
    terms = corral.L2(0.1), corral.SparseActivations(0.1), corral.FGSM(0.1), corral.GradientPenalty(0.1)
    recipe = corral.Recipe(AT_STEPS, corral.LabelSmoothing(corral.LinearSchedule(0, 0.3, 3)), *terms)
    whole = trained(copy.deepcopy(model), recipe, x, y)
    objective, optimizer = attached(model, recipe)
    for _ in range(3):
        optimizer.zero_grad()
        for batch in zip(x.chunk(4), y.chunk(4), strict=True):
            (objective(*batch) / 4).backward()
        optimizer.step()
    assert_close(final_state(objective), whole)


def test_two_optimizers_or_a_closure_make_the_same_steps_as_one():
    model, (x, y) = mlp(), classes()
    recipe = corral.Recipe(AT_STEPS, corral.L1(corral.LinearSchedule(0, 0.3, 3)))
    expected = trained(copy.deepcopy(model), recipe, x, y)
    closed, optimizer = attached(copy.deepcopy(model), recipe)
    split = corral.Objective(model, recipe)
    halves = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model[0], model[2])]
    for half in halves:
        split.attach(half)
    for _ in range(3):
        closed.zero_grad(), split.zero_grad()
        optimizer.step(lambda: closed(x, y).backward())
        split(x, y).backward()
        for half in halves:
            half.step()
    assert_close([final_state(closed), final_state(split)], [expected, expected])
    take_steps(split, halves[0], x, y, 2)
    split(x, y)
    assert split.steps == 5


def test_step_parts_act_even_if_the_loss_is_computed_elsewhere():
    model, (x, y) = mlp(), classes()
    expected = trained(copy.deepcopy(model), AT_STEPS, x, y)
    objective, optimizer = attached(model, AT_STEPS)
    take_steps(lambda x, y: F.cross_entropy(model(x), y), optimizer, x, y)
    assert_close(final_state(objective), expected)


def test_a_layer_unfrozen_and_added_to_the_optimizer_later_is_covered():
    model, (x, y) = mlp(), classes()
    model[0].requires_grad_(False)
    objective, optimizer = corral.Objective(model, AT_STEPS), torch.optim.SGD(model[2].parameters(), 0.1)
    objective.attach(optimizer)
    start = model[0].weight.clone()
    take_steps(objective, optimizer, x, y)
    assert torch.equal(model[0].weight, start)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    expected = copy.deepcopy(model)
    trained(expected, AT_STEPS, x, y)
    take_steps(objective, optimizer, x, y)
    assert_close(model.state_dict(), expected.state_dict())
    assert not torch.equal(final_state(objective)["0.weight"], model[0].weight)


def test_a_parts_own_parameters_join_the_optimizer_undecayed():
    model, (x, y) = mlp(), classes()
    objective, optimizer = attached(model, LearnedScale(1.0), lr=0.5, weight_decay=1.0)
    take_steps(objective, optimizer, x, y, 100)
    assert_close(objective.state["LearnedScale"].log[0], objective.data_loss.log())
    torch.optim.lr_scheduler.StepLR(scheduled := torch.optim.SGD(model.parameters()), 1)
    with pytest.raises(corral.CorralError, match=r"objective\.parameters"):
        corral.Objective(model, LearnedScale(1.0)).attach(scheduled)


@pytest.mark.parametrize("whole", [False, True])
def test_state_follows_the_model_but_never_narrows(whole):
    model, (x, y) = mlp(), classes()
    objective, optimizer = attached(model, corral.Recipe(corral.L2(0.1, anchor="initial"), corral.EMA(0.9)))
    take_steps(objective, optimizer, x, y)
    (objective if whole else model).bfloat16()
    take_steps(objective, optimizer, x.bfloat16(), y)
    assert {values.dtype for values in objective.buffers()} == {torch.float32}


@pytest.mark.skipif(
    torch.__version__ < "2.12", reason="torch 2.11 cannot draw from a Beta on the meta device"
)
def test_no_part_reads_a_value_off_the_cpu():
    """The meta device holds no values, so it fails wherever an accelerator would have to synchronise."""
    for name in ("mlp", "cnn"):
        model, x, y = problem(name)
        objective = corral.Objective(model, everything(name))
        objective(x, y)
        model.to("meta")
        objective.attach(optimizer := torch.optim.Adam(model.parameters()))
        take_steps(objective, optimizer, x.to("meta"), y.to("meta"), 1)
        assert all(values.is_meta for values in objective.buffers())


def test_seeded_objectives_in_threads_equal_the_same_in_turn():
    def run(seed):
        model, x, y = copy.deepcopy(start)
        return trained(model, everything("mlp"), x, y, steps=2, seed=seed)

    start = problem("mlp")
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, range(3)))
    assert_close(together, list(map(run, range(3))), rtol=0, atol=0)


def test_a_pickled_objective_carries_on_exactly_once_attached():
    model, (x, y) = mlp(), classes()
    objective, optimizer = attached(model, corral.Recipe(AT_STEPS, corral.Dropout(0.5)))
    take_steps(objective, optimizer, x, y)
    torch.save((objective, optimizer), file := io.BytesIO())
    twin, its_optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twin.attach(its_optimizer)
    take_steps(objective, optimizer, x, y), take_steps(twin, its_optimizer, x, y)
    assert_close(twin.state_dict(), objective.state_dict(), rtol=0, atol=0)


def test_what_would_do_nothing_or_act_twice_warns():
    model, (x, y) = mlp(), classes()
    objective = corral.Objective(model, AT_STEPS)
    for _ in range(99):
        objective(x, y)
    with pytest.warns(UserWarning, match="attach"):
        objective(x, y)
    with pytest.warns(UserWarning, match="attach"):
        final_state(objective)
    with pytest.warns(UserWarning, match="weight_decay=0"):
        objective.attach(torch.optim.AdamW(model.parameters()))
    _, optimizer = attached(model, AT_STEPS)
    with pytest.warns(UserWarning, match="Another objective"):
        corral.Objective(model, AT_STEPS).attach(optimizer)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: corral.Objective(nn.ReLU()), "with parameters"),
        (lambda: corral.Objective(nn.LazyLinear(3)), "Run one batch"),
        (lambda: corral.Objective(nn.DataParallel(mlp())), "around the objective"),
        (lambda: corral.Objective(nn.Linear(4, 3), corral.Dropout(0.1)), "has none"),
        (lambda: corral.Objective(mlp(), corral.Dropout([0.1, 0.2])), "2 strengths for 1"),
        (lambda: corral.Objective(mlp(), seed=[1, 2]), "one seed"),
        (lambda: corral.Objective(mlp(), corral.L2(0.1, anchor=nn.Linear(4, 3))), "The anchor needs"),
        (lambda: corral.Objective(mlp()).attach(torch.optim.SGD(mlp().parameters())), "holds none"),
        (lambda: attached(mlp(), corral.L1(0.1), optimizer=torch.optim.Adamax), "proximal=False"),
        (lambda: corral.Objective(mlp(), corral.Dropout(lambda step: 2))(*classes()), "strength"),
        (lambda: corral.Objective(mlp(), corral.L2(0.1))(*classes(), unlabelled=torch.ones(2, 4)), "VAT"),
    ],
)
def test_what_cannot_work_is_refused(act, message):
    with pytest.raises(corral.CorralError, match=message):
        act()


def test_unlabelled_rows_are_accepted_by_a_part_that_is_switched_off():
    model, (x, y) = mlp(), classes()
    assert corral.Objective(model, corral.VAT(0.0))(x, y, unlabelled=x) == F.cross_entropy(model(x), y)


def test_an_update_on_weights_that_no_optimizer_moves_warns():
    objective = corral.Objective(model := mlp(), corral.WeightDecay(0.1, on="0"))
    objective.attach(optimizer := torch.optim.SGD(model[2].parameters()))
    with pytest.warns(UserWarning, match="did nothing"):
        take_steps(objective, optimizer, *classes())
