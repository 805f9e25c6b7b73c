"""Fits system messages, participants' names and the order of roles to what a template accepts."""

import itertools
from collections.abc import Callable

from nibble.engine.frontend.text.fitting.call_format import probe_round
from nibble.engine.frontend.text.fitting.probes import (
    QUESTION,
    Prober,
    has_all,
    in_order,
    say,
    word,
)
from nibble.engine.frontend.text.messages import Json, merge, paragraphs, with_reasoning

SYSTEM_ROLES = ("system", "developer")

_HEADING = "[System message]\n"
_NO_REPLY = "(no reply)"
_SYSTEM, _ANSWER, _NEXT = say("system", "rule"), say("assistant", "answer"), say("user", "next")


class Roles:
    """Learns where a template shows each role, and fits conversations to that.

    `fit_calls` is CallTurns.fit, through which the probes with tool calls go.
    """

    def __init__(self, prober: Prober, fit_calls: Callable[[list[Json]], list[Json]]) -> None:
        def render(*messages: Json, **variables: bool) -> str:
            return prober.render(fit_calls(list(messages)), **variables)

        def shows_system(*messages: Json) -> bool:  # some put it into the last user message
            return has_all(render(_SYSTEM, *messages), [word("rule")])

        def shows_late(role: str) -> bool:  # some move the first one to the top, wherever it is
            chat = [QUESTION, say(role, "a"), _ANSWER, say(role, "b"), _NEXT, turn, result]
            words = list(map(word, ["question", "a", "answer", "b", "next", "aresult", "c"]))
            openings = [[], [_SYSTEM] * self._system]
            return all(in_order(render(*each, *chat, say(role, "c")), words) for each in openings)

        turn, result = probe_round("a")
        self._system = shows_system(QUESTION)
        self._system_without_last_user = shows_system(QUESTION, turn, result)
        self._several_systems = prober.shows(_SYSTEM, say("system", "second"), QUESTION)
        # A template that prints whatever role it is given does not know this one.
        developer, unknown = (
            render(say(role, "rule"), QUESTION).lower() for role in ("developer", word("role"))
        )
        is_echoed = developer == unknown.replace(word("role"), "developer")
        self._developer = word("rule") in developer and not is_echoed
        self._late_roles = {role for role in SYSTEM_ROLES if shows_late(role)}

        chat = [_SYSTEM] * self._system + [QUESTION, _ANSWER, _NEXT]
        named = render(*(message | {"name": word(message["role"])} for message in chat))
        roles = (*SYSTEM_ROLES, "user", "assistant")
        self._nameless_roles = {role for role in roles if not has_all(named, [word(role)])}

        self._repeatable = {
            "user": prober.shows(QUESTION, _NEXT),
            "assistant": prober.shows(QUESTION, _ANSWER, say("assistant", "second"), _NEXT),
        }
        after_user = prober.shows(QUESTION, _ANSWER, _NEXT)
        self._needs_user_first = after_user and not prober.shows(_ANSWER, _NEXT)
        self._without_user = has_all(render(_SYSTEM), [word("rule")])
        calls = fit_calls([QUESTION, turn, result])
        self._user_may_follow = {
            "tool": has_all(prober.render([*calls, _NEXT]), [word("next")]),
            # Adjacent user messages are merged, so this is about a system message between two.
            "user": has_all(prober.render([QUESTION, _SYSTEM, _NEXT]), [word("next")]),
        }

        def keeps_prefix(turn: Json) -> bool:
            before = render(QUESTION, turn, result, add_generation_prompt=False)
            through_result = before[: before.rfind(word("aresult"))]
            return render(QUESTION, turn, result, _NEXT).startswith(through_result)

        turns = [turn, with_reasoning(turn, word("reasoning"))]
        self._user_keeps_prefix = self._user_may_follow["tool"] and all(map(keeps_prefix, turns))

    def fit_names(self, messages: list[Json]) -> list[Json]:
        """Put a participant's name above the message, if the template would not show it.

        A model copies the headings of its own turns, so assistants get one only to tell them apart.
        """
        assistants = {str(m["name"]) for m in messages if m["role"] == "assistant" and "name" in m}
        roles = self._nameless_roles - ({"assistant"} if len(assistants) < 2 else set())
        return [_with_name_shown(m) if m["role"] in roles else m for m in messages]

    def fit_system(self, messages: list[Json]) -> list[Json]:
        """Put each system and developer message where the template shows it."""
        if not self._developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        leading = list(itertools.takewhile(lambda m: m["role"] in SYSTEM_ROLES, messages))
        rest = self._fold_late(messages[len(leading) :])
        roles = [message["role"] for message in rest]
        if (roles[:1] == ["assistant"] and self._needs_user_first) or (
            "user" not in roles and not self._without_user
        ):
            rest.insert(0, {"role": "user", "content": ""})
        if not leading:
            return rest

        ends_with_user = roles[-1:] in ([], ["user"])
        if not (self._system if ends_with_user else self._system_without_last_user):
            first = merge(leading) | {"role": "user"}
            if rest and rest[0]["role"] == "user":
                first = rest[0] | {"content": paragraphs(first["content"], rest.pop(0)["content"])}
            return [first, *rest]
        used = [message["role"] for message in leading]
        only_system = self._several_systems and "developer" not in used
        if only_system or self._late_roles.issuperset(used[1:]):
            return leading + rest
        return [merge(leading), *rest]

    def fit_order(self, messages: list[Json]) -> list[Json]:
        """Make the roles alternate, as far as the template demands it."""
        fitted: list[Json] = []
        previous = ""  # the last role that counts for the alternation
        for role, group in itertools.groupby(messages, lambda message: message["role"]):
            run = list(group)
            if role == "user" and not self._user_may_follow.get(previous, True):
                fitted.append({"role": "assistant", "content": _NO_REPLY})
            previous = previous if role in SYSTEM_ROLES else role
            fitted += run if self._repeatable.get(role, True) else [merge(run)]
        return fitted

    def _fold_late(self, messages: list[Json]) -> list[Json]:
        """Turn system messages that the template would drop, refuse or move into other roles'.

        Each stays where it is. Moving it to the top would invalidate the whole cached prefix.
        """
        groups: list[list[Json]] = []  # each becomes one message
        for message in messages:
            if message["role"] not in SYSTEM_ROLES or message["role"] in self._late_roles:
                groups.append([message])
            elif "system" in self._late_roles:
                groups.append([message | {"role": "system"}])
            elif message["content"]:
                folded = {"role": "user", "content": _HEADING + message["content"]}
                # At a user message, Qwen3.6's template drops the reasoning of all earlier turns.
                if groups and groups[-1][0]["role"] == "tool" and not self._user_keeps_prefix:
                    groups[-1].append(folded)
                else:
                    groups.append([folded])
        return list(map(merge, groups))


def _with_name_shown(message: Json) -> Json:
    if (name := message.get("name")) in (None, "", message["role"]):
        return message
    return message | {"content": f"[From {name}]\n{message['content']}"}
