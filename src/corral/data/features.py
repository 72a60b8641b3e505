"""A table as arrays for a network."""

from dataclasses import dataclass, field

import numpy as np

MISSING_CODE = 0
RARE_CODE = 1
FIRST_LEVEL_CODE = 2


@dataclass(frozen=True, eq=False)
class Features:
    """Scaled numbers and category codes, with counts by column name of what was odd about the rows.

    Attributes:
        numbers: float32 [rows, p]; NaN is a missing value and all else is finite.
        codes: int32 [rows, c]; 0 is missing, 1 a rare or unseen level, 2 and up the levels by falling count.
        unseen: cells whose category the schema does not hold, being new or too rare in training.
        far_out: cells further outside the training range than that range is wide. They are clipped there.
        unreadable: cells of a number or date column that were neither, and count as missing.
        examples: the first such cell of each column, as its row and its text.
        doubts: a sentence on each column that may not have been read as it was meant.
        texts: object [rows, t], if any columns are read as n-grams: folded text, which is empty if missing.
    """

    numbers: np.ndarray
    codes: np.ndarray
    unseen: dict[str, int] = field(default_factory=dict)
    far_out: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    texts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice | list[int]) -> "Features":
        """Some of the rows, without the counts."""
        texts = None if self.texts is None else self.texts[rows]
        return Features(self.numbers[rows], self.codes[rows], texts=texts)
