"""Fitting and predicting tables, as a user of the command line does."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, r2_score, root_mean_squared_error

import corral
from corral.data import batches

FIT = "fit train.csv --out model --effort fast --no-report"
FIT_SIGN = f"{FIT} --target sign --drop amount"


def printed(text, name):
    return float(re.search(rf"{name} +(\S+)", text)[1])


def test_fit_explains_itself_and_predict_matches_python(corral_command, table):
    fit = corral_command(FIT_SIGN)
    assert (fit.status, fit.err) == (0, "")
    for expected in (
        "150 rows",
        "id  ",
        "ignored",
        "3 categories",
        "classification",
        "constant predictor",
        "linear model, under",
    ):
        assert expected in fit.out
    predict = corral_command("predict model train.csv --out out.csv --keep id")
    written, model = pd.read_csv("out.csv"), corral.load("model")
    assert list(written) == ["id", "predicted_sign", "probability_sign_0", "probability_sign_1"]
    assert written["id"].tolist() == table["id"].tolist()
    assert written["predicted_sign"].tolist() == model.predict(table).tolist()
    np.testing.assert_allclose(written.iloc[:, 2:], model.predict_proba(table), atol=1e-5)
    assert printed(predict.out, "log loss") == pytest.approx(
        log_loss(table["sign"], written.iloc[:, 2:]), rel=1e-3
    )


def test_mixed_targets_from_parquet_are_scored_across_batches(corral_command, table, monkeypatch):
    table.to_parquet("train.parquet")
    fit = corral_command(
        "fit train.parquet --out model --effort fast --no-report --target sign --target amount"
    )
    assert "accuracy" in fit.out
    assert "RMSE" in fit.out
    monkeypatch.setattr(batches, "BATCH_CELLS", 400)
    out = corral_command("predict model train.parquet --out out.csv").out
    predicted = pd.read_csv("out.csv")["predicted_amount"]
    assert printed(out, "RMSE") == pytest.approx(
        root_mean_squared_error(table["amount"], predicted), rel=1e-3
    )
    assert printed(out, "R²") == pytest.approx(r2_score(table["amount"], predicted), abs=1e-3)


def test_task_overrides_the_inference(corral_command, table):
    assert "regression (as requested" in corral_command(f"{FIT_SIGN} --task regression").out
    assert isinstance(corral.load("model"), corral.CorralRegressor)


def test_a_seed_gives_one_model_and_a_respelled_file_gives_the_same(corral_command, table):
    def predictions(more=""):
        corral_command(f"{FIT_SIGN} {more}")
        corral_command("predict model train.csv --out out.csv")
        return Path("out.csv").read_bytes()

    first = predictions()
    assert first != predictions("--seed 1")
    text = table.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    Path("train.csv").write_bytes(f"My survey\r\n\r\n{text};;;;;;;;;;\r\n".encode("utf-8-sig"))
    assert first.partition(b"\n")[2] == predictions().partition(b"\n")[2]


def test_predict_matches_columns_by_name_and_counts_what_is_odd(corral_command, table):
    corral_command(FIT_SIGN)
    corral_command("predict model train.csv --out all.csv")
    new = table.head(3).drop(columns="sign").assign(extra="x").iloc[:, ::-1]
    new.loc[1, "colour"], new.loc[2, "size"] = "mauve", 1e99
    Path("new.csv").write_text(new.to_csv(index=False) + "," * 10 + "\n")
    _, out, err = corral_command("predict model new.csv --out out.csv")
    for expected in ("3 rows", "1 empty row", "1 in 'colour'", "1 in 'size'"):
        assert expected in out + err
    written = pd.read_csv("out.csv")
    assert np.isfinite(written).all(axis=None)
    np.testing.assert_allclose(written.iloc[0], pd.read_csv("all.csv").iloc[0], atol=1e-6)
    new.drop(columns="colour").to_csv("new.csv", index=False)
    assert "no column 'colour'" in corral_command("predict model new.csv --out out.csv").err
    assert len(pd.read_csv("out.csv")) == 3


def test_skipped_rows_are_named_but_not_saved_and_predict_reads_alike(corral_command, table):
    lines = table.replace("red", "rosé").to_csv(index=False).splitlines()
    Path("train.csv").write_text("\n".join([*lines[:3], "", *lines[3:], "Compiled by Ada"]), "cp1252")
    assert "'Compiled by Ada'" in corral_command(f"{FIT_SIGN} --encoding cp1252").out
    assert any("1 row of totals or notes" in note for note in corral.load("model").notes_)
    assert "Ada" not in Path("model/model.json").read_text()
    _, out, err = corral_command("predict model train.csv --out -")
    assert pd.read_csv(io.StringIO(out))["input_row"].tolist() == [1, 2, *range(4, 152)]
    assert "'Compiled by Ada'" in err
    corral_command("predict model train.csv --out out.csv")
    assert pd.read_csv("out.csv")["input_row"].tolist() == [1, 2, *range(4, 152)]


def test_a_file_without_a_header_takes_a_position(corral_command, table):
    table[["size", "amount"]].to_csv("train.csv", index=False, header=False, sep="\t")
    assert corral_command(f"{FIT} --target 1").status == 0
    table[["size"]].to_csv("new.csv", index=False, header=False)
    assert "150 rows" in corral_command("predict model new.csv --out out.csv").out


def test_a_model_saved_from_python_predicts_from_the_command_line(corral_command, table):
    model = corral.CorralClassifier("fast", random_state=0).fit(table.iloc[:, :-2], table["sign"] > 0)
    model.save("model")
    table.assign(sign=table["sign"] > 0).to_csv("new.csv", index=False)
    out = corral_command("predict model new.csv --out out.csv").out
    assert printed(out, "accuracy") == pytest.approx(model.score(table, table["sign"] > 0), abs=1e-3)


def test_a_bad_answer_costs_the_score_but_not_the_predictions(corral_command, table):
    corral_command(f"{FIT} --target amount --drop sign")
    table.assign(amount=["oops", *table["amount"][1:]]).to_csv("new.csv", index=False)
    outcome = corral_command("predict model new.csv --out out.csv")
    assert (outcome.status, len(pd.read_csv("out.csv"))) == (0, 150)
    assert "not scored" in outcome.err


def test_a_leak_and_the_need_for_groups_are_pointed_out(corral_command, table):
    assert "'amount'" in corral_command(f"{FIT} --target sign").err
    rng = np.random.default_rng(0)
    visits = np.arange(300) // 6
    frame = pd.DataFrame(
        {"patient_id": visits + 100, "x": rng.normal(size=300), "y": rng.normal(size=50)[visits]}
    )
    frame.to_csv("train.csv", index=False)
    leaky, grouped = (
        corral_command(f"{FIT} --target y"),
        corral_command(f"{FIT} --target y --group patient_id"),
    )
    assert "--group" in leaky.err
    assert "--group" not in grouped.err
    assert printed(leaky.out, "R²") > 0.5 > 0.1 > printed(grouped.out, "R²")


def test_a_time_column_scores_only_later_rows(corral_command, table):
    out = corral_command(f"{FIT_SIGN} --time-column joined").out
    assert 65 <= int(re.search(r"from (\d+) held out", out)[1]) <= 85


def test_users_text_stays_text(corral_command, table):
    labels = np.where(table["sign"], "=cmd|'/c calc'!A1", "[bold]\x1b[31m-5")
    table.assign(sign=labels).rename(columns={"colour": "[/red]\x1b]0;x\x07"}).to_csv(
        "train.csv", index=False
    )
    out = corral_command(FIT_SIGN).out + corral_command("predict model train.csv --out out.csv").out
    assert "[/red]" in out
    assert not {"\x1b", "\x07"} & set(out)
    with Path("out.csv").open(newline="") as file:
        assert not any(cell.startswith(("=", "+", "-", "@")) for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (FIT, "Pass --target with one of 'id'"),
        (f"{FIT} --target sing", "Is 'sign' meant"),
        (f"{FIT} --target sign --drop sign", "named twice"),
        (f"{FIT_SIGN} --time-limit 0", "time_limit"),
        (f"{FIT_SIGN} --group colour --time-column joined", "Choose one"),
        ("fit absent.csv --target sign --out model", "absent.csv"),
        ("fit train.csv --target sign --out train.csv", "only what it wrote"),
        ("fit train.csv --target sign --out train.csv/model", "Cannot write"),
        ("predict absent train.csv --out out.csv", "A saved model is a folder"),
        ("predict absent train.csv --out train.csv", "never replace their input"),
        ("predict absent train.csv --out out.xlsx", "names another format"),
    ],
)
def test_an_error_is_one_message_and_nothing_is_written(corral_command, table, line, message):
    before = Path("train.csv").read_bytes()
    outcome = corral_command(line)
    assert outcome.status == 1
    assert outcome.err.startswith("Error: ")
    assert outcome.err.count("\n") == 1
    assert message in outcome.err
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("train.csv", before)]


def test_demo_fits_reports_and_predicts(corral_command):
    outcome = corral_command("demo")
    assert outcome.status == 0
    assert printed(outcome.out.partition("corral predict")[2], "accuracy") > 0.9
    assert Path("corral-demo/report.html").stat().st_size > 1000


def test_a_likely_gap_marker_is_pointed_out_until_it_is_declared(corral_command, table):
    table.loc[:9, "amount"] = -200
    table.to_csv("train.csv", index=False)
    assert "--na-value -200" in corral_command(f"{FIT} --target amount --drop sign").err
    declared = corral_command(f"{FIT} --target amount --drop sign --na-value -200")
    assert declared.err == ""
    assert "from 140 held out" in declared.out
