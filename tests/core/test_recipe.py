import json

import numpy as np
import pytest
import torch
from torch import nn

import corral
from tests.regularizers.oracles import mlp


def test_parts_run_by_kind_then_rank_and_only_twins_keep_list_order():
    parts = [corral.Mixup(1), corral.InputNoise(1), corral.Dropout(0.2), corral.Dropout(0.1), corral.L2(1)]
    parts += [corral.WeightDecay(1), corral.L1(1), corral.MaxNorm(1), corral.EMA(0.5)]
    assert list(corral.Recipe(*parts[4:][::-1], *parts[2:4], *parts[1::-1])) == parts


def test_stack_and_member_are_inverses_even_with_tensor_fields():
    def attack(radius):
        return corral.PGD(radius, scale=torch.tensor([1.0, 2.0]))

    recipes = [
        corral.Recipe(attack(0.1), corral.Dropout(0.1), corral.Dropout(0.2)),
        corral.Recipe(attack(0.2), corral.MaxNorm(2.0), corral.Dropout(0.3, on=nn.ReLU)),
    ]
    stacked = corral.Recipe.stack(recipes)
    assert attack([0.1, 0.2]) in list(stacked)
    assert [stacked.member(k) for k in range(2)] == recipes
    assert attack(0.1) != corral.PGD(0.1, scale=torch.tensor([1.0, 3.0])) != corral.PGD(0.1)
    assert len({attack(0.1), attack(0.1)}) == 1


def test_json_holds_schedules_infinities_numpy_values_and_modules_by_name():
    model = mlp()
    recipe = corral.Recipe(
        corral.Dropout(corral.CosineSchedule(0.0, 0.5, 10, delay=2), on=(nn.Tanh, model[0])),
        corral.MaxNorm([1.0, float("inf")]),
        corral.PGD(np.float32(0.5), steps=np.int64(2), bounds=(np.zeros(2), 1)),
        corral.Tie(1.0, on="0", to=model[2]),
    )
    restored = corral.Recipe.from_json(recipe.to_json(model))
    assert restored == recipe.named_in(model) == eval(repr(restored))
    with pytest.raises(corral.CorralError, match=r"to_json\(model\)"):
        recipe.to_json()
    with pytest.raises(corral.CorralError, match="PGD"):
        corral.Recipe(corral.PGD(0.1, scale=torch.ones(2))).to_json()


@pytest.mark.parametrize("text", ["[", "[1]", json.dumps([{"class": "json.JSONDecoder", "arguments": {}}])])
def test_json_that_is_not_a_recipe_is_refused(text):
    with pytest.raises(corral.CorralError):
        corral.Recipe.from_json(text)


def test_schedules_hold_move_and_stay():
    steps = [0, 2, 3, 4, 6, 99]
    assert list(map(corral.LinearSchedule(1, 3, steps=4, delay=2), steps)) == [1, 1, 1.5, 2, 3, 3]
    cosine = corral.CosineSchedule(1, 3, steps=4, delay=2)
    assert list(map(cosine, steps)) == pytest.approx([1, 1, 2 - 0.5**0.5, 2, 3, 3])


@pytest.mark.parametrize(
    "build",
    [
        lambda: corral.Recipe(corral.Dropout),
        lambda: corral.Recipe(nn.Dropout(0.1)),
        lambda: corral.Recipe(corral.EMA(0.9), corral.SWA(10)),
        lambda: corral.Recipe.stack([corral.Recipe(corral.L2([1, 2]))]),
        lambda: corral.Dropout(1.0),
        lambda: corral.Dropout(0.1, shared="channel"),
        lambda: corral.Dropout(corral.LinearSchedule(0, 1, 5)),
        lambda: corral.LinearSchedule(0, 1, steps=0),
        lambda: corral.LabelNoise(0.1, [[0.5, 0.1], [0.5, 0.9]]),
        lambda: corral.EMA(0.9, buffers="copy"),
        lambda: corral.L2(0.1, anchor="pretrained"),
        lambda: corral.TangentProp(0.1, tangents="rotate"),
        lambda: corral.Tie(0.1),
    ],
)
def test_bad_descriptions_are_refused(build):
    with pytest.raises(corral.CorralError):
        build()
