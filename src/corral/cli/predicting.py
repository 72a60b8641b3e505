"""``corral predict``: stream a file through a model, and say how it went."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from corral.cli.options import Reading
from corral.cli.summaries import figure, say_skipped
from corral.cli.terminal import say, say_rows
from corral.data.cells import counted
from corral.data.images import is_image_data
from corral.data.predictions import STANDARD_OUTPUT, check_predictions_path
from corral.data.spelling import Spelling, marker_texts
from corral.errors import CorralError
from corral.estimators import CorralImageClassifier, load
from corral.estimators.streaming import IMAGE_COLUMN, predict_images, predict_table


def predict_data(model: Path, data: Path, out: Path, keep: list[str], reading: Reading) -> None:
    images = is_image_data(data)
    check_predictions_path(out, inputs=[data], keep=[IMAGE_COLUMN] if images else keep)
    estimator = load(model)
    if images != isinstance(estimator, CorralImageClassifier):
        needed = "a table" if images else "images"
        raise CorralError(
            f"The model in {str(model)!r} needs {needed}, which {str(data)!r} is not. Check both paths."
        )
    if not images:
        spelling = Spelling(marker_texts(reading.na_values or ()), reading.decimal, reading.day_first)
        done = predict_table(estimator, data, out, keep=keep, options=reading.file_options, spelling=spelling)
    elif keep or reading != Reading():
        raise CorralError("--keep and the options for reading are for tables. Leave them out for images.")
    else:
        done = predict_images(estimator, data, out)

    is_piped = str(out) == STANDARD_OUTPUT
    with redirect_stdout(sys.stderr if is_piped else sys.stdout):
        say(f"Wrote {counted(done.rows, 'row')} to {'standard output' if is_piped else out}")
        for note in done.notes:
            say(f"Note: {note}")
        say_skipped(done.skipped)
        for name, score in done.scores.items():
            if score.rows:
                say(f"Score for {name!r} on the {counted(score.rows, 'row')} with an answer:")
                task = score.task
                say_rows([(task.loss_name, figure(score.loss)), (task.skill_name, f"{score.skill:z.3f}")])
