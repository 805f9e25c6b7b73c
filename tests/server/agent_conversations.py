"""Random agent conversations whose every text is a marked word, and the check of their prompts."""

import itertools
import json
import re
from dataclasses import dataclass, field

TEXT = {"type": "string"}


@dataclass
class Call:
    id: str
    tool: "Tool"
    argument: str
    arguments: str  # JSON text that holds `argument`, or something that fails to be that
    result: str


@dataclass
class Tool:
    name: str
    description: str
    schema: dict
    words: list  # those in the schema
    kind: str  # function, namespace or custom, where the API has such tools


@dataclass
class Turn:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    answered: list = field(default_factory=list)  # the calls, in the order of their results


class Conversation:
    def __init__(self, random):
        self._random, self._numbers = random, itertools.count(100)
        self.tools = [self._tool() for _ in range(3)]
        self.turns = [self._instruction() for _ in range(random.randrange(3))]
        self.turns.append(Turn("user", self.word()))
        for _ in range(random.randrange(1, 6)):
            if random.random() < 0.7:
                self.turns.append(self._call_turn())
                inputs = random.choice(["", "", "", "i", "u", "iu"])
            else:
                self.turns.append(Turn("assistant", self.word(), self._maybe_word()))
                inputs = random.choice(["u", "u", "iu", "ui", "uu"])
            for kind in inputs:
                self.turns.append(Turn("user", self.word()) if kind == "u" else self._instruction())

    def word(self):
        return f"mark{next(self._numbers)}x"

    def _maybe_word(self):
        return self.word() if self._random.random() < 0.6 else ""

    def _instruction(self):
        return Turn(self._random.choice(["system", "developer"]), self.word())

    def _tool(self):
        kind = self._random.choice(["function", "function", "namespace", "custom"])
        key, inner, note = words = [self.word() for _ in range(3)]
        nested = {"type": "object", "properties": {inner: TEXT | {"description": note}}}
        reference = {"$ref": "#/$defs/Nested"}
        value = self._random.choice(
            [
                nested,
                reference,
                {"allOf": [reference]},
                {"anyOf": [reference, {"type": "null"}], "default": None},
                {"oneOf": [TEXT, nested], "default": 0},
                {"type": "array", "items": reference},
                {"type": ["string", "null"], "enum": [inner, note, None], "default": None},
                {"type": "object", "properties": {"type": nested, "any": True}},
            ]
        )
        level = {"type": "integer", "enum": [1, 2], "default": 1}
        schema = {"type": "object", "properties": {key: value, "level": level}}
        if "$ref" in json.dumps(value):
            schema["$defs"] = {"Nested": nested}
        return Tool(f"tool{next(self._numbers)}", self.word(), schema, words, kind)

    def _call_turn(self):
        turn = Turn("assistant", self._maybe_word(), self._maybe_word())
        for _ in range(self._random.choice([1, 1, 2, 3])):
            argument = self.word()
            whole = json.dumps({"input": argument})
            arguments = self._random.choice([whole] * 4 + [whole[:-2], f'["{argument}"]', argument])
            tool, id_ = self._random.choice(self.tools), f"call_{self._random.getrandbits(64):x}"
            turn.calls.append(Call(id_, tool, argument, arguments, self.word()))
        turn.answered = self._random.sample(turn.calls, len(turn.calls))
        return turn

    def as_chat(self):
        """The body of a request to /v1/chat/completions."""
        messages = []
        for turn in self.turns:
            message = {"role": turn.role, "content": turn.text or None}
            message["reasoning_content"] = turn.reasoning or None
            message["tool_calls"] = [{"id": call.id, **_chat_call(call)} for call in turn.calls]
            messages.append(message)
            for call in turn.answered:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": call.result})
        tools = [
            {"type": "custom", "custom": _named(tool)}
            if tool.kind == "custom"
            else {"type": "function", "function": _named(tool, parameters=tool.schema)}
            for tool in self.tools
        ]
        return {"messages": messages, "tools": tools, "max_tokens": 1}

    def as_responses(self):
        """The body of a request to /v1/responses."""
        items = []
        for turn in self.turns:
            if turn.reasoning:
                thought = {"type": "reasoning_text", "text": turn.reasoning}
                items.append({"type": "reasoning", "summary": [], "content": [thought]})
            if turn.text:
                kind = "output_text" if turn.role == "assistant" else "input_text"
                items.append({"role": turn.role, "content": [{"type": kind, "text": turn.text}]})
            items += map(_responses_call, turn.calls)
            for call in turn.answered:
                kind = _responses_call(call)["type"] + "_output"
                items.append({"type": kind, "call_id": call.id, "output": call.result})
        return {
            "input": items,
            "tools": [*map(_responses_tool, self.tools)],
            "max_output_tokens": 1,
        }

    def as_messages(self):
        """The body of a request to Anthropic's /v1/messages."""
        messages = []
        for turn in self.turns:
            blocks = [{"type": "thinking", "thinking": turn.reasoning}] if turn.reasoning else []
            if turn.text:
                blocks.append(self._block(turn.text) if turn.role == "user" else _text(turn.text))
            for call in turn.calls:
                use = {"type": "tool_use", "id": call.id, "name": call.tool.name}
                blocks.append(use | {"input": {"input": call.argument}})
            messages.append({"role": turn.role.replace("developer", "system"), "content": blocks})
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": [self._block(c.result)]}
                for c in turn.answered
            ]
            messages += [{"role": "user", "content": results}] if results else []
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else []
        tools = [_named(tool, input_schema=tool.schema) for tool in self.tools]
        return {"system": system, "messages": messages, "tools": tools, "max_tokens": 1}

    def _block(self, word):
        return self._random.choice(
            [
                _text(word),
                {"type": "document", "source": {"type": "text", "data": word}},
                {"type": "search_result", "source": "a", "title": "b", "content": [_text(word)]},
                {"type": "tool_reference", "tool_name": word},
            ]
        )

    def check(self, prompt, custom_tools=True):
        """Assert that the prompt has each word, in order, and each result under its own call."""
        for tool in self.tools:
            has_schema = not (custom_tools and tool.kind == "custom")
            for word in [tool.name, tool.description, *(tool.words if has_schema else ())]:
                assert word in prompt, f"{word} of {tool.name} is missing"
        # Models are trained to see only the reasoning since the last answer or user message.
        since = max(
            index
            for index, turn in enumerate(self.turns)
            if turn.role == "user" or (turn.role == "assistant" and not turn.calls)
        )
        end = 0
        for index, turn in enumerate(self.turns):
            for word in filter(None, [turn.reasoning if index > since else "", turn.text]):
                end = _find(prompt, word, end)
            last_call = end
            for call in turn.calls:
                last_call = _find(prompt, call.argument, last_call)
                end = _find(prompt, call.result, max(end, last_call))
                assert _label(prompt, call.argument, call.tool.name) is not False
                label = _label(prompt, call.result, call.tool.name)
                assert label is not False, f"{call.result} is credited to another tool"
                if label and ":" in label:  # an id of Kimi's
                    assert label == _label(prompt, call.argument, call.tool.name)


