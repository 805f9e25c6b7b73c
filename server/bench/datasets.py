"""Chooses what `nibble bench` sends, from --dataset-name and the flags that go with it."""

import argparse
import functools
import itertools
import math
import sys

import numpy as np

from nibble.engine.errors import ConfigError
from nibble.server.bench import prompts, sharegpt
from nibble.server.bench.load import Client
from nibble.server.bench.prompts import Conversation, RandomTokens

_CHARACTERS_PER_TOKEN = 4


class Dataset:
    """The source of a benchmark's conversations. Without --max-turns, each is one request.

    The constructor reads the files and checks the flags, before any server is asked.
    """

    def __init__(self, args: argparse.Namespace, chat: bool, rng: np.random.Generator) -> None:
        self._args, self._rng = args, rng
        self._num_requests = math.ceil(args.max_turns / 2)
        self._name = args.dataset_name or ("custom" if args.dataset_path else "random")
        self._check_flags(chat)
        self._random: RandomTokens | None = None
        if self._name == "custom":
            self._samples = prompts.read_samples(args.dataset_path, args.output_len, chat)
        elif self._name == "sharegpt":
            transcripts = sharegpt.read_transcripts(args.dataset_path)
            if not args.disable_shuffle:
                transcripts = [transcripts[index] for index in rng.permutation(len(transcripts))]
            self._tokenizer = args.tokenizer and prompts.load_hf_tokenizer(args)
            self._sampler = sharegpt.Sampler(
                transcripts, self._count_tokens, args.output_len, self._num_requests, chat
            )
        elif args.skip_tokenizer_init:
            self._random = RandomTokens(words=(), num_ids=args.vocab_size)
        elif args.tokenizer:
            self._random = prompts.tokenizer_words(prompts.load_hf_tokenizer(args))

    async def connect(self, client: Client, model: str) -> None:
        """Use the server's /tokenize for lengths where no --tokenizer was named."""
        self._count_on_server = functools.partial(client.count_tokens, model)
        if self._random or self._name == "custom" or self._args.tokenizer:
            return
        words = RandomTokens().words
        count = await self._count_on_server("".join(words))
        self._random = RandomTokens(words, count / len(words) if count else 1.0)
        self._server_counts = bool(count)
        if self._name == "sharegpt" and not count:
            print(
                f"The server has no /tokenize, so {_CHARACTERS_PER_TOKEN} characters count as a "
                "token. Name a --tokenizer for exact lengths",
                file=sys.stderr,
            )

    async def take(self, count: int) -> list[Conversation]:
        """The conversations for one run. With --no-oversample a file may give fewer."""
        oversample = not self._args.no_oversample
        if self._name == "sharegpt":
            return await self._sampler.take(count, oversample)
        if self._name == "custom":
            samples = itertools.cycle(self._samples) if oversample else self._samples
            return [[sample] for sample in itertools.islice(samples, count)]
        assert self._random
        return prompts.random_conversations(
            self._args, self._random, count, self._num_requests, self._rng
        )

    async def _count_tokens(self, text: str) -> int:
        if self._tokenizer:
            return len(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        count = await self._count_on_server(text) if self._server_counts else None
        return math.ceil(len(text) / _CHARACTERS_PER_TOKEN) if count is None else count

    def _check_flags(self, chat: bool) -> None:
        args, from_file = self._args, self._name in ("custom", "sharegpt")
        if from_file != bool(args.dataset_path):
            raise ConfigError(
                "--dataset-path FILE and --dataset-name custom or sharegpt go together"
            )
        sends_ids = args.skip_tokenizer_init and not from_file
        if sends_ids and chat:
            raise ConfigError("--skip-tokenizer-init sends token ids, which need --backend openai")
        if self._num_requests > 1 and sends_ids:
            raise ConfigError("--max-turns resends answers as text: drop --skip-tokenizer-init")
        if self._num_requests > 1 and self._name == "custom":
            raise ConfigError(
                "--max-turns needs conversations: read the file with --dataset-name sharegpt"
            )
