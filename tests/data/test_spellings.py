import numpy as np
import pandas as pd
import pytest

from corral.data.dates import read_clock, read_dates
from corral.data.numerals import decimal_shown, read_numbers
from corral.data.schema import Schema
from corral.data.spelling import Spelling
from corral.errors import CorralError


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("1.234,5", ".", 1234.5),
        ("0,125", ".", 0.125),
        ("12,34,567.5", ".", 1234567.5),
        ("1\u202f234,5 €", ",", 1234.5),
        ("1'234.50", ".", 1234.5),
        ("-$1,200.50", ".", -1200.5),
        ("($3.50)", ".", -3.5),
        ("3.5-", ".", -3.5),
        ("−2", ".", -2),
        (" 1,5E-3 ", ",", 0.0015),
        ("12.5%", ".", 0.125),
        ("#DIV/0!", ".", np.nan),
    ],
)
def test_numbers(text, mark, value):
    parsed = read_numbers(pd.Series([text]), Spelling(decimal=mark))
    np.testing.assert_allclose(parsed.values, [value])
    assert not parsed.unreadable.any()


@pytest.mark.parametrize("text", ["1,2,3", "12 34", "1O", "5 kg", "2024-01-02", "1-2", "0x1F", "$"])
def test_what_is_not_a_number(text):
    assert read_numbers(pd.Series([text]), Spelling()).unreadable.all()


@pytest.mark.parametrize(
    ("texts", "mark"),
    [(["1,234", "2,5"], ","), (["1,234", "1,234,567"], "."), (["1.234", "7"], None), (["0.123"], ".")],
)
def test_the_cells_show_the_decimal_mark(texts, mark):
    assert decimal_shown(pd.Series(texts * 200)) == mark


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%d-%b-%y",
            "%B %d, %Y",
            "%A, %d %B %Y",
        ),
        *(
            "%Y年%m月%d日",
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y-%m-%d %H:%M:%S",
            "%m/%d/%Y %I:%M %p",
            "%d/%m/%Y %H.%M.%S",
        ),
    ],
)
def test_dates_in_any_spelling_give_the_features_of_typed_dates(pattern):
    stamps = pd.date_range("1995-01-01", periods=1200, freq="1777min")
    typed = pd.DataFrame({"when": stamps if "%M" in pattern else stamps.normalize()})
    written = pd.DataFrame({"when": [stamp.strftime(pattern) for stamp in stamps]})
    expected = Schema.infer(typed).apply(typed).numbers
    np.testing.assert_array_equal(Schema.infer(written).apply(written).numbers, expected)


@pytest.mark.parametrize("text", ["2024-03-01T12:00:00.25+05:30", "2024-03-01 23:00:00-0800"])
def test_offsets_agree_with_pandas(text):
    assert read_dates(pd.Series([text]), Spelling()).values[0] == pd.Timestamp(text).timestamp()


def test_clocks():
    texts = pd.Series(["12:30 AM", "6:05:01 pm", "25:00:00", "-1 days +23:00:00"])
    assert read_clock(texts, Spelling()).values.tolist() == [1800, 65101, 90000, -3600]


@pytest.mark.parametrize(
    ("texts", "option", "settled", "witness"),
    [
        (["01/02/2024", "03/02/2024"], "--day-first", {"day_first": True}, ["13/01/2024", "14/01/2024"]),
        (["1,234", "2,345"], "--decimal", {"decimal": ","}, ["2,5", "3,5"]),
    ],
)
def test_ambiguity_is_refused_until_an_option_or_another_column_settles_it(texts, option, settled, witness):
    frame = pd.DataFrame({"v": texts})
    with pytest.raises(CorralError, match=f"'v' has .*{texts[0]}.*{option}"):
        Schema.infer(frame)
    assert Schema.infer(frame, **settled).columns[0] == Schema.infer(frame.assign(w=witness)).columns[0]


def test_dates_in_both_orders_are_refused():
    with pytest.raises(CorralError, match="'13/01/2024' and '01/14/2024'"):
        Schema.infer(pd.DataFrame({"v": ["13/01/2024", "01/14/2024"]}))
