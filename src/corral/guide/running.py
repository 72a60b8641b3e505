"""Running a section's experiment, and saving its figure."""

import io
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import matplotlib.style
import torch
from matplotlib.figure import Figure

from corral.core.randomness import seeded
from corral.data.atomic import replacing_file
from corral.data.ownership import check_replaceable
from corral.guide.catalogue import Section
from corral.guide.comparisons import Comparison
from corral.guide.drawing import STYLE

_MARK = "corral explain"


@dataclass(frozen=True)
class Outcome:
    """What an experiment measured, and its figure."""

    comparisons: list[Comparison]
    figure: Figure

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.style.context(STYLE, after_reset=True):
            self.figure.savefig(buffer, format="png", dpi=130, metadata={"Software": _MARK})
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        picture = self.png()
        check_figure_path(path)  # a file may have appeared there during the experiment
        with replacing_file(path) as draft:
            draft.write_bytes(picture)


def check_figure_path(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but a figure from here."""
    check_replaceable(path, f"Software\0{_MARK}".encode(), "figure")


def run_experiment(section: Section, seed: int = 0) -> Outcome:
    """Run it on one thread, which for models this small is the fastest. Global state is left alone."""
    experiment = import_module(f"corral.guide.experiments.{section.experiment}")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with seeded(seed), matplotlib.style.context(STYLE, after_reset=True):
            figure = Figure()
            return Outcome(list(experiment.run(figure)), figure)
    finally:
        torch.set_num_threads(threads)
