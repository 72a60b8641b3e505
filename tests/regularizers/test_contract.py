"""What holds for every regularizer."""

import copy
import io
import math
import pickle
import random
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import corral
from corral.core.network import call
from corral.core.trees import map_tensors, stack, tensors
from tests.regularizers.catalogue import (
    CATALOGUE,
    PARTS_FOR,
    attached,
    company,
    everything,
    final_state,
    home,
    label,
    problem,
    take_steps,
    trained,
)

each_part = pytest.mark.parametrize("part", CATALOGUE, ids=label)
each_problem = pytest.mark.parametrize("name", PARTS_FOR)


@cache
def baseline(name, recipe):
    model, x, y = problem(name)
    return trained(model, recipe, x, y)


def distance(first, second):
    return max((first[name] - second[name]).abs().max() for name in first)


def test_the_catalogue_lists_every_public_regularizer():
    public = [getattr(corral, name) for name in corral.regularizers.__all__]
    assert {each for each in public if isinstance(each, type)} == set(map(type, CATALOGUE))


@each_part
def test_the_off_strength_changes_nothing(part):
    model, x, y = problem(home(part))
    state = trained(model, corral.Recipe(part.at(part.off), company(part)), x, y)
    assert_close(state, baseline(home(part), company(part)), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "part"), [(n, p) for n, ps in PARTS_FOR.items() for p in ps], ids=label)
def test_an_active_strength_changes_the_weights_and_gradients_stay_finite(name, part):
    model, x, y = problem(name)
    before = copy.deepcopy((x, y))
    state = trained(model, corral.Recipe(part, company(part)), x, y)
    assert distance(state, baseline(name, company(part))) > 1e-6
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert_close((x, y), before, rtol=0, atol=0)
    if name == "cnn":
        assert model.body[1].num_batches_tracked == 3


@each_part
def test_each_member_equals_a_lone_run_even_beside_one_that_is_off_and_one_that_diverged(part):
    name, strengths = (
        home(part),
        [part.strength, part.off, part.strength / 2 + 0.5 * (part.off > 0), part.strength],
    )
    models, xs, ys = zip(*(problem(name, seed) for seed in range(4)), strict=True)
    with torch.no_grad():
        models[3].left.weight.fill_(math.nan)
    population = corral.Stack(models)
    together = trained(population, corral.Recipe(part.at(strengths), company(part)), stack(xs), stack(ys))
    for k in range(3):
        recipe = corral.Recipe(part.at(strengths[k]), company(part))
        alone = trained(models[k], recipe, xs[k], ys[k], seed=k)
        assert_close({key: together[f"template.{key}"][k] for key in alone}, alone, rtol=1e-7, atol=1e-9)


@each_part
def test_eval_mode_is_the_bare_model_and_draws_nothing(part):
    model, x, y = problem(home(part))
    objective, state = corral.Objective(model, part).eval(), torch.get_rng_state()
    loss, logits = objective(x, y), next(tensors(call(model, x)))
    assert_close(loss, nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten()))
    assert objective.terms == {}
    assert torch.equal(state, torch.get_rng_state())


@each_part
def test_bfloat16_autocast_gives_every_weight_a_finite_gradient(part):
    model, x, y = problem(home(part), dtype=torch.float32)
    objective = corral.Objective(model, corral.Recipe(part, company(part)))
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective(x, y)
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())


@each_part
def test_a_model_held_in_bfloat16_trains(part):
    model, x, y = problem(home(part), dtype=torch.bfloat16)
    state = trained(model, corral.Recipe(part, company(part)), x, y, steps=2)
    assert all(values.isfinite().all() for values in state.values())


@each_part
def test_the_recipe_round_trips_through_code_pickle_and_json(part):
    recipe = corral.Recipe(part)
    functions = {value.__name__: value for value in vars(part).values() if type(value).__name__ == "function"}
    assert eval(repr(recipe), {"corral": corral, "nn": nn, **functions}) == recipe
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    if functions:
        with pytest.raises(corral.CorralError, match=type(part).__name__):
            recipe.to_json()
    else:
        assert corral.Recipe.from_json(recipe.to_json()) == recipe


