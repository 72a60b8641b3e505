"""Reading the sections' text, and finding a section by its number or a name."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from corral.errors import CorralError
from corral.guide.comparisons import Comparison
from corral.guide.phrases import PHRASES

_IMPORTS = {"copy.": "import copy\n", "torch.": "import torch\n", "nn.": "from torch import nn\n"}


@dataclass(frozen=True)
class Text:
    """A section in one language. Each line of a passage is a paragraph.

    Attributes:
        figure: What to see in the figure.
        rows: The label of each comparison, by its name.
    """

    language: str
    title: str
    what: str
    why: str
    when: str
    misread: str
    experiment: str
    figure: str
    rows: Mapping[str, str]

    def passages(self) -> list[tuple[str, list[str]]]:
        """Each heading with its paragraphs, up to where the results go."""
        return [
            (PHRASES[self.language][name], getattr(self, name).splitlines())
            for name in ("what", "why", "when", "misread", "experiment")
        ]

    def table(self, comparisons: Iterable[Comparison]) -> list[tuple[str, str, str]]:
        """The results as cells, under a row of headings."""
        phrases = PHRASES[self.language]
        table = [(phrases["quantity"], phrases["predicted"], phrases["measured"])]
        for row in comparisons:
            measured = f"{row.measured:.4g}" + ("" if row.agrees else f" {phrases['disagrees']}")
            table.append((self.rows[row.name].format(**row.settings), row.prediction, measured))
        return table


@dataclass(frozen=True)
class Section:
    """One section of the chapter.

    Attributes:
        names: What else it answers to.
        experiment: Its module in ``corral.guide.experiments``.
        code: The lines that apply it to the reader's own model.
    """

    number: str
    names: tuple[str, ...]
    experiment: str
    code: str
    texts: Mapping[str, Text]

    def text(self, language: str) -> Text:
        if language not in self.texts:
            raise CorralError(
                f"The guide is written in {' and '.join(self.texts)}, but got {language!r}. Choose either."
            )
        return self.texts[language]


@cache
def all_sections() -> tuple[Section, ...]:
    """Every section, in the chapter's order."""
    sections = [
        _read(file.name.removesuffix(".toml"), file.read_text(encoding="utf-8"))
        for file in (files("corral.guide") / "sections").iterdir()
        if file.name.endswith(".toml")
    ]
    return tuple(sorted(sections, key=lambda section: [int(part) for part in section.number.split(".")]))


def find_section(query: str) -> Section:
    """The section with this number, name or title. Case, spaces and hyphens do not count."""
    known = {
        _plain(name): (name, section)
        for section in all_sections()
        for name in (*(text.title for text in section.texts.values()), section.number, *section.names)
    }
    if _plain(query) in known:
        return known[_plain(query)][1]
    near = difflib.get_close_matches(_plain(query), [key for key in known if not key[0].isdigit()], 1)
    guess = f" Did you mean {known[near[0]][0]!r}?" if near else ""
    raise CorralError(
        f"A section is a number from 7 to {all_sections()[-1].number} or a name such as dropout, but got "
        f"{query!r}.{guess} Run corral explain alone to list them."
    )


def _read(number: str, source: str) -> Section:
    fields = tomllib.loads(source)
    imports = "".join(line for prefix, line in _IMPORTS.items() if prefix in fields["code"])
    code = f"{imports}\nimport corral\n\n{fields['code']}".strip()
    texts = {language: Text(language, **fields[language]) for language in PHRASES}
    return Section(number, tuple(fields["names"]), fields["experiment"], code, texts)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
