"""The inputs that speculation adds to a step: one int32 buffer at a fixed address.

    rows              each sequence's row; padding has the spare one, `max_num_seqs`

For a verify step:

    previous_samples  each sequence's sample in the previous step, if that one verified drafts which
                      its length lacks; otherwise `max_num_seqs`
    last_tokens       each sequence's entry in `Masks.last_tokens`, or a number that is no token

For any other step:

    last              the index of each sequence's last token
    logits_indices    that of each sample's last token; padding has the index after all tokens
    next_tokens       the token after each token, as far as the host knows it
"""

import numpy as np
import torch
from torch import Tensor

from nibble.engine.scheduler.step import ANY_TOKEN, Limits, Masks, Step
from nibble.engine.worker.runner.buckets import Bucket, round_up

_ARRAYS = ("rows", "previous_samples", "last_tokens", "last", "logits_indices", "next_tokens")


class DraftInputs:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._spare, self._stride = limits.max_num_seqs, round_up(limits.max_num_seqs, 4)
        self._tokens_at = (len(_ARRAYS) - 1) * self._stride
        size = self._tokens_at + round_up(limits.max_num_batched_tokens, 16) + 1
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def upload(self, step: Step, bucket: Bucket, masks: Masks | None, follows_verify: bool) -> None:
        host = np.zeros(self._tokens_at + bucket.num_tokens, np.int32)
        per_sequence = host[: self._tokens_at].reshape(-1, self._stride)
        rows, previous_samples, last_tokens, last, logits_indices = per_sequence
        tokens, count = np.array(step.tokens, np.int32), len(step.rows)
        rows[:] = previous_samples[:] = self._spare
        rows[:count] = step.rows
        if step.num_drafts:
            last_tokens[:] = ANY_TOKEN - 1
            if masks:
                last_tokens[list(masks.last_tokens)] = list(masks.last_tokens.values())
            if follows_verify:
                previous_samples[:count] = np.where(tokens < 0, ~tokens, self._spare)
        else:
            last[:count] = np.cumsum(step.query_lens) - 1
            logits_indices[:] = bucket.num_tokens
            logits_indices[: len(step.sample_indices)] = last[step.sample_indices]
            next_tokens = host[self._tokens_at :]
            next_tokens[: len(tokens[1:])] = tokens[1:].clip(min=0)
            next_tokens[last[list(step.next_tokens)]] = list(step.next_tokens.values())
        staged = torch.from_numpy(host)
        if self._buffer.is_cuda:  # A copy from pageable memory would wait for the device.
            staged = staged.pin_memory()
        self._buffer[: len(host)].copy_(staged, non_blocking=True)

    def view(self, name: str, count: int) -> Tensor:
        return self._buffer.narrow(0, _ARRAYS.index(name) * self._stride, count)