@each_part
def test_a_bad_strength_is_refused(part):
    for strength in [-0.5, math.nan, "0.1", None, True, [], [0.5, -1.0]]:
        with pytest.raises(corral.CorralError, match="strength"):
            part.at(strength)


@each_problem
def test_all_parts_work_together_in_any_list_order(name):
    classes = list(dict.fromkeys(map(type, everything(name))))
    random.Random(0).shuffle(classes)
    shuffled = corral.Recipe(*sorted(everything(name), key=lambda part: classes.index(type(part))))
    states = []
    for recipe in (everything(name), shuffled):
        model, x, y = problem(name)
        states.append(trained(model, recipe, x, y, steps=2))
    assert all(values.isfinite().all() for values in states[0].values())
    assert_close(*states, rtol=0, atol=0)


@each_problem
def test_the_loss_is_the_data_loss_plus_the_terms_and_the_model_comes_back_clean(name):
    model, x, y = problem(name)
    keys, identities = list(model.state_dict()), list(map(id, model.parameters()))
    objective, optimizer = attached(model, everything(name))
    loss = objective(x, y)
    assert_close(loss.detach(), objective.data_loss + sum(objective.terms.values()))
    loss.backward()
    optimizer.step()
    copy.deepcopy(objective)(x, y).backward()
    assert objective.remove() is model
    assert (list(model.state_dict()), list(map(id, model.parameters()))) == (keys, identities)
    assert b"corral" not in pickle.dumps(model)
    assert not optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_save_and_resume_is_exact(name, seed):
    def start(initialisation):
        schedule = corral.Dropout(corral.LinearSchedule(0.0, 0.5, steps=4))
        recipe = corral.Recipe(everything(name), schedule)
        return attached(
            problem(name, initialisation)[0], recipe, seed=seed, optimizer=torch.optim.Adam, lr=0.01
        )

    _, x, y = problem(name)
    straight, optimizer = start(0)
    take_steps(straight, optimizer, x, y, 2)
    torch.save([straight.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file := io.BytesIO())
    take_steps(straight, optimizer, x, y, 2)

    resumed, optimizer = start(1)
    states = torch.load(io.BytesIO(file.getvalue()))
    resumed.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    if seed is None:
        torch.set_rng_state(states[2])
    take_steps(resumed, optimizer, x, y, 2)
    assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
    assert_close(final_state(resumed), final_state(straight), rtol=0, atol=0)


DETERMINISTIC = [
    corral.L2(0.1),
    corral.SparseActivations(0.1, on=nn.Sigmoid),
    corral.SparseActivations(0.1, penalty="student_t", on=nn.Sigmoid),
    corral.SparseActivations(0.1, penalty="kl", on=nn.Sigmoid),
    corral.SharpnessAware(0.1),
    corral.FGSM(0.1, on=nn.Embedding),
    corral.GradientPenalty(0.1, on=nn.Embedding),
    corral.TangentProp(0.1, tangents=lambda x: x[:, None], on=nn.Embedding),
]


@pytest.mark.parametrize("part", DETERMINISTIC, ids=lambda part: type(part).__name__)
def test_a_term_is_unchanged_by_duplicating_the_batch_or_padding_it(part):
    model, x, y = problem("transformer")
    objective = corral.Objective(model, part)

    def terms(x, y):
        objective(x, y)
        return objective.terms

    expected, pad = terms(x, y), nn.functional.pad
    assert_close(terms(*map_tensors(lambda values: values.repeat(2, 1), (x, y))), expected)
    assert_close(terms(map_tensors(lambda v: pad(v, (0, 3)), x), pad(y, (0, 3), value=-100)), expected)
    assert_close(terms(map_tensors(lambda v: v.repeat(2, 1), x), pad(y, (0, 0, 0, 12), value=-100)), expected)


@each_part
def test_a_batch_without_labels_gives_finite_gradients(part):
    model, x, y = problem(home(part))
    corral.Objective(model, corral.Recipe(part, company(part)))(x, torch.full_like(y, -100)).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
