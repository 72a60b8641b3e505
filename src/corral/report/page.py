"""A report as one HTML file."""

from functools import partial
from importlib.resources import files

from corral.data.atomic import PathLike, replacing_file
from corral.data.ownership import check_replaceable
from corral.report import wording
from corral.report.contents import Findings, Report
from corral.validation.estimates import Interval

_MARK = b'<meta name="generator" content="Corral report">'
_TARGETS_WITH_PLOTS = 3


def check_destination(path: PathLike) -> None:
    """Fail now if a report could not be written at ``path``."""
    check_replaceable(path, _MARK, "report")


def write_page(report: Report, path: PathLike) -> None:
    html = render(report)
    check_destination(path)
    with replacing_file(path) as draft:
        draft.write_text(html, encoding="utf-8", errors="replace")


def render(report: Report) -> str:
    import jinja2

    from corral.report import figures

    folder = files("corral.report")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": wording.number, "percent": "{:.0%}".format, "total": sum}
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        report=report,
        style=(folder / "page.css").read_text("utf-8"),
        words=wording,
        figures=figures,
        whisker=_whisker,
        targets_with_plots=_TARGETS_WITH_PLOTS,
    )


def _whisker(findings: Findings, gain: Interval) -> dict[str, float]:
    """Where an interval and zero lie, in percent, on an axis that all of a target's effects share."""
    ends = [0.0, *(end for effect in (findings.overall, *findings.effects) for end in effect.gain)]
    place = partial(_place, min(ends), max(ends))
    return {name: place(value) for name, value in (gain._asdict() | {"zero": 0.0}).items()}


def _place(low: float, high: float, value: float) -> float:
    return round(3 + 94 * (value - low) / (high - low or 1), 2)
