"""The commands and their arguments. Each imports what it needs only when it runs, so help is instant."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from corral import __version__
from corral.cli.options import DayFirst, Decimal, Delimiter, Encoding, Header, NaValue, Reading, Sheet

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


class Effort(StrEnum):
    FAST = "fast"
    DEFAULT = "default"
    HIGH = "high"


class Language(StrEnum):
    ENGLISH = "en"
    CHINESE = "zh"


class Task(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"


def _columns(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="COLUMN", help=text)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"corral {__version__}")
        raise typer.Exit


@app.callback()
def corral(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Well-regularized neural networks for tables and images."""


@app.command()
def fit(
    data: Annotated[Path, typer.Argument(help="A table, a folder of class folders, or an .npz of images.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to save the model in.")],
    target: Annotated[
        list[str] | None,
        _columns("What to predict: a name or, with no header, a position from 0. Repeatable."),
    ] = None,
    effort: Annotated[
        Effort, typer.Option(help="How many networks to train, and how long.")
    ] = Effort.DEFAULT,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="A limit on the fitting.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="One seed gives one model.")] = 0,
    report: Annotated[bool, typer.Option(help="Write report.html in the model's folder.")] = True,
    backbone: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FOLDER|none",
            help="The pretrained model for images; facebook/dinov2-small by default, for photographs.",
        ),
    ] = None,
    task: Annotated[
        list[Task] | None,
        typer.Option(metavar="classification|regression", help="Once, or once for each target."),
    ] = None,
    drop: Annotated[list[str] | None, _columns("A column to leave out. Repeatable.")] = None,
    group: Annotated[str | None, _columns("Rows that share its value are held out together.")] = None,
    time_column: Annotated[str | None, _columns("Validate on later rows than those trained on.")] = None,
    embargo: Annotated[
        str | None,
        typer.Option(help="With --time-column: time not trained on before each validation block, as in 48h."),
    ] = None,
    categorical: Annotated[list[str] | None, _columns("Read it as categories. Repeatable.")] = None,
    numeric: Annotated[list[str] | None, _columns("Read it as numbers. Repeatable.")] = None,
    na_value: NaValue = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    sheet: Sheet = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to train: auto, cpu or cuda.")] = "auto",
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="How many cores to use; all by default.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Train on the workers of this Dask scheduler.")
    ] = None,
) -> None:
    """Fit a model, and estimate how well it does on new data."""
    from corral.cli.fitting import FitRequest, fit_data
    from corral.data.roles import Roles

    roles = Roles(target or [], task or [], drop or [], group, time_column, categorical or [], numeric or [])
    reading = Reading(na_value, decimal, day_first, encoding, delimiter, header, sheet)
    settings = {
        "effort": effort.value,
        "time_limit": time_limit,
        "random_state": seed,
        "device": device,
        "n_jobs": jobs,
    }
    fit_data(FitRequest(data, out, roles, reading, settings, report, scheduler, embargo, backbone))


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="The folder that fit wrote.")],
    data: Annotated[Path, typer.Argument(help="A table, or a folder of images.")],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file, or - for standard output."),
    ],
    keep: Annotated[
        list[str] | None, _columns("A column to copy to the output, such as an ID. Repeatable.")
    ] = None,
    na_value: NaValue = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    sheet: Sheet = None,
) -> None:
    """Predict each row or image, and score the predictions if the answers are there."""
    from corral.cli.predicting import predict_data

    predict_data(
        model,
        data,
        out,
        keep or [],
        Reading(na_value, decimal, day_first, encoding, delimiter, header, sheet),
    )


@app.command()
def explain(
    section: Annotated[
        str | None, typer.Argument(help="A number such as 7.8, or a name such as dropout.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to draw the figure in.")] = Path(),
    lang: Annotated[Language, typer.Option(help="English or Simplified Chinese.")] = Language.ENGLISH,
) -> None:
    """Explain a section of the chapter by running it. With no section, list them."""
    from corral.cli.explaining import explain_section

    explain_section(section, out, lang.value)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to save the model in.")] = Path(
        "corral-demo"
    ),
) -> None:
    """Fit, report and predict on data that ships with scikit-learn."""
    from corral.cli.demonstration import run_demo

    run_demo(out)
