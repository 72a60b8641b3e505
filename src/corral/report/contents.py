"""Everything that a report shows, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from corral.data.atomic import PathLike
from corral.validation.estimates import Interval

if TYPE_CHECKING:
    import pandas as pd

Fit = Literal["overfits", "underfits", "neither"]


class Skill(NamedTuple):
    """A second measure, such as accuracy, beside what a constant predictor gets."""

    name: str
    value: float
    constant: float


@dataclass(frozen=True)
class Effect:
    """How far the validation loss rises when ``part`` is switched off."""

    part: str
    gain: Interval

    @property
    def verdict(self) -> Literal["helped", "hurt", "no measurable effect"]:
        return "helped" if self.gain.low > 0 else "hurt" if self.gain.high < 0 else "no measurable effect"


@dataclass(frozen=True)
class Curve:
    """A network's losses as it trains, and the step at which its validation loss was best."""

    steps: Sequence[int]
    training: Sequence[float]
    held_out: Sequence[float]
    stop: int


class Decomposition(NamedTuple):
    """A loss in two parts, each as a share of the plain network's loss. Bias includes the labels' noise."""

    bias: float
    variance: float


@dataclass(frozen=True)
class StrengthCurve:
    """Held-out loss as one regularizer's strength varies. Intervals are paired with ``chosen``."""

    part: str
    strengths: Sequence[float]
    losses: Sequence[Interval]
    chosen: float


@dataclass(frozen=True)
class Findings:
    """What the experiments showed for one target.

    Attributes:
        estimate: The delivered model's loss on new data.
        has_skill: Whether it beats a constant predictor by more than noise.
        fit: What the unregularized network does.
        ablated_loss: The loss with the whole recipe in the report's own runs, which effects add to.
        overall: The whole recipe against none, both stopped at their best.
        curves: For ``"plain"`` and ``"regularized"``, as is ``decompositions``.
        separable: Whether the plain network gets every training row's class right.
        calibration: Columns ``confidence``, ``accuracy`` and ``rows``, as in the two fields below.
        residuals: ``predicted`` and ``residual``.
        classes: ``name``, ``rows`` and ``recall``.
    """

    target: str
    loss_name: str
    estimate: Interval
    constant_loss: float
    has_skill: bool
    skill: Skill | None
    fit: Fit
    ablated_loss: float
    overall: Effect
    effects: Sequence[Effect]
    curves: Mapping[str, Curve]
    decompositions: Mapping[str, Decomposition]
    strengths: Sequence[StrengthCurve]
    separable: bool
    calibration: Mapping[str, Sequence[float]] | None = None
    residuals: Mapping[str, Sequence[float]] | None = None
    classes: Mapping[str, Sequence[Any]] | None = None


@dataclass(frozen=True)
class Constraints:
    """How far the data pins the weights down (section 7.3).

    Attributes:
        columns: How many numeric inputs there are, and ``rank`` how many are independent; 0 for tokens.
        remedies: The recipe's parts that keep the weights finite.
    """

    rows: int
    weights: int
    columns: int
    rank: int
    remedies: Sequence[str]


@dataclass(frozen=True)
class Selection:
    """The inputs that an L1 penalty kept, with their relative sizes, and those that it set to zero."""

    penalty: str
    kept: Mapping[str, float]
    dropped: Sequence[str]


@dataclass(frozen=True)
class Candidate:
    """One kind of model: its validation loss alone, on so many rows, and its weight in the ensemble."""

    name: str
    loss: float
    accuracy: float
    rows: int
    weight: float


@dataclass(frozen=True)
class BackboneFindings:
    """What a pretrained backbone bought, from the out-of-fold predictions of the fit.

    Attributes:
        candidates: The probes, and last the built-in network if it was trained.
        ablated_loss: The loss of the delivered model, which effects add to.
        overall: The delivered model against the best that there is without the backbone.
    """

    name: str
    licence: str
    candidates: Sequence[Candidate]
    network_weight: float
    ablated_loss: float
    overall: Effect
    effects: Sequence[Effect]


class Mistake(NamedTuple):
    """A wrong prediction by a model that had not seen the example, which a file name or a row identifies."""

    example: str
    label: str
    predicted: str
    confidence: float


@dataclass(frozen=True, repr=False)
class Report:
    """What each regularizer bought. ``save`` writes the page, and ``frames`` gives its figures as data.

    Attributes:
        subject: What was trained, on what.
        findings: One for each target.
        code: The recipe, to paste.
        notes: What was decided along the way, and how the figures were measured.
        mistakes: The most confident ones first.
    """

    subject: str
    findings: Sequence[Findings]
    code: str
    constraints: Constraints | None = None
    selection: Selection | None = None
    notes: Sequence[str] = ()
    backbone: BackboneFindings | None = None
    mistakes: Sequence[Mistake] = ()

    def save(self, path: PathLike) -> None:
        """Write the page whole or not at all, in place of nothing or of an earlier report."""
        from corral.report.page import write_page

        write_page(self, path)

    def to_html(self) -> str:
        """The page, which needs no other file and holds no script."""
        from corral.report.page import render

        return render(self)

    def frames(self) -> dict[str, "pd.DataFrame"]:
        """Each figure of the page as a data frame."""
        import pandas as pd

        pieces: dict[str, list[pd.DataFrame]] = {}
        for findings in self.findings:
            for name, rows in _tables(findings):
                pieces.setdefault(name, []).append(pd.DataFrame(rows).assign(target=findings.target))
        if self.selection is not None:
            sizes = {**self.selection.kept, **dict.fromkeys(self.selection.dropped, 0.0)}
            pieces["features"] = [pd.DataFrame({"feature": list(sizes), "size": list(sizes.values())})]
        if self.backbone is not None:
            pieces["candidates"] = [pd.DataFrame(map(asdict, self.backbone.candidates))]
            pieces["backbone"] = [pd.DataFrame(_effect_rows(self.backbone))]
        if self.mistakes:
            pieces["mistakes"] = [pd.DataFrame(self.mistakes)]
        return {name: pd.concat(parts, ignore_index=True) for name, parts in pieces.items()}

    def __repr__(self) -> str:
        from corral.report.wording import backbone_verdict, verdict

        backbone = [] if self.backbone is None else [backbone_verdict(self.backbone)]
        return "\n".join([self.subject, *backbone, *(" ".join(verdict(each)) for each in self.findings)])


def _effect_rows(findings: Findings | BackboneFindings) -> list[dict[str, Any]]:
    effects = [findings.overall, *findings.effects]
    return [{"part": each.part, **each.gain._asdict(), "verdict": each.verdict} for each in effects]


def _tables(findings: Findings) -> list[tuple[str, Any]]:
    tables: list[tuple[str, Any]] = [
        ("effects", _effect_rows(findings)),
        ("bias_variance", [{"network": n, **d._asdict()} for n, d in findings.decompositions.items()]),
        *(("curves", {"network": name, **asdict(curve)}) for name, curve in findings.curves.items()),
    ]
    for curve in findings.strengths:
        points = zip(curve.strengths, curve.losses, strict=True)
        tables.append(("strengths", [{"part": curve.part, "strength": s, **i._asdict()} for s, i in points]))
    optional = {name: getattr(findings, name) for name in ("calibration", "residuals", "classes")}
    return tables + [(name, columns) for name, columns in optional.items() if columns]
