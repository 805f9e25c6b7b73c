"""Makes the prompts to send: random ones, perhaps with shared prefixes, or a file's lines."""

import argparse
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nibble.engine.errors import ConfigError

# These are common enough to be one token each, after a space, in most vocabularies.
_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point home
    water room mother area money story fact month right study book eye job word business issue side
    kind head house service friend father power hour game line end member law car city name team
    minute idea body back parent face level office door health person art war history party result
    change morning reason girl moment air teacher force food music light field paper tree river road
    make know take see come think look want give use find tell ask seem feel try leave call keep let
    begin help talk turn start show hear play run move live believe hold bring write sit stand lose
    pay meet learn lead watch follow stop create speak read grow open walk win offer love buy wait
    good new first last long great little own other old big high small large next early young few
    public bad same able late hard real best free strong full easy clear red green blue black white
"""


@dataclass(frozen=True)
class Sample:
    """One request's new prompt, and the most tokens to generate for it."""

    prompt: str | list[int] | list[dict[str, Any]]  # text, token ids or chat messages
    max_tokens: int


# Requests that are sent one after another, each with the prompts and answers before it.
Conversation = list[Sample]


@dataclass(frozen=True)
class RandomTokens:
    """Makes random prompts of `words` or, if there are none, of token ids below `num_ids`."""

    words: tuple[str, ...] = tuple(f" {word}" for word in _WORDS.split())
    tokens_per_word: float = 1.0
    num_ids: int = 0

    def generate(self, rng: np.random.Generator, num_tokens: int) -> Any:
        if not self.words:
            return rng.integers(self.num_ids, size=num_tokens).tolist()
        count = max(min(num_tokens, 1), round(num_tokens / self.tokens_per_word))
        return "".join(map(self.words.__getitem__, rng.integers(len(self.words), size=count)))


def load_hf_tokenizer(args: argparse.Namespace) -> Any:
    """Load the tokenizer that --tokenizer names."""
    from nibble.engine.checkpoint.hub import locate
    from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer

    return load_tokenizer(locate(args.tokenizer, weights=False), args.trust_remote_code).hf


def tokenizer_words(tokenizer: Any) -> RandomTokens:
    """Use every word that is one token. A wide vocabulary spreads the load over more experts."""
    texts = tokenizer.batch_decode([[id_] for id_ in sorted(tokenizer.get_vocab().values())])
    candidates = sorted({f" {text.strip()}" for text in texts if re.fullmatch(" ?[a-z]+", text)})

    def lengths(words: list[str]) -> list[int]:
        # Each follows another word, since some tokenizers treat the start of a text differently.
        first, *rest = tokenizer(["a", *("a" + word for word in words)]).input_ids
        return [len(ids) - len(first) for ids in rest]

    common = list(RandomTokens().words)
    words = [word for word, n in zip(candidates, lengths(candidates), strict=True) if n == 1]
    if len(words) >= len(common):
        return RandomTokens(tuple(words))
    return RandomTokens(tokens_per_word=sum(lengths(common)) / len(common))


def random_conversations(
    args: argparse.Namespace,
    source: RandomTokens,
    count: int,
    num_requests: int,
    rng: np.random.Generator,
) -> list[Conversation]:
    """Make `count` conversations. Only the first request of each begins with a shared prefix."""
    if args.dataset_name == "prefix_repetition":
        prefix_lengths = [args.prefix_repetition_prefix_len] * args.prefix_repetition_num_prefixes
        input_length = args.prefix_repetition_suffix_len
    else:
        prefix_lengths, input_length = [args.random_prefix_len], args.input_len

    def vary(length: int) -> int:
        spread = int(length * args.random_range_ratio)
        return max(1, int(rng.integers(length - spread, length + spread, endpoint=True)))

    def sample(prefix: Any) -> Sample:
        text = source.generate(rng, vary(input_length))
        return Sample(prefix + text if prefix else text, vary(args.output_len or 128))

    prefixes = [source.generate(rng, length) for length in prefix_lengths]
    return [
        [sample(prefixes[index % len(prefixes)]), *(sample(None) for _ in range(num_requests - 1))]
        for index in rng.permutation(count)
    ]


def read_dataset(path: str) -> str:
    """Read the text of a JSON file in UTF-8, UTF-16 or UTF-32."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read --dataset-path {path}: {error}") from None
    except UnicodeError as error:
        raise ConfigError(f"cannot read --dataset-path {path}: {error}. Save it as UTF-8") from None


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    # Not splitlines(), which also splits at characters that JSON strings may hold.
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    return ((number, line) for number, line in lines if line.strip())


def read_samples(path: str, output_length: int | None, chat: bool) -> list[Sample]:
    """Read the `custom` dataset: JSON Lines with `prompt` or `messages` on each line."""
    samples, text = [], read_dataset(path)
    hint = ". For ShareGPT's format, add --dataset-name sharegpt"
    for number, line in numbered_lines(text):
        try:
            samples.append(_sample(json.loads(line), output_length, chat))
        except (ValueError, RecursionError) as error:
            cause = f"not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            hint = hint if '"conversations"' in text[:10_000] else ""
            raise ConfigError(f"{path}, line {number}: {cause}{hint}") from None
    if not samples:
        raise ConfigError(f"{path} holds no prompts")
    return samples


def _sample(row: Any, output_length: int | None, chat: bool) -> Sample:
    prompt = row.get("messages") or row.get("prompt") if isinstance(row, dict) else None
    if not prompt or not isinstance(prompt, str | list):
        raise ValueError("each line must be an object with `prompt` or `messages`")
    if isinstance(prompt, list) and isinstance(prompt[0], dict) != chat:
        backend = "openai" if chat else "openai-chat"
        raise ValueError(f"{'token ids' if chat else 'messages'} need --backend {backend}")
    length = output_length or row.get("output_tokens") or row.get("max_tokens") or 256
    if type(length) is not int or length < 1:
        raise ValueError(f"the output's length must be a whole number from 1 up, not {length!r}")
    return Sample(prompt, length)
