"""scikit-learn estimators for tables."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from corral.core import Recipe
from corral.data.features import FIRST_LEVEL_CODE, Features
from corral.data.frames import column_at, match_columns, names_of
from corral.data.schema import Schema, as_frame
from corral.data.spelling import Spelling, marker_texts
from corral.data.splits import group_codes
from corral.data.targets import target_columns
from corral.errors import CorralError
from corral.estimators.base import CorralEstimator
from corral.estimators.labels import (
    TargetColumn,
    read_amounts,
    read_classes,
    read_weights,
    target_frame,
    without_markers,
)
from corral.estimators.preparation import Answers, Rows, affordable_rows, rows_like
from corral.estimators.saving import PathLike
from corral.estimators.table_format import TableModel
from corral.estimators.table_notes import InputCheck, describe_table, name_warnings, training_warnings, warn
from corral.models.linear import LinearOrigin
from corral.report.contents import Report
from corral.report.page import check_destination
from corral.training.budget import Budget
from corral.validation.estimates import Score

_MANY_RARE = 0.2  # of a column's rows


class CorralTableModel(CorralEstimator):
    """Predicts any mix of targets from a table: regression for numeric columns of ``y``, else classes.

    It trains networks and penalised linear models on several folds, averages those that do best out of fold,
    and calibrates that ensemble. ``CorralClassifier`` and ``CorralRegressor`` fix the kind of target.

    Attributes:
        schema_: How each column is read.
        scores_: By target, the estimated loss on new rows. Each validation row is scored by an
            ensemble that was chosen without it.
        recipes_: The recipes of the ensemble's networks with their weights, largest first.
        linear_members_: Likewise its linear models, each with the fields ``l1``, ``l2`` and ``reads_text``.
            The weight that neither list has goes to the constant prediction.
        n_unlabelled_: How many rows had every target blank. It is not saved.
        notes_: All that ``fit`` has to say: ``training_notes_``, its warnings, and how it read each column.
            They are saved with the model, and so quote no text that fewer than three rows have.
        training_notes_: Plain sentences on any rows that were not learned from as usual. They are not saved
            apart from ``notes_``.
    """

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        times: Any = None,
        embargo: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        categorical: Iterable[object] = (),
        numeric: Iterable[object] = (),
        na_values: object = (),
        day_first: bool | None = None,
        decimal: str | None = None,
        schema: Schema | None = None,
        notes: Sequence[str] = (),
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Fit the model. After Ctrl-C, it holds the best model so far as the interrupt goes on.

        Args:
            X: A data frame or an array, as it comes, or a list of texts.
            y: One target, or a column for each. A missing value leaves that target out for that row.
                Rows with no target at all are learned from as far as validation shows that they help.
            groups: Rows of one group are held out together.
            times: Each row's time, to validate on later rows than those trained on.
            embargo: How much time before each validation block is not trained on.
            X_val: With ``y_val``, rows to select and score on in place of folds. They are never trained on.
            categorical: Columns to read as categories, by name, or by position in an array.
            numeric: Columns to read as numbers, whatever they look like.
            na_values: Markers of a missing value in ``X`` and ``y``, such as -200, besides the usual ones.
            day_first: How to read 01/02/2024, if the table's other dates do not show it.
            decimal: ``"."`` or ``","``, to read 1,234, if the table's other numbers do not show it.
            schema: How to read the columns, in place of the five arguments above.
            notes: Sentences of the caller's, such as how a file was read, to keep in ``notes_``.
            checkpoint: A file of finished trials, from which a fit with the same seed resumes after a kill.

        Warns:
            CorralWarning: For anything about the data that may make the model or its score wrong.
        """
        from corral.estimators.table_training import train_table  # predicting needs none of that

        self._check_parameters()
        budget, frame = Budget(self.time_limit), as_frame(X)
        spelling = Spelling(marker_texts(na_values), decimal)
        targets = [self._read_target(cells, spelling) for _, cells in target_frame(y, len(frame)).items()]
        answers = Answers(targets, read_weights(sample_weight, len(frame)), groups, times)
        unlabelled, sampling = int(answers.unlabelled.sum()), []
        if not (keep := affordable_rows(answers, frame, self.time_limit)).all():
            frame, answers = frame[keep], answers.where(keep)
            sampling.append(f"The time limit allowed a sample of {len(frame):,} of the {len(keep):,} rows.")
        written = [target.as_text() for target in answers.targets]
        if schema is None:
            schema = Schema.infer(
                frame,
                target_columns(written),
                na_values=na_values,
                day_first=day_first,
                decimal=decimal,
                categorical=categorical,
                numeric=numeric,
            )
        rows = Rows(schema.apply(frame), answers)
        valid = _validation_rows(schema, targets, X_val, y_val, sample_weight_val, spelling)
        check = InputCheck(schema, rows.features)
        doubts = training_warnings(frame, schema, rows.features, written)
        if valid is not None:
            doubts += [
                f"In X_val: {each}" for each in InputCheck(schema, valid.features).warnings(quote=False)
            ]
        warn([*check.misread(), *doubts])
        reading = [*check.misread(quote=False), *doubts, *notes, *describe_table(schema, written)]
        identifiers = _rare_identifiers(schema, frame)
        with budget.interruptible():
            self.model_, found = train_table(
                self,
                schema,
                rows,
                valid,
                budget,
                embargo=embargo,
                checkpoint=checkpoint,
                identifiers=identifiers,
            )
            self._flat_target = np.asarray(y).ndim == 1
            self.n_unlabelled_, self.training_notes_ = unlabelled, [*sampling, *found.notes]
            self.notes_ = [*self.training_notes_, *found.warnings, *reading]
            warn(found.warnings)
        return self

    def predict(self, X: Any) -> Any:
        """A data frame with one column for each target."""
        return pd.DataFrame(dict(zip(self.target_names_, self._decide(self._predict_all(X)), strict=True)))

    def predict_features(self, features: Features) -> list[np.ndarray]:
        """For rows from ``schema_.apply``: each target's probabilities ``[rows, classes]`` or values."""
        check_is_fitted(self)
        return self.model_.predict(features)

    def report(
        self,
        path: PathLike | None,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        times: Any = None,
        embargo: Any = None,
    ) -> Report:
        """Measure what each regularizer bought, on the rows of the fit. Write the page, given a path."""
        from corral.estimators.table_report import table_report

        if path is not None:
            check_destination(path)
        report = table_report(self, X, y, sample_weight, groups=groups, times=times, embargo=embargo)
        if path is not None:
            report.save(path)
        return report

    @property
    def schema_(self) -> Schema:
        return self.model_.schema

    @property
    def target_names_(self) -> list[str]:
        return list(self.model_.names)

    @property
    def scores_(self) -> dict[str, Score | None]:
        return dict(zip(self.model_.names, self.model_.scores, strict=True))

    @property
    def recipes_(self) -> list[tuple[Recipe, float]]:
        return self.model_.recipes

    @property
    def linear_members_(self) -> list[tuple[LinearOrigin, float]]:
        return self.model_.linear_members

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.schema_.named:
            raise AttributeError("The training data had no column names.")
        return np.array([column.name for column in self.schema_.columns], object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    def _is_regression(self, cells: pd.Series) -> bool:
        return cells.dtype.kind in "iuf"

    def _read_target(self, cells: pd.Series, spelling: Spelling) -> TargetColumn:
        if self._is_regression(cells):
            return read_amounts(cells, spelling)
        return read_classes(without_markers(cells, spelling.na_values))

    def _predict_all(self, X: Any) -> list[np.ndarray]:
        check_is_fitted(self)
        frame = as_frame(X)
        features = self.schema_.apply(frame)
        warn([*name_warnings(self, self.schema_, frame), *InputCheck(self.schema_, features).warnings()])
        return self.predict_features(features)

    def _decide(self, predictions: list[np.ndarray]) -> list[np.ndarray]:
        return [
            values if classes is None else classes[values.argmax(1)]
            for values, classes in zip(predictions, self.model_.classes, strict=True)
        ]

    def _predict_array(self, X: Any) -> np.ndarray:
        """Predictions in the shape that ``y`` had."""
        columns = self._decide(self._predict_all(X))
        if len({column.dtype for column in columns}) > 1:
            columns = [column.astype(object) for column in columns]
        return columns[0] if self._flat_target else np.column_stack(columns)

    def _export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = self.model_.export()
        return settings | {"flat_target": self._flat_target, "notes": self.notes_}, tensors

    def _restore(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.model_, self._flat_target = TableModel.restore(settings, tensors), settings["flat_target"]
        self.notes_ = settings.get("notes", [])


class CorralClassifier(ClassifierMixin, CorralTableModel):
    """A calibrated ensemble of regularized networks for classes: one target, several, or multi-label.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> corral.CorralClassifier("fast", random_state=0).fit(X, y).predict(X[:2]).tolist()
        [0, 0]
    """

    @property
    def classes_(self) -> Any:
        """The labels in the order of ``predict_proba``; for several targets, a list of these."""
        classes = self.model_.classes
        return classes[0] if len(classes) == 1 else list(classes)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        return self._predict_array(X)

    def predict_proba(self, X: Any) -> Any:
        """Probabilities ``[rows, classes]``; for several targets, a list of these."""
        probabilities = self._predict_all(X)
        return probabilities[0] if len(probabilities) == 1 else probabilities

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _is_regression(self, cells: pd.Series) -> bool:
        return False


class CorralRegressor(RegressorMixin, CorralTableModel):
    """An ensemble of regularized networks for one numeric target or several.

    Predictions leave the range of the training targets only where validation supports it.
    """

    def predict(self, X: Any) -> np.ndarray:
        """The expected value of each row."""
        return self._predict_array(X)

    def _is_regression(self, cells: pd.Series) -> bool:
        return True


def _rare_identifiers(schema: Schema, frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """Full codes for columns such as patients seen twice, whose rare values the schema gives one code."""
    names = [column.name for column in schema.columns if column.rare_share > _MANY_RARE]
    return {
        name: FIRST_LEVEL_CODE + group_codes(column_at(frame, position))
        for name, position in zip(names, match_columns(names, names_of(frame)), strict=True)
        if position is not None
    }


def _validation_rows(
    schema: Schema, like: list[TargetColumn], X: Any, y: Any, weights: Any, spelling: Spelling
) -> Rows | None:
    if X is None and y is None:
        return None
    if X is None or y is None:
        raise CorralError("A validation set needs both X_val and y_val, but only one was given.")
    if spelling.na_values:
        y = target_frame(y, len(as_frame(X))).apply(without_markers, markers=spelling.na_values)
    names, classes = [target.name for target in like], [target.classes for target in like]
    return rows_like(schema, names, classes, X, y, weights, "y_val")
