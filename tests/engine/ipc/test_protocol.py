from dataclasses import replace

from nibble.engine.ipc import codec
from nibble.engine.ipc.protocol import Grammar, PackedSubmit, Request, Sampling


def test_packed_requests_arrive_as_they_were_and_share_what_they_have_in_common():
    prompt, grammar = list(range(10_000)), Grammar("x" * 100_000)
    first = Sampling(9, logit_bias={3: 1.0}, prompt_logprobs=0, grammar=grammar)
    requests = [Request(0, prompt, first, "salt", -1)]
    requests += [
        Request(n, prompt, replace(first, seed=n, prompt_logprobs=None)) for n in range(99)
    ]
    requests += [
        Request(7, [5], replace(first, grammar=replace(grammar))),
        Request(8, [6], Sampling(1)),
    ]
    data = codec.encode(PackedSubmit.pack(requests))
    arrived = codec.decode(data).unpack().requests
    assert [replace(one, prompt_token_ids=[*one.prompt_token_ids]) for one in arrived] == requests
    assert len(data) < 4 * len(prompt) + len(grammar.source) + 50 * len(requests)
    assert arrived[0].prompt_token_ids is arrived[99].prompt_token_ids
    assert arrived[0].sampling.grammar is arrived[100].sampling.grammar
