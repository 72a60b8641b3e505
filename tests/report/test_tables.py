import numpy as np
import pandas as pd
import pytest
from torch import nn

import corral
from corral.estimators.table_report import table_report
from corral.training.loop import Loop


def table(rows=400):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 8))).add_prefix("noise ")
    frame["size"], frame["colour"] = random.normal(size=rows), random.choice(["red", "blue", "grey"], rows)
    amount = 100 * (frame["size"] + 2 * (frame["colour"] == "red") + 0.5 * random.normal(size=rows))
    return frame, amount.rename("amount")


def fit_and_report(estimator, *data, **options):
    return table_report(estimator("fast", random_state=0).fit(*data, **options), *data, **options)


def test_a_regression_is_reported_in_its_own_units():
    frame, amount = table()
    estimator = corral.CorralRegressor("fast", random_state=0).fit(frame, amount)
    report = table_report(estimator, frame, amount)
    (findings,) = report.findings
    assert findings.estimate.value == estimator.scores_["amount"].loss
    assert findings.has_skill
    assert 45 < findings.ablated_loss < 80
    assert np.std(findings.residuals["residual"]) == pytest.approx(findings.ablated_loss, rel=0.25)
    assert set(list(report.selection.kept)[:2]) == {"size", "colour"}
    assert report.selection.dropped
    names = {"corral": corral, "nn": nn}
    exec(report.code.rpartition("\n")[0], names)
    assert repr(names["recipe"]) in [repr(recipe) for recipe, _ in estimator.recipes_]


def test_shuffled_labels_show_no_skill():
    frame, amount = table()
    labels = np.random.default_rng(1).permutation(amount > 60)
    (findings,) = fit_and_report(corral.CorralClassifier, frame, labels).findings
    assert not findings.has_skill


@pytest.mark.parametrize("held_out_by", ["groups", "times"])
def test_several_targets_with_gaps_and_weights(held_out_by):
    frame, amount = table(240)
    targets = pd.DataFrame({"amount": amount.where(amount < 250), "kind": frame.colour, "flat": 1.0})
    options = {held_out_by: np.arange(240) // 8, "sample_weight": np.arange(240) % 3}
    report = fit_and_report(corral.CorralTableModel, frame, targets, **options)
    assert [(each.target, each.has_skill) for each in report.findings] == [("amount", True), ("kind", True)]
    assert not report.frames()["effects"].isna().any(axis=None)
    assert ">nan" not in report.to_html()


@pytest.mark.parametrize(("rows", "labels"), [(2, [0, 1]), (6, [0, 1, 2]), (30, [0])])
def test_a_degenerate_table_still_gets_a_page(rows, labels):
    report = fit_and_report(corral.CorralClassifier, table(rows)[0], np.resize(labels, rows))
    assert "<h1>" in report.to_html()
    assert not any(each.has_skill for each in report.findings)


def test_it_trains_less_than_twice_as_much_as_the_fit_and_says_how(monkeypatch):
    work, step = [], Loop._train_step

    def counted_step(loop, rate):
        work.append(sum(weight.numel() for weight in loop.objective.model.parameters()))
        step(loop, rate)

    monkeypatch.setattr(Loop, "_train_step", counted_step)
    frame, amount = table(1600)
    recipe = corral.Recipe(corral.Dropout(0.1), corral.WeightDecay(0.1), corral.MaxNorm(3), corral.EMA(0.9))
    estimator = corral.CorralRegressor("fast", recipe=recipe, random_state=0).fit(frame, amount)
    fit_work = sum(work)
    report = table_report(estimator, frame, amount)
    assert sum(work) < 3 * fit_work
    assert "fewer than all" in " ".join(report.notes)
