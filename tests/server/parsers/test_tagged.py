"""Arguments that are written between tags: where a value ends, and which type it has."""

import json

import pytest

from tests.server.parsers.replies import chat_format, parse

TEXT, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
SAVE = {"properties": {"path": TEXT, "text": TEXT}}
# Format: a call around its arguments, and one argument.
SPELLINGS = {
    "qwen3_coder": (
        "<tool_call>\n<function=f>\n{}</function>\n</tool_call>",
        "<parameter={}>\n{}\n</parameter>\n",
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="f">\n{}</invoke>\n</minimax:tool_call>',
        '<parameter name="{}">{}</parameter>\n',
    ),
    "glm45": ("<tool_call>f\n{}</tool_call>", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
}


def argument(name, key, value):
    return SPELLINGS[name][1].format(key, value)


def call(name, **arguments):
    return SPELLINGS[name][0].format("".join(argument(name, *one) for one in arguments.items()))


def read(name, text, schema):
    """(content, the arguments of each call), which must not depend on the chunking."""
    plan = chat_format(name).plan_reply("", [{"function": {"name": "f", "parameters": schema}}])
    _, content, calls = whole = parse(plan, text)
    assert parse(plan, *text) == whole
    return content, [json.loads(arguments) for _, arguments in calls]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_files_text_may_hold_the_formats_own_tags(name):
    example = call(name, path="a", text="b")
    closing = argument(name, "", "\0").partition("\0")[2]
    for text in [
        '<report>\n  <parameter name="year">2031</parameter>\n</report>',
        "<parameters>\n<parameter>1</parameter>\n</parameters>",
        "<function>\n</function>\n<invoke>\n</invoke>\nend",
        f"It ends with {closing} and goes on.",
        f"It ends with {closing}",
        f"<list>\n{argument(name, 'x', 1)}{argument(name, 'y', 2)}</list>",
        f"It starts with {argument(name, 'x', '~').partition('~')[0]} and goes on.",
        f"It ends with {example.partition('b')[2]} and goes on.",
        f"For example:\n{example}",
        f"Twice:\n{example}\n{example}\nThat is all.",
    ]:
        for arguments in ({"path": "p", "text": text}, {"text": text, "path": "p"}):
            reply = call(name, **arguments)
            assert read(name, reply, SAVE) == ("", [arguments])
            assert read(name, f"{reply}\n{reply}\nDone.", SAVE) == ("Done.", [arguments] * 2)


@pytest.mark.parametrize("tag", ["</parameter/>", "</parameter1>", "</parameter >", "</parameter"])
def test_a_misspelt_closing_tag_ends_a_value(tag):
    reply = call("qwen3_coder", path="a", text="b").replace("</parameter>", tag)
    assert read("qwen3_coder", reply, SAVE) == ("", [{"path": "a", "text": "b"}])


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_argument_that_the_tool_lacks_is_passed_on(name):
    assert read(name, call(name, text="a", mode="w"), SAVE) == ("", [{"text": "a", "mode": "w"}])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "007", "007"),
        (TEXT, "\n  a\n", "\n  a\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "BOOLEAN"}, "FALSE", False),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "str"}, "12", "12"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3", 3),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [TEXT, NULL]}, "None", None),
        ({"anyOf": [{"enum": ["None", "Low"]}, NULL]}, "None", "None"),
        ({"allOf": [{"$ref": "#/$defs/code"}, {"description": "A code"}]}, "3", "3"),
        ({"type": ["string", "integer"], "enum": ["1", 2]}, "1", "1"),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, '{"a": 1}', {"a": 1}),
        ({}, "plain words", "plain words"),
        ({}, "3.10", "3.10"),
        ({}, "3.5", 3.5),
    ],
)
def test_a_bare_value_takes_the_type_of_its_schema(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"code": {"enum": ["1", "2"]}}}
    (found,) = read("qwen3_coder", call("qwen3_coder", x=written), parameters)[1]
    assert repr(found) == repr({"x": value})


def branch(by, code):
    return {"properties": {"by": {"const": by}, "code": code}}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [branch("postcode", TEXT), {"properties": {"name": TEXT}}]},
        {"anyOf": [branch("id", INTEGER), {"$ref": "#/$defs/it"}]},
        {"allOf": [{"required": ["by"]}, {"$ref": "#/$defs/it"}]},
        {"$ref": "#/$defs/it"},
        {"if": {"required": ["by"]}, "then": branch("postcode", TEXT)},
        {"additionalProperties": TEXT},
        {"patternProperties": {"^c": TEXT}},
        {"properties": {"code": TEXT}, "anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
    ],
)
def test_an_arguments_type_is_found_anywhere_in_the_schema(schema):
    schema = schema | {"$defs": {"it": branch("postcode", TEXT)}}
    arguments = {"by": "postcode", "code": "40210"}
    assert read("minimax_m2", call("minimax_m2", **arguments), schema)[1] == [arguments]


@pytest.mark.parametrize(
    ("schema", "is_string", "value"),
    [
        ({}, "true", "12"),
        ({}, "false", 12),
        ({"type": ["string", "integer"]}, "true", "12"),
        ({"type": ["string", "integer"]}, "false", 12),
        (TEXT, "false", "12"),
        (INTEGER, "true", 12),
    ],
)
def test_dsml_says_whether_a_value_is_a_string_unless_the_schema_does(schema, is_string, value):
    text = (
        f'<@tool_calls>\n<@invoke name="f">\n<@parameter name="x" string="{is_string}">12'
        "</@parameter>\n</@invoke>\n</@tool_calls>"
    ).replace("@", "｜DSML｜")
    assert read("deepseek_v4", text, {"properties": {"x": schema}}) == ("", [{"x": value}])


@pytest.mark.parametrize(("schema", "value"), [(TEXT, "12"), (INTEGER, 12)])
def test_a_dsml_value_without_its_attribute_takes_the_schemas_type(schema, value):
    text = (
        '<@tool_calls>\n<@invoke name="f">\n<@parameter name="x">12</@parameter>\n</@invoke>\n'
        "</@tool_calls>"
    ).replace("@", "｜DSML｜")
    assert read("deepseek_v4", text, {"properties": {"x": schema}}) == ("", [{"x": value}])


def test_nested_elements_take_their_types_from_the_schema():
    line = {"properties": {"sku": TEXT, "count": INTEGER}}
    properties = {"lines": {"items": {"$ref": "#/$defs/line"}}, "tags": {"type": "array"}}
    schema = {"properties": properties | {"note": TEXT}, "$defs": {"line": line}}
    text = (
        '@<tool_call>\n@<invoke name="f">@<lines>@<item>@<sku>7@</sku>@<count>2@</count>@</item>'
        "@</lines>@<tags>@</tags>@<note><b>1</b>@</note>@<other>@<item>1@</item>@</other>"
        "@</invoke>\n@</tool_call>"
    ).replace("@", "]<]minimax[>[")
    arguments = {"lines": [{"sku": "7", "count": 2}], "tags": [], "note": "<b>1</b>", "other": [1]}
    assert read("minimax_m3", text, schema) == ("", [arguments])
