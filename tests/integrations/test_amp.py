import copy

import pytest
import torch
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import attached, everything, final_state, problem, take_steps


def scaled_step(objective, optimizer, scaler, x, y, autocast=False):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = objective(x, y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def start(fused, recipe=None):
    model, x, y = problem("mlp", dtype=torch.float32)
    return (
        *attached(model, recipe or everything("mlp"), optimizer=torch.optim.Adam, lr=0.01, fused=fused),
        x,
        y,
    )


@pytest.mark.parametrize("fused", [False, True])
def test_scaled_steps_equal_unscaled_ones(fused):
    (scaled, optimizer, x, y), (plain, *rest) = start(fused), start(fused)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(3):
        scaled_step(scaled, optimizer, scaler, x, y)
    take_steps(plain, *rest)
    assert_close(scaled.state_dict(), plain.state_dict())


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_under_float16_changes_no_weight_average_or_count(fused):
    objective, optimizer, x, y = start(fused)
    scaled_step(objective, optimizer, torch.amp.GradScaler("cpu", 8.0), x, y, autocast=True)
    before = copy.deepcopy(objective.state_dict())
    scaled_step(objective, optimizer, torch.amp.GradScaler("cpu", 2.0**40), x, y, autocast=True)
    before["_extra_state"][1] += 1  # the call still counts, so that the next draws other masks
    assert_close(objective.state_dict(), before, rtol=0, atol=0)
    assert objective.steps == 1


@pytest.mark.parametrize(
    "part", [corral.SharpnessAware(0.1), corral.FGSM(0.1), corral.PGD(0.1, steps=2)], ids=repr
)
def test_an_overflow_in_an_inner_gradient_skips_the_step(part):
    model = torch.nn.Linear(2, 1)
    objective, optimizer = attached(model, part, "mse")
    x, y = torch.ones(1, 2), torch.tensor([500.0])
    scaled_step(objective, optimizer, torch.amp.GradScaler("cpu", 1.0), x, y, autocast=True)
    assert objective.steps == 0


def test_swapping_in_the_average_takes_effect_inside_one_autocast_block():
    objective, optimizer, x, y = start(False, corral.EMA(0.9))
    take_steps(objective, optimizer, x, y, 10)
    twin = copy.deepcopy(objective.model)
    twin.load_state_dict(final_state(objective))
    with torch.autocast("cpu", torch.bfloat16):
        live = objective.model(x)
        with objective.averaged() as model:
            assert torch.equal(model(x), twin(x))
            assert not torch.equal(model(x), live)
        assert torch.equal(model(x), live)
