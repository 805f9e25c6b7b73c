import json

import pytest

from tests.server.parsers.replies import TOOLS, chat_format, parse


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            "{a:[1,-2.5e3,{b c:true}],d:None,e:{}}",
            {"a": [1, -2500.0, {"b c": True}], "d": None, "e": {}},
        ),
        ("{a:'x\n\\n,}<tool_call|>','k:':''}", {"a": "x\n\\n,}<tool_call|>", "k:": ""}),
        ('{"a": "x\\"}", "b": [null]}', {"a": 'x"}', "b": [None]}),
        ("{ at: 12:30 , n: 007 }", {"at": "12:30", "n": "007"}),
    ],
)
def test_gemmas_arguments_become_json(written, meant):
    reply = "<|tool_call>call:weather" + written.replace("'", '<|"|>') + "<tool_call|>"
    plan = chat_format("gemma4", "gemma4").plan_reply("", TOOLS)
    reasoning, content, [(name, arguments)] = parse(
        plan, *f"<|channel>thought\nHm.\n<channel|>{reply}"
    )
    assert (reasoning, content, name, json.loads(arguments)) == ("Hm.", "", "weather", meant)
