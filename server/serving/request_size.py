"""How much work a generation request is, and how much memory it holds before any output."""

import sys
from collections.abc import Sequence

from nibble.engine.errors import RequestError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import PackedLogprobs
from nibble.server.config import MAX_PROMPT_TOKENS
from nibble.server.serving.slices import REPEATED_BYTES

# In this process and the engine's together
_SEQUENCE_BYTES = 4096
_PROMPT_TOKEN_BYTES = 8
_OPTION_BYTES = 256  # one entry of logit_bias, or of a list of token ids


def check_size(prompt: Prepared, size_so_far: int = 0) -> int:
    """Add a prompt's work to its request's, and return the sum if it is within the limit.

    The engine sets up each choice with its prompt and options, and each may repeat the prompt's
    logprobs in the response.
    """
    size = len(prompt.prompt_token_ids) * (1 + (prompt.choices[0].prompt_logprobs or 0))
    size = size_so_far + (size + _num_options(prompt)) * len(prompt.choices)
    if size > MAX_PROMPT_TOKENS:
        message = (
            "the prompts, with their logprobs and lists of token ids and times n, are over "
            f"{MAX_PROMPT_TOKENS} tokens: split the request"
        )
        raise RequestError(message, "n")
    return size


def input_bytes(prompts: Sequence[Prepared]) -> int:
    """Return the memory that the prompts hold, with their logprobs. They share their options."""
    total, grammar = _OPTION_BYTES * _num_options(prompts[0]), prompts[0].choices[0].grammar
    while grammar:
        total, grammar = total + 2 * sys.getsizeof(grammar.source), grammar.fallback
    top = prompts[0].choices[0].prompt_logprobs
    token_bytes = 0 if top is None else PackedLogprobs.position_bytes(top)
    if len(prompts[0].choices) > 1:  # their JSON, ten times as large, is kept for the next choice
        longest = max(len(prompt.prompt_token_ids) for prompt in prompts)
        total += min(10 * token_bytes * longest, REPEATED_BYTES)
    for prompt in prompts:
        total += len(prompt.prompt_token_ids) * (_PROMPT_TOKEN_BYTES + token_bytes)
        total += sys.getsizeof(prompt.prompt) + _SEQUENCE_BYTES * len(prompt.choices)
    return total


def least_output_bytes(prompts: Sequence[Prepared]) -> int:
    """Return the memory that the whole output is certain to take. Most outputs may stop at once."""
    total = 0
    for prompt in prompts:
        sampling = prompt.choices[0]
        may_stop = sampling.stop_token_ids or prompt.params.stop
        length = sampling.min_tokens if may_stop else sampling.max_tokens
        top = sampling.logprobs
        token_bytes = 4 + (0 if top is None else PackedLogprobs.position_bytes(top))
        total += 0 if sampling.grammar else length * token_bytes * len(prompt.choices)
    return total


def _num_options(prompt: Prepared) -> int:
    sampling = prompt.choices[0]
    lists = [sampling.stop_token_ids, sampling.allowed_token_ids, *sampling.bad_words_token_ids]
    return len(sampling.logit_bias) + sum(map(len, lists))