def _text(word):
    return {"type": "text", "text": word}


def _named(tool, **fields):
    return {"name": tool.name, "description": tool.description, **fields}


def _chat_call(call):
    if call.tool.kind == "custom":
        return {"type": "custom", "custom": {"name": call.tool.name, "input": call.argument}}
    return {"type": "function", "function": {"name": call.tool.name, "arguments": call.arguments}}


def _responses_tool(tool):
    if tool.kind == "custom":
        return _named(tool, type="custom")
    function = _named(tool, type="function", parameters=tool.schema)
    grouped = {"type": "namespace", "name": "mcp", "tools": [function]}
    return grouped if tool.kind == "namespace" else function


def _responses_call(call):
    item = {"call_id": call.id, "name": call.tool.name}
    if call.tool.kind == "custom":
        return item | {"type": "custom_tool_call", "input": call.argument}
    item |= {"namespace": "mcp"} if call.tool.kind == "namespace" else {}
    return item | {"type": "function_call", "arguments": call.arguments}


def _find(prompt, word, start):
    assert word in prompt, f"{word} is missing"
    assert word in prompt[start:], f"{word} is out of order"
    return prompt.index(word, start)


def _label(prompt, word, name):
    """The tool's name or id that stands before a word; None if there is none, False if wrong."""
    before = re.split(r"mark\d+x", prompt[: prompt.index(word)])[-1]
    labels = re.findall(r"tool\d+(?::\d+)?", before)
    return (labels[-1].startswith(name) and labels[-1]) if labels else None
