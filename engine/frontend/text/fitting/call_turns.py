"""Lays out the assistant turns that hold tool calls, so that a template shows all their parts."""

import itertools
import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from nibble.engine.frontend.text.fitting.call_format import (
    CallFormat,
    parse_arguments,
    probe_call_format,
    probe_round,
)
from nibble.engine.frontend.text.fitting.probes import (
    FUNCTIONS,
    QUESTION,
    Prober,
    has_all,
    in_order,
    say,
    word,
)
from nibble.engine.frontend.text.fitting.results import as_user_message
from nibble.engine.frontend.text.messages import Json, paragraphs, with_reasoning


class Situation(NamedTuple):
    """What a turn holds besides its calls, and what comes later. Templates branch on all four."""

    has_reasoning: bool
    has_text: bool
    answer_follows: bool  # an assistant message without calls
    user_follows: bool


class Layout(NamedTuple):
    """How a turn is handed to the template.

    join   the field that holds both reasoning and text, or None if each keeps its own
    calls  "beside" the text, "apart" in a message after it, or written into it as "json"
    """

    join: Literal["reasoning", "content"] | None
    calls: Literal["beside", "apart", "json"]


# In order of preference. Layouts with "json" are the last resort, and are not probed.
_LAYOUTS = (
    Layout(None, "beside"),
    Layout("reasoning", "beside"),
    Layout("content", "beside"),
    Layout(None, "apart"),
    Layout("content", "apart"),
)


