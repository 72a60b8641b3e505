import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import make_blobs, make_moons
from sklearn.decomposition import PCA
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import CATALOGUE, attached, home, label, problem, take_steps

READERS = [part for part in CATALOGUE if part.reads_unlabelled]
NEGATE = corral.Augment(1.0, torch.neg)


@pytest.mark.parametrize("part", READERS, ids=label)
def test_unlabelled_inputs_change_the_term_but_not_the_data_loss_and_members_match_lone_runs(part):
    name = home(part)
    (model, x, y), (_, spare, _) = problem(name), problem(name, seed=1)
    population = corral.Stack([model, model])
    without, given = (corral.Objective(copy.deepcopy(model), part, seed=1) for _ in range(2))
    without(x, y), given(x, y, unlabelled=spare).backward()
    (term,) = given.terms
    assert given.data_loss == without.data_loss
    if part != corral.MeanTeacher(1.0, decay=0.9):  # which has nothing to teach before a step
        assert given.terms[term] != without.terms[term]
    together = corral.Objective(population, part.at([0.0, part.strength]), seed=0)
    x, y, spare = (corral.core.trees.stack([each, each]) for each in (x, y, spare))
    together(x, y, unlabelled=spare)
    assert_close(together.terms[term], torch.stack([torch.zeros(()), given.terms[term]]))


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_the_mean_teacher_is_torchs_moving_average_without_dropout(loss):
    model, x, y = problem("mlp")
    y, spare = y if loss == "cross_entropy" else torch.randn(12, 3), torch.randn(20, 5)
    objective, optimizer = attached(model, corral.MeanTeacher(2.0, decay=0.5, augment=NEGATE), loss)
    teacher = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(45):  # until the two ways to start an average agree
        take_steps(objective, optimizer, x, y, 1)
        teacher.update_parameters(model)
    objective(x, y, unlabelled=spare)
    taught, own = teacher(spare), model(-spare)
    divergence = F.kl_div(own.log_softmax(1), taught.softmax(1), reduction="batchmean")
    assert_close(
        objective.terms["MeanTeacher"], 2 * (F.mse_loss(own, taught) if loss == "mse" else divergence)
    )


def test_pseudo_labels_are_fixmatch_under_the_recipes_own_augmentation():
    model, x, y = problem("mlp")
    model.body.append(nn.BatchNorm1d(8))
    spare = 3 * torch.randn(50, 5)
    objective = corral.Objective(
        model, corral.Recipe(NEGATE, corral.Mixup(1.0), corral.PseudoLabels(2.0, 0.42))
    )
    objective(x, y, unlabelled=spare)
    assert model.body[2].num_batches_tracked == 1
    confidence, labels = model.eval()(spare).softmax(1).max(1)
    losses = F.cross_entropy(model.train()(-spare), labels, reduction="none")
    sure = (confidence >= 0.42).double()
    assert 0 < sure.mean() < 1
    assert_close(objective.terms["PseudoLabels"], 2 * (losses * sure).mean())
    assert_close(objective.state["PseudoLabels"].acceptance[0], sure.mean())


def test_pseudo_labels_take_the_class_tasks_among_several():
    torch.manual_seed(0)
    model, x = corral.MultiTask(nn.Linear(5, 8), {"tags": 4, "size": 1}), 3 * torch.randn(30, 5)
    losses = {"tags": "binary_cross_entropy", "size": "mse"}
    objective = corral.Objective(model, corral.PseudoLabels(1.0, threshold=0.7), losses)
    objective(x, {"tags": torch.full((30, 4), torch.nan), "size": torch.zeros(30)})
    confidence = model(x)["tags"].abs().sigmoid()
    assert_close(objective.terms["PseudoLabels"], (-confidence.log() * (confidence >= 0.7)).mean())


def test_when_nothing_is_sure_the_term_is_zero_and_a_warning_says_so():
    torch.manual_seed(0)
    objective, optimizer = attached(nn.Linear(2, 3), corral.PseudoLabels(1.0), lr=1e-6)
    with pytest.warns(UserWarning, match="sure of no input"):
        take_steps(objective, optimizer, torch.randn(4, 2), torch.randint(3, (4,)), 500)
    assert objective.terms["PseudoLabels"] == objective.state["PseudoLabels"].acceptance == 0


def test_known_shares_keep_one_class_from_swallowing_the_others():
    torch.manual_seed(0)
    model, x = nn.Linear(2, 3), 5 * torch.randn(500, 2)
    model.bias.data[0] += 3
    objective = corral.Objective(model, corral.PseudoLabels(1.0, shares=(1, 2, 1)))
    objective.attach(optimizer := torch.optim.SGD(model.parameters()))
    for _ in range(300):
        objective(x[:2], torch.tensor([0, 1]), unlabelled=x)
        optimizer.step()
    steered = (model(x) + objective.state["PseudoLabels"].offsets).softmax(1).mean(0)
    wanted = torch.tensor([0.25, 0.5, 0.25])
    assert model(x).softmax(1).mean(0)[0] > 0.6
    assert_close(steered, wanted, atol=0.12, rtol=0)
    assert_close(objective.state["PseudoLabels"].offsets[0], 5 * (1 - steered / wanted), atol=0.01, rtol=0)


