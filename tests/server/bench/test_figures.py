"""The arithmetic of `nibble bench`, on a made-up clock."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble.engine.errors import ConfigError
from nibble.server.bench.load import arrival_times
from nibble.server.bench.prompts import Sample, read_samples
from nibble.server.bench.report import summarize
from nibble.server.bench.sharegpt import Transcript, read_transcripts
from nibble.server.bench.stream import Stream


def frame(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()


def chat(delta, finish_reason=None):
    return frame(choices=[{"delta": delta, "finish_reason": finish_reason}])


def played(*timed_data):
    stream = Stream(sent=0.0)
    for now, data in timed_data:
        stream.feed(data, now)
    stream.finish(99.0)
    return stream


ANSWER = [
    (0.5, chat({"role": "assistant", "content": ""}) + b": a comment\n\n"),
    (1.0, chat({"reasoning": "é"})),
    (2.0, chat({"content": "three tokens merged"})),
    (5.0, chat({"tool_calls": [{"index": 0}]})),
    (5.0, chat({}, "stop")),
    (6.0, frame(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 5})),
    (6.0, b"data: [DONE]"),
]


def test_latencies_follow_their_definitions():
    run = summarize([played(*ANSWER)], 10.0, [100], {})
    assert run["median_ttft_ms"] == 1000
    assert run["median_tpot_ms"] == 4000 / 4
    assert (run["mean_itl_ms"], run["p100_itl_ms"]) == (2000, 3000)
    assert run["median_e2el_ms"] == 5000
    assert (run["output_throughput"], run["total_token_throughput"]) == (0.5, 1.2)


def test_goodput_counts_only_requests_that_succeed_within_every_goal():
    slow = played(*((2 * now, data) for now, data in ANSWER))
    streams = [played(*ANSWER), slow, played(*ANSWER[:2])]
    run = summarize(streams, 1.0, [], {"ttft": 5000, "tpot": 1500})
    assert (run["request_goodput"], run["request_throughput"], run["failed"]) == (1, 2, 1)


def test_without_usage_chunks_count_as_tokens_and_the_report_says_so():
    run = summarize([played(*ANSWER[:5])], 1.0, [], {})
    assert (run["total_output_tokens"], run["without_usage"]) == (3, 1)


@given(st.lists(st.integers(0, 700)))
def test_a_stream_reads_the_same_however_it_is_cut(cuts):
    whole = b"".join(data for _, data in ANSWER)
    edges = [0, *sorted(cuts), len(whole) + 700]
    pieces = [(1.0, whole[edges[i] : edges[i + 1]]) for i in range(len(edges) - 1)]
    assert played(*pieces) == played((1.0, whole))
    assert played(*pieces).error is None


@pytest.mark.parametrize(
    "data",
    [b"data: {oops\n\n", b"data: [1]\n\n", b"data: \xff\n\n", chat({}, "abort"), b"data: [DONE]\n"],
)
def test_a_damaged_or_empty_stream_is_a_failure(data):
    assert played((1.0, data), (2.0, b"data: [DONE]\n\n")).error


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_arrivals_have_the_rate_and_the_burstiness_asked_for(burstiness, spread):
    gaps = np.diff(arrival_times(20_000, 50, burstiness, np.random.default_rng(0)))
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.01)
    assert gaps.std() / gaps.mean() == pytest.approx(spread, abs=0.05)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_is_read_however_it_was_saved(tmp_path, encoding):
    text = '{"prompt": "é\u2028x", "output_tokens": 3}\r\n\r\n{"prompt": [1, 2]}'
    (tmp_path / "p").write_bytes(text.encode(encoding))
    samples = read_samples(str(tmp_path / "p"), None, chat=False)
    assert samples == [Sample("é\u2028x", 3), Sample([1, 2], 256)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{", "not JSON"),
        ('{"text": "a"}', "`prompt`"),
        ("[1]", "`prompt`"),
        ('{"conversations": []}', "--dataset-name sharegpt"),
        ('{"messages": [{"role": "user"}]}', "openai-chat"),
        ('{"prompt": "a", "output_tokens": "9"}', "whole number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "p").write_text('{"prompt": "a"}\n' + line)
    with pytest.raises(ConfigError, match=f"line 2: .*{words}"):
        read_samples(str(tmp_path / "p"), None, chat=False)


def sharegpt(*messages):
    return {"conversations": [{"from": role, "value": text} for role, text in messages]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("lines", [False, True], ids=["array", "lines"])
def test_a_sharegpt_file_is_read_however_it_was_saved(tmp_path, capsys, encoding, lines):
    entries = [
        sharegpt(("gpt", "cut off"), ("human", "é\u2028"), ("gpt", "b"), ("human", "unanswered")),
        sharegpt(("system", "s"), ("Human", "c"), ("gpt", "d"), ("gpt", "again"), ("human", "e")),
        {"messages": [{"role": "user", "content": "f"}, {"role": "assistant", "content": "g"}]},
        *(sharegpt(), sharegpt(("human", None), ("gpt", "h")), {"conversations": [1]}, None),
    ]
    rows = [json.dumps(entry, ensure_ascii=False) for entry in entries]
    text = "\r\n\r\n".join(rows) if lines else "[" + ",\r\n".join(rows) + "]"
    (tmp_path / "p").write_bytes(text.encode(encoding))
    assert read_transcripts(str(tmp_path / "p")) == [
        Transcript("", [("é\u2028", "b")]),
        Transcript("s", [("c", "d")]),
        Transcript("", [("f", "g")]),
    ]
    assert "Skipped 4 of 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[\n{"conversations":\n', "line 3: not JSON"),
        ("{}\n\n{}\n{oops", "line 4: not JSON"),
        ('[{"prompt": "a"}]', "no conversation"),
        ("[" * 100_000, "cannot be read as JSON"),
    ],
    ids=["cut", "bad-line", "other-format", "deep"],
)
def test_a_bad_sharegpt_file_is_named(tmp_path, text, words):
    (tmp_path / "p").write_text(text)
    with pytest.raises(ConfigError, match=words):
        read_transcripts(str(tmp_path / "p"))
