"""``corral explain`` as a reader meets it."""

from pathlib import Path

import pytest
from PIL import Image
from rich.cells import cell_len

from corral.cli.explaining import wrap
from corral.guide import all_sections, find_section
from tests.cli.conftest import corral_command  # noqa: F401
from tests.test_imports import libraries_after


@pytest.fixture
def explain(request):
    command = request.getfixturevalue("corral_command")
    return lambda arguments="": command(f"explain {arguments}")


@pytest.mark.parametrize("language", ["en", "zh"])
def test_with_no_section_it_lists_them(explain, language):
    status, out, _ = explain(f"--lang {language}")
    assert status == 0
    assert all(section.text(language).title in out for section in all_sections())
    assert not list(Path().iterdir())


def test_listing_imports_no_numerical_library():
    assert not libraries_after("from corral.cli import main; main(['explain'])") & {"torch", "numpy"}


def test_a_lesson_has_its_results_its_figure_and_its_code(explain):
    status, out, err = explain("lasso --out new/figures")
    assert (status, err) == (0, "")
    assert out.startswith("7.1.2  L1 regularization")
    assert "0.9 ± 0.001" in out
    assert out.endswith(find_section("lasso").code + "\n")
    assert Image.open("new/figures/corral-7.1.2.png").width > 1000


def test_chinese_needs_no_font_and_replaces_an_earlier_figure(explain):
    assert explain("7.1.2").status == 0
    status, out, err = explain("7.1.2 --lang zh")
    assert (status, err) == (0, "")
    assert "理论预测" in out
    assert [path.name for path in Path().iterdir()] == ["corral-7.1.2.png"]


def test_another_picture_is_never_overwritten(explain):
    Image.new("L", (4, 4)).save("corral-7.1.2.png")
    before = Path("corral-7.1.2.png").read_bytes()
    status, out, err = explain("7.1.2")
    assert (status, out) == (1, "")
    assert "is something else" in err
    assert Path("corral-7.1.2.png").read_bytes() == before


def test_a_file_in_place_of_the_folder_is_refused(explain):
    Path("notes").write_text("mine")
    status, _, err = explain("7.1.2 --out notes")
    assert status == 1
    assert "Cannot write" in err
    assert Path("notes").read_text() == "mine"


@pytest.mark.parametrize(("query", "hint"), [("dropuot", "Did you mean 'dropout'?"), ("7.15", "7 to 7.14")])
def test_an_unknown_section_draws_a_hint(explain, query, hint):
    status, _, err = explain(query)
    assert status == 1
    assert hint in err


@pytest.mark.parametrize("language", ["en", "zh"])
def test_wrapping_fits_the_width_and_loses_nothing(language):
    for section in all_sections():
        for _, paragraphs in section.text(language).passages():
            for paragraph in paragraphs:
                lines = list(wrap(paragraph, 60))
                assert max(map(cell_len, lines)) <= 60
                assert "".join(lines).replace(" ", "") == paragraph.replace(" ", "")
                assert not any(line[0] in "，。、；：）" or line[-1] in "（“" for line in lines)
