import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import attached, final_state, problem, take_steps, trained

RAMP = corral.LinearSchedule(0.1, 0.5, steps=8)
DETERMINISTIC = corral.Recipe(
    corral.TopK(5),
    corral.SparseActivations(RAMP),
    corral.LabelSmoothing(RAMP),
    corral.WeightDecay(RAMP),
    corral.EMA(0.5),
)
NOISY = corral.Recipe(corral.Dropout(RAMP), corral.Mixup(1.0), corral.WeightNoise(0.01), corral.RDrop(0.1))
GRADIENTS = corral.Recipe(corral.FGSM(0.1), corral.SharpnessAware(0.1))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(what, recipe, backend, seed=0, **options):
    model, x, y = problem("mlp")
    if what == "model":
        model = torch.compile(model, backend=backend, **options)
    objective, optimizer = attached(model, recipe, seed=seed)
    return (
        objective,
        torch.compile(objective, backend=backend) if what == "objective" else objective,
        optimizer,
        x,
        y,
    )


def assert_equals_eager(objective, recipe, steps):
    model, x, y = problem("mlp")
    assert_close(list(final_state(objective).values()), list(trained(model, recipe, x, y, steps).values()))


@pytest.mark.parametrize("recipe", [DETERMINISTIC, NOISY, GRADIENTS], ids=["plain", "noisy", "gradients"])
@pytest.mark.parametrize("what", ["model", "objective"])
def test_compiled_equals_eager_and_stops_compiling(what, recipe):
    counter = CompileCounterWithBackend("aot_eager")
    objective, *loop = compiled(what, recipe, counter)
    take_steps(*loop, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        take_steps(*loop, 5)
    assert counter.frame_count > 0
    assert_equals_eager(objective, recipe, 8)


@pytest.mark.parametrize(("what", "backend"), [("model", "aot_eager"), ("objective", "inductor")])
def test_unseeded_dropout_stays_within_one_graph_with_fresh_masks(what, backend):
    counter = CompileCounterWithBackend(backend)
    objective, call, optimizer, x, y = compiled(
        what, corral.Dropout(RAMP), counter, seed=None, fullgraph=True
    )
    take_steps(call, optimizer, x, y, 5)
    assert call(x, y) != call(x, y)
    assert counter.frame_count == 1
    objective.eval()
    assert call(x, y) == call(x, y)


@pytest.mark.parametrize("what", ["model", "objective"])
def test_second_order_terms_run_uncompiled_and_say_so(what):
    def run():
        objective, *loop = compiled(what, recipe, "aot_eager")
        take_steps(*loop)
        return objective

    recipe = corral.Recipe(corral.JacobianPenalty(0.1), corral.VAT(0.1))
    with pytest.warns(UserWarning, match="uncompiled"):
        objective = run()
    assert_equals_eager(objective, recipe, 3)


def test_a_graph_from_before_the_hooks_is_never_used_silently():
    model, x, y = problem("mlp")
    model = torch.compile(model, backend="eager")
    model(x)
    objective = corral.Objective(model, corral.Dropout(0.5))
    objective(x, y)
    with pytest.raises(corral.CorralError, match=r"torch\.compiler\.reset"):
        objective(x, y)
    torch.compiler.reset()
    assert objective(x, y) != objective(x, y)


def test_a_transposed_share_compiles():
    model, x = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 5)), torch.randn(4, 5)
    corral.share(model, "0", "1", transposed=True)
    fast = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        model[0].weight.data.normal_()
        assert_close(
            *(torch.autograd.grad(each(x).square().sum(), model[0].weight) for each in (fast, model))
        )


def test_monte_carlo_works_on_a_model_that_was_compiled_without_dropout():
    model, x, _ = problem("mlp")
    model = torch.compile(model, backend="eager")
    model(x)
    assert (corral.monte_carlo(model, x, recipe=corral.Dropout(0.5)).spread > 0).all()
