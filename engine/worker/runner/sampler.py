"""Each running sequence's sampling state, in a fixed row on the device."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nibble.engine.ipc.protocol import Sampling
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.sampling import state
from nibble.kernels.sampling.state import Settings

Entry = tuple[int, Sampling, Sequence[int], Sequence[int]]  # row, how, prompt ids, output ids

_GREEDY_BELOW = 1e-5  # as in vLLM
_NEVER = 1 << 30  # a length that no sequence reaches
_MAX_FACTOR = 1e20  # keeps temperatures and penalties, and their inverses, well inside float32


class Sampler:
    def __init__(self, max_rows: int, vocab_size: int, backend: Backend) -> None:
        self.vocab_size, self.device = vocab_size, backend.device
        self._sample = backend.sample
        shape = (max_rows, len(Settings._fields))
        self._settings = torch.zeros(shape, dtype=torch.float64, device=self.device)
        # A row's marks are cleared when a sequence needs them; a CPU never backs the others.
        self._marks = torch.empty(max_rows, vocab_size, dtype=torch.int32, device=self.device)

    def admit(self, entries: Sequence[Entry]) -> None:
        """Start or restart rows, after the steps already launched and without waiting for them."""
        settings: dict[int, Settings] = {}
        marks: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        restricted: dict[int, bool] = {}
        for row, sampling, prompt_ids, output_ids in entries:
            restricted[row] = bool(sampling.allowed_token_ids)
            settings[row] = _settings(sampling, len(prompt_ids), self.vocab_size)
            if settings[row].marked:
                marks[row] = _marks(sampling, prompt_ids, output_ids)
        if settings:
            table = self._upload(np.array([(row, *own) for row, own in settings.items()], float))
            self._settings.index_copy_(0, table[:, 0].long(), table[:, 1:])
        if marks:
            places = np.concatenate([row * self.vocab_size + marks[row][0] for row in marks])
            words = np.concatenate([words for _, words in marks.values()])
            self._marks.index_fill_(0, self._upload(np.array(list(marks))), 0)
            # To allow only some tokens, all the others are held back as stop tokens are, for good.
            if rows := [row for row in marks if restricted[row]]:
                self._marks.index_fill_(0, self._upload(np.array(rows)), state.IS_STOP)
            self._marks.view(-1).index_copy_(0, self._upload(places), self._upload(words))

    def sample(
        self, logits: Tensor, rows: Tensor, lengths: Tensor, masks: Tensor | None = None
    ) -> Tensor:
        """Draw a token, int32 [S], from each of `logits` [S, V], and count it for the penalties.

        rows     int32 [S]; -1 draws nothing, changes nothing and gives 0
        lengths  int32 [S], the tokens known before this draw
        masks    int32 [S, ceil(V / 32)]; bit t % 32 of word t // 32 allows token t

        Logits that are not all finite give -1. A mask that allows nothing acts as row -1 does.
        """
        return self._sample(logits, rows, lengths, masks, self._settings, self._marks)

    def _upload(self, array: np.ndarray) -> Tensor:
        host = torch.from_numpy(array)
        if self.device.type == "cpu":
            return host
        # torch's pinned allocator does not reuse a block until the copy out of it has run.
        return host.pin_memory().to(self.device, non_blocking=True)


def _settings(sampling: Sampling, prompt_length: int, vocab_size: int) -> Settings:
    greedy = sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1
    temperature = min(sampling.temperature, _MAX_FACTOR)
    key = hashlib.blake2b(str(sampling.seed).encode(), digest_size=8).digest()
    key_low, key_high = struct.unpack("<II", key)
    allowed = sampling.allowed_token_ids
    return Settings(
        sharpness=0.0 if greedy else 1 / temperature,
        marked=bool(_penalizes(sampling) or sampling.logit_bias or _held_back(sampling) or allowed),
        repetition=min(max(sampling.repetition_penalty, 1 / _MAX_FACTOR), _MAX_FACTOR),
        frequency=sampling.frequency_penalty,
        presence=sampling.presence_penalty,
        min_length=_NEVER if allowed else prompt_length + sampling.min_tokens,
        min_p_gap=-temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        top_p=sampling.top_p,
        key_low=key_low,
        key_high=key_high,
    )


def _penalizes(sampling: Sampling) -> bool:
    additive = sampling.frequency_penalty or sampling.presence_penalty
    return bool(additive) or sampling.repetition_penalty != 1


def _held_back(sampling: Sampling) -> list[int]:
    return sampling.stop_token_ids if sampling.min_tokens else []


def _marks(
    sampling: Sampling, prompt_ids: Sequence[int], output_ids: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens whose words differ from the rest of their row, and those words."""
    drawn, counts = np.unique(np.array(output_ids, np.int64), return_counts=True)
    units = np.array(list(sampling.logit_bias.values()), float) / state.BIAS_UNIT
    biases = units.round().clip(-(2**15), 2**15 - 1).astype(np.int32)
    allowed = np.array(sampling.allowed_token_ids, int)
    fields: list[tuple[np.ndarray, np.ndarray | int]] = [
        (drawn, counts.clip(max=state.MAX_COUNT).astype(np.int32)),
        (np.array(prompt_ids if sampling.repetition_penalty != 1 else [], int), state.IN_PROMPT),
        (np.array(_held_back(sampling), int), state.IS_STOP),
        (np.array(list(sampling.logit_bias), int), biases << state.BIAS_SHIFT),
        (allowed, 0),
    ]
    tokens = np.unique(np.concatenate([ids for ids, _ in fields]))
    words = np.zeros(len(tokens), np.int32)
    for ids, bits in fields:
        words[tokens.searchsorted(ids)] |= bits
    if len(allowed):
        words[~np.isin(tokens, allowed)] |= state.IS_STOP
    return tokens, words