@pytest.mark.parametrize("shift", [corral.Mirror(1.0), corral.Shift(2, padding="zeros")], ids=label)
def test_a_prediction_for_each_pixel_moves_with_its_image(shift):
    torch.manual_seed(0)
    model, x, y = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 6, 7), torch.randint(3, (4, 6, 7))
    objective = corral.Objective(model, corral.MeanTeacher(1.0, augment=shift))
    objective(x, y).backward()
    assert objective.terms["MeanTeacher"].abs() < 1e-12
    assert model.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    "part",
    [corral.VAT(0.25), corral.MeanTeacher(3.0, decay=0.9, augment=corral.InputNoise(0.15))],
    ids=label,
)
def test_unlabelled_rows_move_the_boundary_between_two_moons(part):
    x, y = map(torch.tensor, make_moons(400, noise=0.05, random_state=0))
    known = torch.cat(
        [(y == k).nonzero()[:, 0][x[y == k, 0].argsort()[[30, 100, 140 + 30 * k]]] for k in (0, 1)]
    )

    def errors(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 2))
        corral.train(model, (x[known], y[known]), epochs=300, lr=0.01, recipe=part, **options)
        return (model(x).argmax(1) != y).sum()

    assert errors(unlabelled=x) < errors() / 2


def test_a_linear_reconstruction_loses_the_variance_that_pca_discards():
    torch.manual_seed(0)
    x = torch.tensor(make_blobs(100, 5, random_state=0)[0]) / 5
    model = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 3))
    part = corral.Reconstruction(1.0, on="0", decoder=(2, 5))
    objective, optimizer = attached(model, part, optimizer=torch.optim.Adam, lr=0.02)
    for _ in range(700):
        optimizer.zero_grad()
        objective(x[:10], torch.full((10,), -100), unlabelled=x[10:]).backward()
        optimizer.step()
    discarded = PCA().fit(x).explained_variance_[2:].sum() * 99 / 100
    assert objective.terms["Reconstruction"].item() == pytest.approx(discarded, rel=1e-2)


def test_a_tied_autoencoder_has_its_own_encoder_and_pulls_the_classifier():
    model, x, y = problem("mlp")
    decoder = nn.Linear(8, 5)
    part = corral.Reconstruction(0.5, on="body", decoder=decoder, corrupt=NEGATE, tie=3.0)
    objective, layer = corral.Objective(model, part), model.body[0]
    (twin,) = objective.state["Reconstruction"].encoder.parameters()
    twin.data += 0.1
    objective(x, torch.full_like(y, -100)).backward()
    error = (decoder(F.linear(-x, twin[0], layer.bias).tanh()) - x).square().sum(1).mean()
    assert_close(objective.terms["Reconstruction"], 0.5 * error + 3 * 40 * 0.1**2)
    assert_close(layer.weight.grad, torch.full((8, 5), -2 * 3 * 0.1))
    assert decoder.weight.grad.any()


def test_tangent_prop_on_probabilities_matches_autograd_over_all_rows():
    model, x, y = problem("mlp")
    model.forward = lambda x, tangents, forward=model.forward: forward(x)
    x, tangents = torch.cat([x, torch.randn(20, 5)]), torch.randn(32, 2, 5)
    objective = corral.Objective(model, corral.TangentProp(1.0, "given", of="probabilities"))
    objective((x[:12], tangents[:12]), y.abs() % 3, unlabelled=(x[12:], tangents[12:]))
    jacobians = torch.vmap(torch.func.jacrev(lambda row: model(row, None).softmax(0)))(x)
    assert_close(objective.terms["TangentProp"], (jacobians @ tangents.mT).square().sum() / 32)


@pytest.mark.parametrize(
    ("make", "loss", "message"),
    [
        (lambda: corral.MeanTeacher(1.0, augment=corral.Mixup(1.0)), "mse", "need no labels"),
        (lambda: corral.MeanTeacher(1.0, augment=torch.neg), "mse", "corral.Augment"),
        (lambda: corral.MeanTeacher(1.0, decay=1.0), "mse", "decay"),
        (lambda: corral.PseudoLabels(1.0), "mse", "For numbers"),
        (lambda: corral.PseudoLabels(1.0, shares=(1, 0, 1)), "mse", "positive number"),
        (lambda: corral.PseudoLabels(1.0, shares=(1, 1)), "cross_entropy", "2 classes"),
        (lambda: corral.Reconstruction(1.0), "mse", "needs the code's layer"),
        (lambda: corral.Reconstruction(1.0, on="body", decoder=(7, 5)), "mse", r"decoder=\(8, 5\)"),
        (lambda: corral.Reconstruction(1.0, on="body", decoder=(8, 4)), "mse", r"decoder=\(8, 5\)"),
        (lambda: corral.Reconstruction(1.0, on=nn.Linear, decoder=(8, 5)), "mse", "one code"),
        (
            lambda: corral.Reconstruction(1.0, on="gate", decoder=(8, 5), tie=1.0),
            "mse",
            "no trainable weight",
        ),
        (lambda: corral.TangentProp(1.0, "given"), "mse", "Pass both"),
        (lambda: corral.TangentProp(1.0, torch.ones(1, 5), of="probabilities"), "mse", "cross-entropy"),
    ],
)
def test_bad_input_is_refused(make, loss, message):
    model, x, _ = problem("mlp")
    with pytest.raises(corral.CorralError, match=message):
        corral.Objective(model, make(), loss)(x, torch.rand(12, 3))
