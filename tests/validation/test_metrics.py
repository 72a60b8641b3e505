import math
import pickle
from functools import partial

import pytest
import torch
from sklearn import metrics as oracle

import corral
from corral.validation.metrics import as_metric

NAMES = ["accuracy", "roc_auc", "average_precision", "f1", "balanced_accuracy"]


def draw(*shape, seed=0):
    """Rounded, so that scores tie."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).round(decimals=1)


def expected(name, y, predicted, scores, weights, **options):
    function = getattr(oracle, f"{name}_score")
    if name in ("roc_auc", "average_precision"):
        return function(y, scores, sample_weight=weights)
    return function(y, predicted, sample_weight=weights, **(options if name == "f1" else {}))


@pytest.mark.parametrize("weights", [None, draw(60, seed=2).abs()], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", NAMES)
def test_named_metrics_equal_scikit_learns(name, weights):
    metric, logit = as_metric(name), draw(60)
    y = (logit + draw(60, seed=1) > 0).long()
    binary = pytest.approx(expected(name, y, logit > 0, logit, weights))
    assert metric.higher_is_better
    assert metric(logit[:, None], y.float(), weights) == binary
    assert metric({"logits": torch.stack([0 * logit, logit], 1)}, y, weights) == binary

    logits = draw(60, 4).double()
    y = (logits + draw(60, 4, seed=1)).argmax(1)
    one_hot = torch.eye(4)[y]
    truth = one_hot if name in ("roc_auc", "average_precision") else y
    scores = logits.log_softmax(1)
    classes = pytest.approx(expected(name, truth, logits.argmax(1), scores, weights, average="macro"))
    assert metric(logits, y, weights) == classes
    assert metric(logits, 0.8 * one_hot + 0.05, weights) == classes
    assert metric(metric.condensed(logits, y), y, weights) == classes

    labels = (logits + draw(60, 4, seed=1) > 0).float()
    by_label = [expected(name, labels[:, k], logits[:, k] > 0, logits[:, k], weights) for k in range(4)]
    assert metric(logits, labels, weights) == pytest.approx(sum(by_label) / 4)


@pytest.mark.parametrize("name", NAMES)
def test_each_token_is_a_row_and_padding_is_ignored(name):
    metric, logits, y = as_metric(name), draw(6, 5, 3), draw(6, 5, 3, seed=1).argmax(2)
    y[::2, 3:] = -100
    flat = pytest.approx(metric(logits[y != -100], y[y != -100]))
    assert metric(logits, y) == flat
    assert metric(logits.mT, y) == flat
    assert metric(metric.condensed(logits, y), y) == flat


def test_mean_absolute_error_skips_missing_values_only():
    metric = as_metric("mae")
    assert not metric.higher_is_better
    assert metric(torch.zeros(3, 1), torch.tensor([2.0, math.nan, -100.0])) == 51


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_diverged_has_no_score(name):
    metric, logits, y = as_metric(name), torch.full((4, 3), math.nan), torch.tensor([0, 1, 2, 0])
    assert math.isnan(metric(logits, y))
    assert math.isnan(metric(metric.condensed(logits, y), y))


def test_scikit_learns_scorers_and_functions_carry_their_direction():
    logit, logits, weights = draw(40), draw(40, 3), draw(40, seed=2).abs() + 0.1
    binary, classes, amounts = (draw(40, seed=1) > 0).float(), draw(40, 3, seed=1).argmax(1), draw(40, seed=1)
    labels = (draw(40, 3, seed=1) > 0).float()
    auc = oracle.roc_auc_score(binary, logit, sample_weight=weights)
    log_loss = oracle.log_loss(classes, logits.double().softmax(1), sample_weight=weights)
    squared = oracle.mean_squared_error(binary, logit, sample_weight=weights)
    f1 = oracle.f1_score(classes, logits.argmax(1), average="macro", sample_weight=weights)
    label_auc = oracle.roc_auc_score(labels, logits, sample_weight=weights)
    largest = oracle.make_scorer(lambda y, predicted, sample_weight: abs(y - predicted).max())
    for spec, outputs, targets, higher, value in [
        (oracle.get_scorer("roc_auc"), logit, binary, True, auc),
        (oracle.get_scorer("roc_auc"), logits, labels, True, label_auc),
        (oracle.roc_auc_score, logit, binary, True, auc),
        (oracle.get_scorer("neg_log_loss"), logits, classes, True, -log_loss),
        (oracle.log_loss, logits, classes, False, log_loss),
        (oracle.mean_squared_error, logit, binary, False, squared),
        (partial(oracle.f1_score, average="macro"), logits, classes, True, f1),
        (largest, logit, amounts, True, (logit - amounts).abs().max().item()),
    ]:
        metric = as_metric(spec)
        assert metric.higher_is_better == higher
        assert metric(outputs, targets, weights) == pytest.approx(value, rel=1e-5)


def test_a_plain_function_is_lower_is_better():
    metric = as_metric(lambda outputs, y: (outputs.argmax(1) != y).sum())
    assert (metric.name, metric.higher_is_better) == ("metric", False)
    assert metric(torch.eye(3), torch.tensor([0, 1, 1])) == 1


@pytest.mark.parametrize("spec", ["roc_auc", oracle.roc_auc_score])
def test_a_metric_can_be_sent_to_a_worker(spec):
    assert pickle.loads(pickle.dumps(as_metric(spec)))(torch.tensor([-1.0, 1.0]), torch.tensor([0, 1])) == 1


@pytest.mark.parametrize(
    ("spec", "targets", "message"),
    [
        ("auc", None, "Did you mean 'roc_auc'"),
        ("acuracy", None, "Did you mean 'accuracy'"),
        (3, None, "or a function"),
        (oracle.cohen_kappa_score, None, "make_scorer"),
        ("accuracy", draw(4, 3), "For regression"),
        ("accuracy", torch.tensor([1, 2, 3, 1]), "from 0 to 2"),
        ("mae", torch.tensor([0, 1, 2, 1]), "cannot compare"),
        ("f1", {"a": torch.zeros(4)}, "several tasks"),
    ],
)
def test_bad_metrics_are_refused(spec, targets, message):
    with pytest.raises(corral.CorralError, match=message):
        as_metric(spec)(draw(4, 3), targets)
