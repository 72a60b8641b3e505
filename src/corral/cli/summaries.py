"""What ``fit`` says before and after training."""

from collections import Counter
from pathlib import Path
from typing import Any

from corral.cli.terminal import say, say_rows
from corral.data.cells import counted, quoted
from corral.data.roles import TrainingTable

_LISTED_COLUMNS = 100


def say_table(path: Path, table: TrainingTable) -> None:
    size = f"{counted(len(table.X), 'row')} and {counted(len(table.layout.columns), 'column')}"
    say("; ".join([f"Read {size} from {path.name}", *table.layout.notes]))
    say_skipped(table.layout.skipped)
    columns = table.schema.columns
    if len(columns) > _LISTED_COLUMNS:  # keep those that a reader would most want to check
        kinds = Counter(column.kind for column in columns)
        say("  By kind: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common()))
        columns = tuple(column for column in columns if column.kind != kinds.most_common(1)[0][0])
    say_rows((column.name, column.note) for column in columns[:_LISTED_COLUMNS])
    say()
    for target in table.targets:
        classes = f" into {quoted(target.classes)}" if target.classes else ""
        say(f"Target {target.name!r}: {target.task}{classes} ({target.reason}; --task overrides)")
    if table.unlabelled:
        say(f"Found {counted(table.unlabelled, 'unlabelled row')}, to use if validation shows a gain.")


def say_skipped(rows: list[str]) -> None:
    if rows:
        say(f"Skipped as not data: {quoted(rows, 10)}")


def say_outcome(estimator: Any) -> None:
    for name, score in estimator.scores_.items():
        say()
        if score is None:
            say(f"There are too few rows to estimate how well {name!r} is predicted.")
            continue
        say(f"Estimated score for {name!r} on new data, from {score.rows:,} held out:")
        low, high = score.interval
        say_rows(
            [
                ("", "model", "constant predictor"),
                (
                    score.loss_name,
                    f"{figure(score.loss)} ({figure(low)} to {figure(high)})",
                    figure(score.constant_loss),
                ),
                (score.skill_name, f"{score.skill:z.3f}", f"{score.constant_skill:z.3f}"),
            ]
        )
    say()
    chosen = [(", ".join(map(repr, each)) or "no regularizer", share) for each, share in estimator.recipes_]
    chosen += [(str(member), share) for member, share in getattr(estimator, "linear_members_", [])]
    say("Recipes chosen, with their shares:" if chosen else "No model beat a constant prediction.")
    say_rows((f"{share:4.0%}", name) for name, share in sorted(chosen, key=lambda pair: -pair[1]))
    for note in estimator.training_notes_ if hasattr(estimator, "schema_") else estimator.notes_:
        say(note)


def figure(value: float) -> str:
    """Four significant digits, without an exponent at everyday sizes."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:z.4g}"
