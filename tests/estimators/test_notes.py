"""What a table estimator says about its data, and what it keeps of it."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import corral
from corral.data.schema import Schema
from corral.estimators.labels import target_frame
from corral.estimators.table_notes import InputCheck
from corral.estimators.tables import _rare_identifiers

RNG = np.random.default_rng(0)
X = pd.DataFrame({"mass": RNG.uniform(1, 9, 90), "colour": RNG.choice(["red", "blue"], 90)})
Y = X["mass"] + 3 * (X["colour"] == "red") + RNG.normal(size=90)


def regressor():
    return corral.CorralRegressor("fast", random_state=0, n_jobs=1, time_limit=0.05)


@pytest.fixture(scope="module")
def fitted():
    with warnings.catch_warnings():
        warnings.simplefilter("error", corral.CorralWarning)
        estimator = regressor().fit(X, Y)
        estimator.predict(X)
    return estimator


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X.assign(mass=["2.5 kg", *X["mass"][1:]]), "1 cell of 'mass' could not be read.*'2.5 kg' in row 1"),
        (X.assign(mass=X["mass"] * 1000), "far outside the training range.*90 in 'mass'"),
        (X.assign(mass=X["mass"] / 1000), "Nearly all values of 'mass' lie outside"),
        (X.assign(colour=["mauve", *X["colour"][1:]]), "unseen.*1 in 'colour'"),
        (X.assign(mass=np.nan, colour=""), "Every value of 'mass', 'colour' is missing"),
        (X.to_numpy(), "X does not have valid feature names, but CorralRegressor was fitted with"),
    ],
)
def test_predict_warns_once_of_rows_unlike_the_training_rows(fitted, rows, message):
    with pytest.warns(corral.CorralWarning, match=message) as caught:
        fitted.predict(rows)
    assert [each.filename for each in caught] == [__file__]


def test_batches_add_up_and_the_usual_share_of_rare_values_is_no_news():
    towns = pd.DataFrame({"town": ["Rome"] * 60 + [f"hamlet{'x' * i}" for i in range(30)], "mass": X["mass"]})
    schema = Schema.infer(towns)
    odd = towns.assign(mass=[*X["mass"][:-1], "heavy"])
    assert InputCheck(schema, schema.apply(towns)).warnings() == []
    (warning,) = InputCheck(schema, schema.apply(odd[:50]), schema.apply(odd[50:])).warnings()
    assert "'heavy' in row 90" in warning
    assert "90 in 'town'" in InputCheck(schema, schema.apply(towns.assign(town="Paris"))).warnings()[0]


def test_warnings_are_kept_in_the_notes_and_no_rare_text_is(tmp_path):
    frame = X.assign(
        mass=["secret one", *X["mass"][1:]],
        remark=["secret two", "secret three", "secret three", *[""] * 87],
        depth=[-200.0] * 5 + list(X["mass"][:85]),
        copy=Y,
        code=np.arange(90) % 3,
    )
    with pytest.warns(corral.CorralWarning) as caught:
        estimator = regressor().fit(frame, Y, categorical=["code"], notes=["From the caller."])
    raised, notes = " ".join(str(each.message) for each in caught), " ".join(estimator.notes_)
    for expected in ("1 cell of 'mass'", "na_values=-200", "'copy' alone predicts"):
        assert expected in raised
        assert expected in notes
    assert "secret one" in raised
    assert {"From the caller.", "Column 'code': 3 categories."} <= set(estimator.notes_)
    estimator.save(tmp_path / "model")
    assert corral.load(tmp_path / "model").notes_ == estimator.notes_
    assert b"secret" not in (tmp_path / "model" / "model.json").read_bytes() + pickle.dumps(estimator)


def test_markers_and_respelled_classes_in_y():
    labels = np.array(["cat", "Cat ", "dog", "-1"])[np.arange(90) % 4]
    classifier = corral.CorralClassifier("fast", random_state=0, n_jobs=1, time_limit=0.05)
    with pytest.warns(corral.CorralWarning, match="'Cat ', 'cat' of 'y' differ only"):
        classifier.fit(X.to_numpy(), labels, na_values=-1)
    assert classifier.classes_.tolist() == ["Cat ", "cat", "dog"]
    with pytest.warns(
        corral.CorralWarning, match="X has feature names, but CorralClassifier was fitted without"
    ):
        classifier.predict(X)


def test_polars_targets_keep_their_names_and_types():
    columns = {"price": [1.5, 2.5], "sold": [True, False]}
    pd.testing.assert_frame_equal(target_frame(pl.DataFrame(columns), 2), pd.DataFrame(columns))
    assert target_frame(pl.Series([1, 2]), 2).columns.tolist() == ["y"]


def test_patients_seen_twice_are_told_apart_for_the_check_on_groups_though_none_is_saved():
    visits = pd.DataFrame({"patient": [f"p{row // 2}" for row in range(90)], "colour": X["colour"]})
    schema = Schema.infer(visits)
    assert schema.columns[0].levels == ()
    ((name, codes),) = _rare_identifiers(schema, visits).items()
    assert (name, codes.tolist()) == ("patient", [2 + row // 2 for row in range(90)])
