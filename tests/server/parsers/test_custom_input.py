import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble.server.parsers.custom_input import CustomInput


def decode(*pieces):
    decoder = CustomInput()
    return "".join(map(decoder.feed, pieces)) + decoder.feed("", last=True)


@given(st.text(), st.booleans())
def test_any_text_survives_json_at_any_split(text, escaped):
    arguments = json.dumps({"input": text}, ensure_ascii=escaped)
    assert decode(arguments) == decode(*arguments) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("*** Begin Patch\n", "*** Begin Patch\n"),
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"note": 1, "input": "a"}', "a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "cut o', "cut o"),
        ('{"input": "\\d \\u12 \\ud800"}', "\\d \\u12 ?"),
        ("{}", ""),
    ],
)
def test_other_ways_to_write_the_text_are_understood(arguments, text):
    assert decode(arguments) == decode(*arguments) == text


def test_the_text_streams_before_its_end():
    assert CustomInput().feed('{"input": "a\\nb') == CustomInput().feed("a\nb") == "a\nb"
