"""The sampler, which keeps each running sequence's sampling state in a fixed row on the device."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nibble.engine.ipc.protocol import Sampling
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.lm_head.screen import leaves_few_survivors
from nibble.kernels.sampling import state
from nibble.kernels.sampling.state import SamplerInputs, Settings

Entry = tuple[int, Sampling, Sequence[int], Sequence[int]]  # row, params, prompt and output ids

_GREEDY_BELOW = 1e-5  # as in vLLM
_NEVER = 1 << 30  # a length that no sequence reaches
_MAX_FACTOR = 1e20  # keeps temperatures and penalties, and their inverses, well inside float32


class Sampler:
    """Owns the arrays that `kernels/sampling/state.py` describes, and samples with them."""

    def __init__(self, max_rows: int, vocab_size: int, backend: Backend) -> None:
        self.vocab_size, self.device = vocab_size, backend.device
        self._sample = backend.sample
        shape = (max_rows, len(Settings._fields))
        self._settings = torch.zeros(shape, dtype=torch.float64, device=self.device)
        # A row is cleared when a sequence needs it, so on a CPU the others take no memory.
        self._token_state = torch.empty(max_rows, vocab_size, dtype=torch.int32, device=self.device)
        self.screenable = [True] * max_rows  # whether each row's settings suit a screened LM head
        self.filtered = [False] * max_rows  # whether a row's sample needs all logits in one place
        self.penalized = [False] * max_rows  # whether a row's sample depends on those before it

    def admit(self, entries: Sequence[Entry]) -> None:
        """Set the rows of sequences that start or resume after preemption.

        The writes are queued behind the steps already launched, and the host does not wait.
        """
        settings: dict[int, Settings] = {}
        token_states: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        has_allowlist: dict[int, bool] = {}
        for row, sampling, prompt_ids, output_ids in entries:
            has_allowlist[row] = bool(sampling.allowed_token_ids)
            settings[row] = _settings(sampling, len(prompt_ids), self.vocab_size)
            self.screenable[row] = leaves_few_survivors(settings[row])
            self.filtered[row] = settings[row].has_filters
            self.penalized[row] = _penalizes(sampling)
            if settings[row].has_token_state:
                token_states[row] = _token_states(sampling, prompt_ids, output_ids)
        if settings:
            table = self._upload(
                np.array([(row, *values) for row, values in settings.items()], float)
            )
            self._settings.index_copy_(0, table[:, 0].long(), table[:, 1:])
        if token_states:
            indices = np.concatenate(
                [row * self.vocab_size + token_states[row][0] for row in token_states]
            )
            words = np.concatenate([words for _, words in token_states.values()])
            self._token_state.index_fill_(0, self._upload(np.array(list(token_states))), 0)
            # With `allowed_token_ids`, every other token is suppressed at every length.
            if rows := [row for row in token_states if has_allowlist[row]]:
                self._token_state.index_fill_(0, self._upload(np.array(rows)), state.SUPPRESSED)
            self._token_state.view(-1).index_copy_(0, self._upload(indices), self._upload(words))

    def sample(
        self, logits: Tensor, rows: Tensor, lengths: Tensor, masks: Tensor | None = None
    ) -> Tensor:
        """Sample a token, int32 [S], from each of `logits` [S, V], and count it for penalties.

        rows     int32 [S], each sequence's row of state; -1 changes nothing and gives token 0
        lengths  int32 [S], each sequence's length before the new token
        masks    int32 [S, ceil(V / 32)]; bit t % 32 of word t // 32 allows token t

        Logits that are not all finite give -1. A mask that allows nothing acts as row -1 does.
        """
        return self._sample(logits, *self.inputs(rows, lengths, masks))

    def inputs(self, rows: Tensor, lengths: Tensor, masks: Tensor | None) -> SamplerInputs:
        """Return all that decides `sample`'s tokens, besides the logits."""
        return SamplerInputs(rows, lengths, masks, self._settings, self._token_state)

    def _upload(self, array: np.ndarray) -> Tensor:
        host = torch.from_numpy(array)
        if self.device.type == "cpu":
            return host
        # torch's pinned allocator does not reuse a block until the copy out of it has run.
        return host.pin_memory().to(self.device, non_blocking=True)


def _settings(sampling: Sampling, prompt_length: int, vocab_size: int) -> Settings:
    """Convert a request's sampling parameters to the form that the kernels use."""
    greedy = sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1
    temperature = min(sampling.temperature, _MAX_FACTOR)
    digest = hashlib.blake2b(str(sampling.seed).encode(), digest_size=8).digest()
    seed_low, seed_high = struct.unpack("<II", digest)
    allowed = sampling.allowed_token_ids
    return Settings(
        inv_temperature=0.0 if greedy else 1 / temperature,
        has_token_state=bool(
            _penalizes(sampling) or sampling.logit_bias or _suppressed_stop_ids(sampling) or allowed
        ),
        repetition_penalty=min(max(sampling.repetition_penalty, 1 / _MAX_FACTOR), _MAX_FACTOR),
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        min_length=_NEVER if allowed else prompt_length + sampling.min_tokens,
        min_p_gap=-temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        top_p=sampling.top_p,
        seed_low=seed_low,
        seed_high=seed_high,
    )


def _penalizes(sampling: Sampling) -> bool:
    additive = sampling.frequency_penalty or sampling.presence_penalty
    return bool(additive) or sampling.repetition_penalty != 1


def _suppressed_stop_ids(sampling: Sampling) -> list[int]:
    return sampling.stop_token_ids if sampling.min_tokens else []


def _token_states(
    sampling: Sampling, prompt_ids: Sequence[int], output_ids: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The ids of the tokens whose state is not their row's default, and those states."""
    sampled, counts = np.unique(np.array(output_ids, np.int64), return_counts=True)
    units = np.array(list(sampling.logit_bias.values()), float) / state.BIAS_UNIT
    biases = units.round().clip(-(2**15), 2**15 - 1).astype(np.int32)
    allowed = np.array(sampling.allowed_token_ids, int)
    fields: list[tuple[np.ndarray, np.ndarray | int]] = [
        (sampled, counts.clip(max=state.MAX_COUNT).astype(np.int32)),
        (np.array(prompt_ids if sampling.repetition_penalty != 1 else [], int), state.IN_PROMPT),
        (np.array(_suppressed_stop_ids(sampling), int), state.SUPPRESSED),
        (np.array(list(sampling.logit_bias), int), biases << state.BIAS_SHIFT),
        (allowed, 0),
    ]
    tokens = np.unique(np.concatenate([ids for ids, _ in fields]))
    words = np.zeros(len(tokens), np.int32)
    for ids, bits in fields:
        words[tokens.searchsorted(ids)] |= bits
    if len(allowed):
        words[~np.isin(tokens, allowed)] |= state.SUPPRESSED
    return tokens, words