class CallTurns:
    """Learns how a template shows calls and results, and fits conversations to that.

    json_prefix  the token that opens calls written as JSON, for a model that has one
    """

    def __init__(self, prober: Prober, json_prefix: str) -> None:
        self._prober, self._json_prefix = prober, json_prefix
        self._format = probe_call_format(prober)
        self._parallel = self._format is None or self._probe_parallel()
        self._unpaired_results = self._probe_unpaired_results()
        reasoning_only = Situation(True, False, False, False)
        self._shows_reasoning = self._probe_layout(reasoning_only, True) == _LAYOUTS[0]
        situations = itertools.starmap(Situation, itertools.product((False, True), repeat=4))
        self._layouts = {s: self._probe_layout(s, self._needs_reasoning(s)) for s in situations}

    def fit(self, messages: list[Json]) -> list[Json]:
        """Fit a conversation that has been through pair_results."""
        turns: list[tuple[Json, list[Json]]] = []  # each message, with the results of its calls
        for message in messages:
            if message["role"] != "tool":
                turns.append((message, []))
            elif turns and "tool_calls" in turns[-1][0]:
                turns[-1][1].append(message)
            else:
                turns.append((self._unpaired([message], [])[0], []))
        last_answer = last_user = -1
        for index, (message, _) in enumerate(turns):
            if message["role"] == "user":
                last_user = index
            elif message["role"] == "assistant" and "tool_calls" not in message:
                last_answer = index
        fitted: list[Json] = []
        for index, (message, results) in enumerate(turns):
            if "tool_calls" not in message:
                fitted.append(message)
                continue
            for turn, answers in self._split_parallel(message, results):
                contents = bool(turn.get("reasoning")), bool(turn["content"])
                situation = Situation(*contents, index < last_answer, index < last_user)
                fitted += self._lay_out(turn, answers, self._layouts[situation])
        return self._formatted(fitted)

    def _formatted(self, messages: list[Json]) -> list[Json]:
        return (self._format or CallFormat()).apply(messages)

    def _split_parallel(self, turn: Json, results: list[Json]) -> Iterator[tuple[Json, list[Json]]]:
        """Yield the turn whole, or as one turn for each call, with the matching results."""
        if self._parallel:
            yield turn, results
            return
        for index, call in enumerate(turn["tool_calls"]):
            message = {"role": "assistant", "content": ""} if index else turn
            yield message | {"tool_calls": [call]}, results[index : index + 1]

    def _lay_out(self, turn: Json, results: list[Json], layout: Layout) -> list[Json]:
        if layout.join:
            joined = paragraphs(turn.get("reasoning", ""), turn["content"])
            reasoning, content = (joined, "") if layout.join == "reasoning" else ("", joined)
            turn = with_reasoning(turn, reasoning) | {"content": content}
        if layout.calls == "apart" and turn["content"]:
            text = {"role": "assistant", "content": turn["content"]}
            return [text, turn | {"content": ""}, *results]
        if layout.calls != "json":
            return [turn, *results]
        turn = dict(turn)
        calls = turn.pop("tool_calls")
        written = [
            {"name": function["name"], "arguments": parse_arguments(function.get("arguments"))}
            for function in (call["function"] for call in calls)
        ]
        turn["content"] += self._json_prefix + json.dumps(written, ensure_ascii=False, default=str)
        return [turn, *self._unpaired(results, calls)]

    def _unpaired(self, results: list[Json], calls: list[Json]) -> list[Json]:
        """Fit results that the template will not see directly after a message with tool_calls."""
        if self._unpaired_results:
            return results
        names = {str(call.get("id")): call["function"]["name"] for call in calls}
        return [as_user_message(result, names) for result in results]

    def _needs_reasoning(self, situation: Situation) -> bool:
        """Return whether a turn's reasoning must be shown.

        Models are trained to see it until they have answered. A template that shows reasoning may
        also drop it at the next user message, as its model was trained.
        """
        dropped_by_design = situation.user_follows and self._shows_reasoning
        return situation.has_reasoning and not situation.answer_follows and not dropped_by_design

    def _probe_layout(self, situation: Situation, needs_reasoning: bool) -> Layout:
        """Return the first layout that shows two such turns in order, or else in any order."""
        parts = ["reasoning"] * needs_reasoning + ["text"] * situation.has_text
        words = [word(name + part) for name in "ab" for part in (*parts, "argument", "result")]
        # Reasoning that need not be shown stays in its field, for the template to drop.
        layouts = [each for each in _LAYOUTS if needs_reasoning or each.join != "content"]
        prompts = {}
        for layout in layouts if self._format else ():
            messages = [QUESTION]
            for name in "ab":
                turn, result = probe_round(name)
                turn["content"] = word(f"{name}text") * situation.has_text
                turn = with_reasoning(turn, word(f"{name}reasoning") * situation.has_reasoning)
                messages += self._lay_out(turn, [result], layout)
            messages += [say("assistant", "answer")] * situation.answer_follows
            messages += [say("user", "next")] * situation.user_follows
            prompts[layout] = self._prober.render(self._formatted(messages))
            if in_order(prompts[layout], words):
                return layout
        last_resort = Layout("content" if needs_reasoning else None, "json")
        return next((each for each in prompts if has_all(prompts[each], words)), last_resort)

    def _probe_parallel(self) -> bool:
        prompt = self._prober.render(self._formatted([QUESTION, *probe_round("a", "b")]))
        words = [word(name + part) for name in "ab" for part in ("argument", "result")]
        # The counts differ if both results are credited to one function.
        return has_all(prompt, words) and prompt.count(FUNCTIONS[0]) == prompt.count(FUNCTIONS[1])

    def _probe_unpaired_results(self) -> bool:
        """Return whether a result without a call is shown, and not credited to an earlier call."""
        before = [QUESTION, *(probe_round("a") if self._format else ())]
        messages = list(before)
        for name in "bc":
            messages += [say("assistant", f"{name}text"), probe_round(name)[1]]
        prompt, earlier = (
            self._prober.render(self._formatted(each)) for each in (messages, before)
        )
        shown = in_order(prompt, [word("btext"), word("bresult"), word("ctext"), word("cresult")])
        return shown and prompt.count(FUNCTIONS[0]) == earlier.count(FUNCTIONS[0])
