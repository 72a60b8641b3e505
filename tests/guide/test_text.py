"""The lessons' text, their closing lines, and the pages that are made of them."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import corral
from corral.guide import PHRASES, all_sections, find_section

DOCS = Path(__file__).parents[2] / "docs"
HAN = re.compile("[\u4e00-\u9fff]")
each_section = pytest.mark.parametrize("section", all_sections(), ids=lambda section: section.number)


def make_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3))


def test_every_section_of_the_chapter_is_there_in_order():
    numbers = ["7", "7.1", "7.1.1", "7.1.2", "7.2", "7.3", "7.4", "7.5", "7.5.1"]
    assert [each.number for each in all_sections()] == numbers + [f"7.{n}" for n in range(6, 15)]


@each_section
def test_each_name_leads_to_its_own_section(section):
    for name in (section.number, *section.names, *(text.title for text in section.texts.values())):
        assert find_section(name) is find_section(name.upper().replace("-", " ")) is section


@each_section
def test_the_languages_match_paragraph_for_paragraph(section):
    english, chinese = (section.text(language).passages() for language in ("en", "zh"))
    for (_, originals), (_, translations) in zip(english, chinese, strict=True):
        assert len(originals) == len(translations) > 0
        assert not any(map(HAN.search, originals))
        assert all(map(HAN.search, translations))


def test_the_languages_share_their_phrases_and_others_are_refused():
    assert PHRASES["en"].keys() == PHRASES["zh"].keys()
    with pytest.raises(corral.CorralError, match="en and zh, but got 'fr'"):
        find_section("7").text("fr")


@each_section
def test_the_closing_lines_run_on_a_readers_model(section, monkeypatch):
    search = corral.search
    monkeypatch.setattr(corral, "search", lambda *given, **more: search(*given, **more | {"time_limit": 2}))
    monkeypatch.setattr(corral, "train", partial(corral.train, epochs=2))
    torch.manual_seed(0)
    x, y = torch.rand(60, 1, 6, 6), torch.arange(60) % 3
    given = {"model": make_model(), "data": (x[:45], y[:45]), "valid": (x[45:], y[45:]), "x": x, "y": y}
    given |= {"make_model": make_model, "unlabelled": torch.rand_like(x), "amounts": torch.rand(60)}
    exec(section.code, given)


def test_a_page_holds_the_lesson():
    section = find_section("7.8")
    page = runpy.run_path(str(DOCS / "guide/pages.py"))["page"](section, "zh", [])
    assert page.startswith("# 7.8 提前终止")
    assert all(part in page for part in (section.text("zh").when, section.code, "(../en/7.8.md)"))


def test_navigation_drops_missing_pages_and_adds_unlisted_ones():
    navigation = runpy.run_path(str(DOCS / "guide/pages.py"))["navigation"]
    listed = [{"Start": "index.md"}, {"Group": ["a.md", "later.md"]}]
    assert navigation(listed, {"a.md", "new.md"}) == [{"Group": ["a.md"]}, "new.md"]


def test_the_table_from_section_to_class_is_complete_and_true():
    table = (DOCS / "choosing.md").read_text(encoding="utf-8").partition("## From section to class")[2]
    named = set(re.findall(r"`(\w+)[`(]", table))
    assert set(corral.regularizers.__all__) <= named <= set(dir(corral))
    assert re.findall(r"^\| (7[.\d]*) ", table, re.MULTILINE) == [each.number for each in all_sections()]
