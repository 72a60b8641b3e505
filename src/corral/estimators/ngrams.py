"""Text as TF-IDF weights of its word and character n-grams. Only their hashes are kept."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from corral.data.cells import MIN_SAVED_ROWS

# Saved models depend on these settings. Punctuation, and marks for the start and the end, count as words.
# Characters also serve the scripts that put no space between words.
_ANALYZERS: tuple[dict[str, Any], ...] = (
    {
        "analyzer": "word",
        "ngram_range": (1, 2),
        "token_pattern": r"\w+|[^\w\s]",
        "preprocessor": "^ {} $".format,
    },
    {"analyzer": "char_wb", "ngram_range": (1, 4)},
)
_HASHES = 2**30
_LENGTH = 2.0  # of each row's vector, for each analyzer: as much as a category counts

_TEXTS_AT_ONCE = 2000


class Vocabulary(NamedTuple):
    """The n-grams that one analyzer keeps of one column: ascending hashes, and the weight of each."""

    hashes: np.ndarray
    idf: np.ndarray

    @classmethod
    def fit(cls, counts: sparse.csr_array, most: int) -> "Vocabulary":
        """The commonest n-grams of those that enough rows have."""
        hashes, rows = np.unique(counts.indices, return_counts=True)
        commonest = np.argsort(-rows, kind="stable")[: min(most, np.count_nonzero(rows >= MIN_SAVED_ROWS))]
        kept = np.sort(commonest)
        idf = np.log((1 + counts.shape[0]) / (1 + rows[kept])) + 1
        return cls(hashes[kept].astype(np.int32), idf.astype(np.float32))

    def apply(self, counts: sparse.csr_array) -> sparse.csr_array:
        columns = pd.Index(self.hashes).get_indexer(counts.indices)
        known = columns >= 0
        offsets = np.append(0, known.cumsum())[counts.indptr]
        values = (1 + np.log(counts.data[known])) * self.idf[columns[known]]
        rows = np.repeat(np.arange(counts.shape[0]), np.diff(offsets))
        values *= _LENGTH / np.sqrt(np.bincount(rows, values**2))[rows]
        return sparse.csr_array((values, columns[known], offsets), shape=(counts.shape[0], len(self.hashes)))


def fit_ngrams(
    texts: np.ndarray, training_rows: int, most: int
) -> tuple[list[Vocabulary], list[sparse.csr_array]]:
    """Vocabularies of ``most`` n-grams in all, from the first rows of ``texts``, and every row's n-grams."""
    vocabularies, blocks = [], []
    for column in texts.T:
        for analyzer in _ANALYZERS:
            counts = _count(column, analyzer)
            vocabularies.append(
                Vocabulary.fit(counts[:training_rows], most // (texts.shape[1] * len(_ANALYZERS)))
            )
            blocks.append(vocabularies[-1].apply(counts))
    return vocabularies, blocks


def apply_ngrams(texts: np.ndarray, vocabularies: Sequence[Vocabulary]) -> list[sparse.csr_array]:
    """A block of columns for each vocabulary."""
    readers = [(column, analyzer) for column in texts.T for analyzer in _ANALYZERS] if vocabularies else []
    return [each.apply(_count(*reader)) for each, reader in zip(vocabularies, readers, strict=True)]


def _count(texts: np.ndarray, analyzer: dict[str, Any]) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=_HASHES, lowercase=False, alternate_sign=False, norm=None, dtype=np.float32, **analyzer
    )
    index, distinct = pd.factorize(texts)
    starts = range(0, len(distinct), _TEXTS_AT_ONCE)
    blocks = [vectorizer.transform(distinct[start : start + _TEXTS_AT_ONCE]) for start in starts]
    return sparse.csr_array(sparse.vstack(blocks, "csr"))[index]
