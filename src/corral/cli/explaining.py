"""``corral explain``: a section's text, its experiment's results, and the lines to take away."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rich.cells import cell_len

from corral.cli.terminal import say, say_rows
from corral.guide import PHRASES, Section, all_sections, find_section

_WIDEST = 100
_HAN = "\u4e00-\u9fff"
_OPENING, _CLOSING = "（“", "，。、；：！？）”"
# Chinese may break between any two characters, unless that would strand a bracket or a stop.
_UNBREAKABLE = re.compile(rf"[{_OPENING}]*(?:[{_HAN}]|[^\s{_HAN}{_OPENING}{_CLOSING}]+)[{_CLOSING}]*\s*|.")


def explain_section(section: str | None, out: Path, language: str) -> None:
    """Explain the section with this number or name, and draw its figure in ``out``; or list them all."""
    if section is not None:
        _explain(find_section(section), out, language)
        return
    say_rows((each.number, each.names[0], each.text(language).title) for each in all_sections())
    say()
    say(PHRASES[language]["usage"])


def wrap(paragraph: str, width: int) -> Iterator[str]:
    """Lines of at most ``width`` terminal cells, of which a Chinese character takes two."""
    line = ""
    for piece in _UNBREAKABLE.findall(paragraph):
        if line and cell_len((line + piece).rstrip()) > width:
            yield line.rstrip()
            line = ""
        line += piece
    yield line.rstrip()


def _explain(section: Section, out: Path, language: str) -> None:
    from corral.guide.running import check_figure_path, run_experiment

    text, phrases, path = section.text(language), PHRASES[language], out / f"corral-{section.number}.png"
    check_figure_path(path)
    say(f"{section.number}  {text.title}")
    for heading, paragraphs in text.passages():
        _say_passage(heading, paragraphs)
    outcome = run_experiment(section)
    outcome.save(path)
    say()
    # Labels go last, where their length cannot push the numbers out of line.
    say_rows((*numbers, label) for label, *numbers in text.table(outcome.comparisons))
    _say_passage(f"{phrases['figure']}: {path}", [text.figure])
    _say_passage(phrases["code"], [phrases["given"]])
    say()
    for line in section.code.splitlines():
        say(line)  # not indented, so that it can be pasted


def _say_passage(heading: str, paragraphs: list[str]) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST) - 2
    say()
    say(heading)
    for number, paragraph in enumerate(paragraphs):
        if number:
            say()
        for line in wrap(paragraph, width):
            say(f"  {line}")
