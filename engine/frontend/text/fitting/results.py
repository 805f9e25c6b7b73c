"""Pairs tool results with their calls.

Most templates print no ids, so the model can tell which call a result answers only by its position.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from nibble.engine.frontend.text.messages import Json, merge

_NO_RESULT = "(no result)"


def pair_results(messages: list[Json]) -> list[Json]:
    """Return the messages with each turn's results directly after its calls, in their order.

    From here on, the k-th tool message after an assistant's calls answers its k-th call, and has
    that call's id. Ids are strings, and unique within the turn.
    """
    paired: list[Json] = []
    names: dict[str, str] = {}  # the functions of earlier calls, by id
    for replies, inputs in _rounds(messages):
        first = next((i for i, reply in enumerate(replies) if "tool_calls" in reply), len(replies))
        if replies[first:] and any(message["role"] == "tool" for message in inputs):
            paired += [*replies[:first], *_pair(merge(replies[first:]), inputs, names)]
        else:
            paired += replies
            for message in inputs:
                is_late = message["role"] == "tool" and _result_id(message) in names
                paired.append(as_user_message(message, names) if is_late else message)
        for call in (call for reply in replies for call in reply.get("tool_calls", ())):
            if id_ := _call_id(call):
                names[id_] = call["function"]["name"]
    return paired


def as_user_message(result: Json, names: dict[str, str]) -> Json:
    """Return a tool's result as a user message, under a heading that says what it is."""
    name = names.get(_result_id(result)) or result.get("name")
    heading = f"[Result of the tool {name}]" if name else "[Result of a tool]"
    return {"role": "user", "content": f"{heading}\n{result['content']}"}


def _rounds(messages: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """Yield each run of assistant messages together with the other messages that follow it."""
    replies: list[Json] = []
    for is_reply, run in itertools.groupby(messages, lambda m: m["role"] == "assistant"):
        if is_reply:
            replies = list(run)
        else:
            yield replies, list(run)
            replies = []
    yield replies, []


def _pair(turn: Json, inputs: list[Json], earlier_names: dict[str, str]) -> list[Json]:
    """Return the turn, a result for each call up to the last answered one, and the other inputs."""
    calls = turn["tool_calls"]
    index_of = _match(calls, inputs, earlier_names)
    answers = defaultdict(list)
    others = []
    for position, message in enumerate(inputs):
        if position in index_of:
            answers[index_of[position]].append(message)
        else:
            is_result = message["role"] == "tool"
            others.append(as_user_message(message, earlier_names) if is_result else message)
    ids = list(map(_call_id, calls))
    if "" in ids or len(set(ids)) < len(ids):
        ids = [f"call_{index}" for index in range(len(calls))]
    results = [
        merge(answers[index] or [{"role": "tool", "content": _NO_RESULT}]) | {"tool_call_id": id_}
        for index, id_ in enumerate(ids[: max(answers, default=-1) + 1])
    ]
    calls = [call | {"id": id_} for call, id_ in zip(calls, ids, strict=True)]
    return [turn | {"tool_calls": calls}, *results, *others]


def _match(calls: list[Json], inputs: list[Json], earlier_names: dict[str, str]) -> dict[int, int]:
    """Map each result's position in `inputs` to the index of its call.

    Results are matched by id, then by the function's name, then in order. One that answers a call
    of an earlier turn, or for which no call is left, is not in the map.
    """
    by_id: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        by_id[_call_id(call)].append(index)
    index_of, unmatched = {}, []
    for position, message in enumerate(inputs):
        if message["role"] != "tool":
            continue
        if (id_ := _result_id(message)) and (waiting := by_id.get(id_)):
            # Calls that share an id are answered in order. Further results join the last one's.
            index_of[position] = waiting.popleft() if len(waiting) > 1 else waiting[0]
        elif id_ not in earlier_names:
            unmatched.append(position)

    unanswered = sorted(set(range(len(calls))) - set(index_of.values()))
    by_name: dict[str, deque[int]] = defaultdict(deque)
    for index in unanswered:
        by_name[calls[index]["function"]["name"]].append(index)
    for position in unmatched:
        if waiting := by_name.get(str(inputs[position].get("name"))):
            index_of[position] = waiting.popleft()
    nameless = [position for position in unmatched if position not in index_of]
    remaining = sorted(set(unanswered) - set(index_of.values()))
    return index_of | dict(zip(nameless, remaining, strict=False))


def _call_id(call: Json) -> str:
    return "" if call.get("id") is None else str(call["id"])


def _result_id(result: Json) -> str:
    return str(result.get("tool_call_id", ""))
