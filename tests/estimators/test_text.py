"""Text through n-grams."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import corral
from corral.data.schema import Schema
from corral.estimators import ngrams
from corral.estimators.labels import read_amounts
from corral.estimators.preparation import Answers, affordable_rows

LATIN = [a + b + c for a in "bdklmst" for b in "aeiou" for c in ("n", "rp")]
CHINESE = [chr(0x4E00 + 2 * index) + chr(0x4E01 + 2 * index) for index in range(70)]


def reviews(rows, words=LATIN, between=" "):
    """Texts, and how many more of the first ten words they have than of the next ten."""
    chosen = np.random.default_rng(0).integers(len(words), size=(rows, 8))
    texts = [between.join(words[index] for index in row) for row in chosen]
    return texts, 2 * (chosen < 10).sum(1) - (chosen < 20).sum(1)


def fit(estimator, X, y):
    return estimator("fast", random_state=0, n_jobs=1).fit(X, y)


def test_weights_are_scikit_learns_tf_idf_without_the_rare_ngrams():
    texts = np.array([*reviews(40)[0], "", "jane doe", "jane doe"], object)
    vocabularies, blocks = ngrams.fit_ngrams(texts[:, None], len(texts), 10_000)
    for analyzer, vocabulary, block in zip(ngrams._ANALYZERS, vocabularies, blocks, strict=True):
        expected = 2 * TfidfVectorizer(min_df=3, sublinear_tf=True, **analyzer).fit_transform(texts)
        assert len(vocabulary.hashes) == expected.shape[1]
        np.testing.assert_allclose((block @ block.T).toarray(), (expected @ expected.T).toarray(), atol=1e-5)


@pytest.mark.parametrize(("words", "between"), [(LATIN, " "), (CHINESE, "")])
def test_a_list_of_texts_is_classified_as_well_as_by_tf_idf(words, between):
    texts, tone = reviews(800, words, between)
    y = tone + np.random.default_rng(1).normal(0, 0.5, 800) > 0
    model = fit(corral.CorralClassifier, texts[:400], y[:400])
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4)).fit_transform(texts)
    losses = [
        log_loss(y[400:], LogisticRegression(C=c).fit(vectors[:400], y[:400]).predict_proba(vectors[400:]))
        for c in (3, 10, 30, 100)
    ]
    assert log_loss(y[400:], model.predict_proba(texts[400:])) < 1.1 * min(losses)
    assert model.recipes_ == []
    assert all(member.reads_text for member, _ in model.linear_members_)


def test_a_series_predicts_labels_and_amounts_and_is_saved_without_its_words(tmp_path):
    texts, tone = reviews(300)
    X, y = (
        pd.Series([None, *texts[1:]], name="review"),
        pd.DataFrame({"tone": tone, "good": tone > 0, "bad": tone < 0}),
    )
    model = fit(corral.CorralTableModel, X, y)
    assert min(score.skill for score in model.scores_.values()) > 0.8
    model.save(tmp_path / "model")
    saved = (tmp_path / "model" / "model.json").read_text()
    assert json.loads(saved)["corral_format"] == 2
    assert not any(word in saved for word in LATIN if word.endswith("rp"))
    loaded = corral.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict(X.to_frame()), model.predict(X))
    assert loaded.predict(X[5:6]).tone[0] == pytest.approx(model.predict(X).tone[5], abs=1e-5)
    assert "linear model with n-grams" in model.report(None, X, y).to_html()
    with pytest.warns(corral.CorralWarning, match="Every value of 'review' is missing"):
        model.predict(pd.DataFrame({"review": [None] * 5}))


@pytest.mark.parametrize("telling", [True, False])
def test_text_joins_other_columns_only_where_it_helps(telling):
    (texts, tone), (size, noise) = reviews(300), np.random.default_rng(1).normal(size=(2, 300))
    y = size + 0.2 * noise + (tone if telling else 0)
    model = fit(corral.CorralRegressor, pd.DataFrame({"size": size, "review": texts}), y)
    assert model.scores_["y"].skill > 0.9
    assert bool(model.model_.vocabularies) == telling


@pytest.mark.parametrize(
    ("values", "kind", "read_as_ngrams"),
    [
        ([f"{first} {second}" for first in LATIN[:10] for second in LATIN[:10]] * 3, "category", True),
        (LATIN * 4, "category", False),
        ([f"{index * 7919:x}z{index}" for index in range(100)], "ignored", False),
        (reviews(100, CHINESE, "")[0], "text", True),
    ],
)
def test_which_columns_are_read_as_ngrams(values, kind, read_as_ngrams):
    (column,) = Schema.infer(pd.DataFrame({"v": values})).columns
    assert (column.kind, column.ngrams) == (kind, read_as_ngrams)


def test_a_time_limit_allows_for_the_length_of_texts():
    texts, tone = reviews(6000)
    answers = Answers([read_amounts(pd.Series(tone, name="y"))], np.ones(6000))
    assert 2000 < affordable_rows(answers, pd.DataFrame({"review": texts}), 1).sum() < 3500
    assert affordable_rows(answers, pd.DataFrame({"code": [f"k{row}" for row in range(6000)]}), 1).all()


def test_the_word_flags_of_a_format_1_model_are_still_read():
    saved = {
        "columns": [{"name": "v", "kind": "text", "note": "", "words": ["red", "wine"]}],
        "spelling": {},
        "scaling": {"centre": [0, 0], "spread": [1, 1], "low": [0, 0], "high": [1, 1]},
        "named": True,
    }
    features = Schema.from_json(saved).apply(pd.DataFrame({"v": ["Red wine", "white wine", None]}))
    np.testing.assert_array_equal(features.numbers, [[1, 1], [0, 1], [np.nan, np.nan]])
    assert features.texts is None
