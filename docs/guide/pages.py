"""The MkDocs hook that writes a page for each section and language, with its experiment's results."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from corral.guide import PHRASES, Comparison, Section, all_sections, find_section
from corral.guide.running import run_experiment

if TYPE_CHECKING:
    from mkdocs.config.defaults import MkDocsConfig
    from mkdocs.structure.files import Files

INDEX = "guide/index.md"
HEADINGS = {"en": "The chapter, explained", "zh": "逐节讲解（中文）"}


def on_files(files: "Files", config: "MkDocsConfig") -> "Files":
    from mkdocs.structure.files import File

    menus: dict[str, list[str]] = {language: [] for language in PHRASES}
    for section in all_sections():
        comparisons, picture = _results(section.number)
        files.append(File.generated(config, f"guide/figures/{section.number}.png", content=picture))
        for language, menu in menus.items():
            menu.append(f"guide/{language}/{section.number}.md")
            files.append(File.generated(config, menu[-1], content=page(section, language, comparisons)))
    menus["en"].insert(0, INDEX)
    guide = [{HEADINGS[language]: menu} for language, menu in menus.items()]
    config.nav = navigation([*config.nav, *guide], {file.src_uri for file in files.documentation_pages()})
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != INDEX:
        return markdown
    rows = [
        (each.number, *(f"[{each.text(code).title}]({code}/{each.number}.md)" for code in PHRASES))
        for each in all_sections()
    ]
    header = ("Section", *(phrases["language"] for phrases in PHRASES.values()))
    introduction, _heading, rest = markdown.partition("\n## ")
    return f"{introduction}\n{_table([header, *rows])}\n\n## {rest}"


def page(section: Section, language: str, comparisons: list[Comparison]) -> str:
    text, phrases = section.text(language), PHRASES[language]
    command = f"corral explain {section.number}" + ("" if language == "en" else f" --lang {language}")
    others = [f"[{PHRASES[c]['language']}](../{c}/{section.number}.md)" for c in PHRASES if c != language]
    blocks = [f"# {section.number} {text.title}", " · ".join([f"`{command}`", *others])]
    for heading, paragraphs in text.passages():
        blocks += [f"## {heading}", *paragraphs]
    blocks += [
        _table(text.table(comparisons)),
        f"![{text.title}](../figures/{section.number}.png)",
        text.figure,
    ]
    blocks += [f"## {phrases['code']}", phrases["given"], f"```python\n{section.code}\n```"]
    return "\n\n".join(blocks) + "\n"


def navigation(entries: list[Any], pages: set[str]) -> list[Any]:
    """``entries`` without the pages that do not exist, and then the pages that they leave out."""
    unlisted = set(pages)

    def existing(entries: list[Any]) -> Iterator[Any]:
        for entry in entries:
            ((title, target),) = entry.items() if isinstance(entry, dict) else [(None, entry)]
            if isinstance(target, list):
                yield {title: list(existing(target))}
            elif target in pages:
                unlisted.discard(target)
                yield entry

    return [*existing(entries), *sorted(unlisted)]


@cache
def _results(number: str) -> tuple[list[Comparison], bytes]:
    """Kept, so that ``mkdocs serve`` runs each experiment once."""
    outcome = run_experiment(find_section(number))
    return outcome.comparisons, outcome.png()


def _table(rows: list[Any]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
