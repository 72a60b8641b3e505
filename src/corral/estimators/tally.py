"""Scoring predictions a batch at a time, in constant memory."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from corral.tuning.tables.tasks import Amounts, Task


class Tally:
    """Running sums for one target. ``labels`` are its classes as text, or none for amounts.

    Attributes:
        rows: How many answers were scored.
        unknown: How many were left out for naming a class that the model does not have.
    """

    def __init__(self, task: Task, labels: Sequence[str]) -> None:
        self.task, self._labels = task, pd.Index(labels)
        self.rows = self.unknown = 0
        self._loss = self._hits = self._sum = self._squares = 0.0

    def add(self, predictions: np.ndarray, answers: np.ndarray) -> None:
        """``answers`` are labels or numbers, with gaps."""
        present = ~pd.isna(answers)
        predictions, answers = predictions[present], answers[present]
        if isinstance(self.task, Amounts):
            standardised = (answers - self.task.centre) / self.task.spread
            self._sum += standardised.sum()
            self._squares += standardised @ standardised
        else:
            answers = self._labels.get_indexer(answers)
            self.unknown += int((answers < 0).sum())
            predictions, answers = predictions[answers >= 0], answers[answers >= 0]
            self._hits += (predictions.argmax(1) == answers).sum()
        self.rows += len(answers)
        self._loss += self.task.row_losses(predictions, answers).sum()

    @property
    def loss(self) -> float:
        return self.task.from_mean_loss(self._loss / self.rows)

    @property
    def skill(self) -> float:
        """Accuracy or R²."""
        if not isinstance(self.task, Amounts):
            return self._hits / self.rows
        variation = self._squares - self._sum**2 / self.rows
        return 1 - self._loss / variation if variation > 1e-12 else float(self._loss == 0)
