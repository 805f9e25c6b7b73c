import pytest

from nibble.server.parsers.stop_strings import AnswerStopStrings
from tests.server.parsers.replies import HARMONY_THOUGHT, TOOLS, chat_format

FINAL = HARMONY_THOUGHT + "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "prompt", "kept", "stop"),
    [
        ("hermes", "<think>", "Q: 5 + 7\n</think>\n\nIt is 12.", "Q:"),
        ("hermes", "", "\n<think>\n\na\n\nb</think>\n\nc", "\n\n"),
        ("hermes", "<think>", "a `</think>` b <tool_call> b</think>", "b"),
        ("hermes", "", "No reasoning.", "Q:"),
        ("hermes", "", "", "\n"),
        ("hermes", "", "<thi", "Q:"),
        ("hermes", "</think>", "a", "Q:"),
        ("hermes", "<think>", "a", "</think>"),
        ("openai", "", FINAL + "Yes", "."),
        ("openai", "", FINAL + "I am an ", "assistant"),
        ("openai", "", "<|channel|>analysis<|message|>Hm.", "<|end|>"),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(name, prompt, kept, stop):
    spec, text = chat_format(name).plan_reply(prompt, TOOLS).spec, f"{kept}{stop}more{stop}"
    for size in (1, 2, 5, len(text)):
        stops, sent = AnswerStopStrings(spec, [stop, "never"], include=False), ""
        for at in range(0, len(text), size):
            sent += "" if stops.matched else stops.feed(text[at : at + size])
        assert (sent, stops.matched) == (kept, stop)


@pytest.mark.parametrize(
    "text", ["<think>Q: a", "<think>Q: a</think>\n", "<thi", "<think><tool_call>Q:"]
)
def test_a_reply_that_ends_before_its_answer_is_sent_whole(text):
    stops = AnswerStopStrings(chat_format("hermes").plan_reply("", TOOLS).spec, ["Q:"], False)
    assert ("".join(map(stops.feed, text)) + stops.flush(), stops.matched) == (text, None)
