"""Staying near a start: anchors, distillation, rates by depth, and soups."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import Net, attached, label, problem, take_steps
from tests.regularizers.oracles import classes, gradients, least_squares, mlp, solution

ANCHORED = [corral.L2, corral.WeightDecay, corral.MaxNorm, corral.NormBall, corral.DropConnect]


def test_decay_towards_an_anchor_reaches_the_ridge_solution_around_it():
    task, anchor = least_squares(), torch.randn(1, 6)
    found = solution(corral.WeightDecay(0.3, anchor={"weight": anchor}), task.x, task.y)
    assert_close(found, task.ridge(0.3, anchor[0]))


@pytest.mark.parametrize("kind", ANCHORED)
def test_an_anchored_part_does_to_the_offset_what_the_plain_part_does_to_the_weight(kind):
    task, anchor, start = least_squares(), torch.randn(1, 6), torch.randn(1, 6)

    def run(part, weight, y):
        model = nn.Linear(6, 1, bias=False)
        model.weight.data.copy_(weight)
        return solution(part, task.x, y, steps=4, model=model)

    anchored = run(kind(0.3, anchor={"weight": anchor}), anchor + start, task.y)
    assert_close(anchored - anchor[0], run(kind(0.3), start, task.y - task.x @ anchor[0]))


def test_a_bound_holds_the_distance_and_is_the_identity_within_it():
    model, (x, y) = mlp(), classes()
    start, free, plain = (copy.deepcopy(model) for _ in range(3))
    take_steps(*attached(model, corral.MaxNorm(0.001, anchor="initial")), x, y)
    assert_close((model[2].weight - start[2].weight).norm(dim=1), torch.full((3,), 0.001))
    take_steps(*attached(free, corral.NormBall(10.0, anchor=start)), x, y)
    take_steps(*attached(plain, None), x, y)
    assert_close(free.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_mixout_keeps_the_mean_and_has_the_variance_of_dropout_on_the_change():
    model = nn.Linear(1, 20000, bias=False)
    nn.init.constant_(model.weight, 2.0)
    objective = corral.Objective(model, corral.DropConnect(0.75, anchor="initial"), "mse")
    x, y = torch.ones(1, 1), torch.zeros(1, 20000)
    objective(x, y)
    assert (objective.output == 2).all()
    nn.init.constant_(model.weight, 2.5)
    objective(x, y)
    assert objective.output.unique().tolist() == [2, 4]
    assert objective.output.mean() == pytest.approx(2.5, abs=0.03)
    assert objective.output.var() == pytest.approx(0.5**2 * 0.75 / 0.25, abs=0.03)


@pytest.mark.parametrize(
    "part", [*(kind(0.1, anchor="initial") for kind in ANCHORED), corral.Distillation(1.0)], ids=label
)
def test_frozen_weights_are_not_copied(part):
    model = mlp()
    model[0].requires_grad_(False)
    names = [name for name, _ in corral.Objective(model, part).state.named_buffers()]
    assert {name.partition(".")[2][0] for name in names} == {"2"}


def test_distillation_is_torchs_kl_over_real_tokens_and_leaves_the_teacher_alone():
    model, x, y = problem("transformer")
    teacher = problem("transformer", seed=1)[0]
    objective = corral.Objective(model, corral.Distillation(0.5, teacher, temperature=3.0))
    loss = objective(x, y)
    own, taught = (each(**x)["logits"][y != -100] for each in (model, teacher))
    divergence = F.kl_div((own / 3).log_softmax(1), (taught / 3).softmax(1).detach(), reduction="batchmean")
    expected = F.cross_entropy(own, y[y != -100]) + 0.5 * 9 * divergence
    assert_close(loss, expected)
    assert_close(gradients(loss, model), gradients(expected, model))
    objective(x, y).backward()
    assert teacher.training
    assert all(weight.grad is None for weight in teacher.parameters())
    assert len(list(objective.parameters())) == len(list(model.parameters()))


def test_distillation_of_numbers_is_the_squared_difference_at_any_temperature():
    model, teacher, x = mlp(), mlp(), torch.randn(5, 4)
    objective = corral.Objective(model, corral.Distillation(1.0, teacher, temperature=4.0), "mse")
    objective(x, torch.zeros(5, 3))
    assert_close(objective.terms["Distillation"], F.mse_loss(model(x), teacher(x)))


def test_the_initial_teacher_equals_a_copy_of_the_start_with_its_batch_norm_statistics():
    (model, x, y), other = problem("cnn"), problem("cnn")[0]
    take_steps(*attached(model, corral.Distillation(1.0)), x, y)
    take_steps(*attached(other, corral.Distillation(1.0, copy.deepcopy(other))), x, y)
    assert_close(model.state_dict(), other.state_dict())


def test_a_teacher_that_cannot_teach_is_refused():
    with pytest.raises(corral.CorralError, match=r"\[\[10, 3\]\].*\[\[10, 1\]\]"):
        corral.Objective(mlp(), corral.Distillation(1.0, mlp(outputs=1)))(*classes())
    with pytest.raises(corral.CorralError, match="the model itself"):
        corral.Objective(model := mlp(), corral.Distillation(1.0, model))
    with pytest.raises(corral.CorralError, match="'initial' or a module"):
        corral.Distillation(1.0, mlp().state_dict())


def published(name):
    import peft
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    x = torch.randint(20, (2, 4))
    if name == "resnet":
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[4, 8], depths=[2, 1], layer_type="basic"
        )
        return transformers.ResNetForImageClassification(config), torch.randn(2, 3, 8, 8)
    if name == "t5":
        config = transformers.T5Config(d_kv=4, d_ff=8, num_decoder_layers=1, **sizes)
        return transformers.T5ForConditionalGeneration(config), {"input_ids": x, "decoder_input_ids": x}
    if name == "bert":
        return transformers.BertForSequenceClassification(
            transformers.BertConfig(intermediate_size=8, **sizes)
        ), x
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True)), x


DEPTHS = {
    "bert": {"embeddings": 0, "layer.0.": 1, "layer.1.": 2, "pooler": 3, "classifier": 3},
    "gpt2 with adapters": {"wte": 0, "wpe": 0, "h.0.": 1, "h.1.": 2, "ln_f": 3},
    "resnet": {"embedder": 0, "0.layers.0.": 1, "0.layers.1.": 2, "1.layers.0.": 3, "classifier": 4},
    "t5": {"shared": 0, "encoder.block.0": 1, "encoder.block.1": 2, "encoder.final": 2}
    | {"decoder.block.0": 3, "decoder.final": 4},
}


@pytest.mark.parametrize("name", DEPTHS)
def test_depths_count_the_blocks_of_published_models(name):
    model, x = published(name)
    expected = {
        key: next(depth for piece, depth in DEPTHS[name].items() if piece in key)
        for key, _ in model.named_parameters()
    }
    assert corral.parameter_depths(model) == corral.parameter_depths(model, x) == expected


def test_a_batch_shows_the_order_in_which_layers_run():
    model = Net(nn.Linear(5, 8), nn.LayerNorm(8))
    model.body = model._modules.pop("body")
    depths = corral.parameter_depths(model, torch.randn(2, 5))
    found = [depths[f"{name}.weight"] for name in ("body.0", "body.1", "left", "right", "out")]
    assert found == [0, 0, 1, 2, 3]


def test_a_step_moves_each_depth_in_the_ratio_of_its_rate_under_a_scheduler():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    model[1].requires_grad_(False)
    start = copy.deepcopy(model)
    optimizer = torch.optim.SGD(corral.layerwise_groups(model, lr=1.0, decay=0.5))
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.1)
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    for layer, before, moved in zip(model, start, [0.0125, 0, 0.05, 0.1], strict=True):
        assert_close(before.weight - layer.weight, torch.full((2, 2), float(moved)))


def test_interpolating_a_linear_model_mixes_its_logits_and_has_exact_ends():
    first, second, mixed, x = nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(5, 4)
    start, tuned = map(corral.trainable_state, (first, second))
    corral.load_trainable_state(mixed, corral.interpolate(start, tuned, 0.3))
    assert_close(mixed(x), 0.7 * first(x) + 0.3 * second(x))
    assert_close([corral.interpolate(start, tuned, end) for end in (0, 1)], [start, tuned], rtol=0, atol=0)
    with pytest.raises(corral.CorralError, match=r"differ in \['bias'\]"):
        corral.interpolate(start, {"weight": tuned["weight"]}, 0.5)


def point(value, count=0):
    return {"w": torch.tensor([float(value)]), "count": torch.tensor(count), "mask": torch.tensor(-math.inf)}


def distance_from_zero(state):
    return state["w"].abs().item()


def test_the_best_interpolation_is_found_even_if_the_tuned_model_diverged():
    found = corral.best_interpolation(point(-3), point(1, count=7), distance_from_zero)
    assert_close(found, (point(0, count=7), 0.0, (0.25, 0.75)))
    assert corral.best_interpolation(point(-3), point(math.nan), distance_from_zero)[1:] == (3, (1, 0))


def test_a_greedy_soup_takes_only_what_helps():
    found = corral.greedy_soup(
        [point(math.nan), point(9), point(-3), point(2), point(2.5)], distance_from_zero
    )
    assert found[1:] == (0.5, (0, 0, 0.5, 0.5, 0))
    copies = corral.greedy_soup([point(0.1, count=3)] * 3, distance_from_zero)
    assert_close(copies.state, point(0.1, count=3), rtol=0, atol=0)


def test_a_soup_is_never_worse_than_its_best_member():
    for values in torch.randn(20, 5).tolist():
        soup = corral.greedy_soup(list(map(point, values)), distance_from_zero, list(map(abs, values)))
        assert soup.loss <= min(map(abs, values))
        assert soup.state["w"].item() == pytest.approx(torch.tensor(values) @ torch.tensor(soup.weights))
