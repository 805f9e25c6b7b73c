"""The model's own log-probabilities, before temperature, penalties and bias."""

import torch
from torch import Tensor

_PIECE = 1 << 24  # logits that are widened to float32 at a time


def gather(logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's logprob [S] and rank [S], and the `top` likeliest ids and logprobs [S, top].

    Tied tokens share a rank and exactly one logprob, and the given token is listed first among
    them. A negative id is read as 0. Nothing here waits for the device.
    """
    step = max(1, _PIECE // logits.shape[1])
    top = min(top, logits.shape[1])
    ids = token_ids.long().clamp(min=0)[:, None]
    pieces = [_gather(*pair, top) for pair in zip(logits.split(step), ids.split(step), strict=True)]
    if len(pieces) == 1:
        return pieces[0]
    logprob, rank, top_ids, top_logprobs = map(torch.cat, zip(*pieces, strict=True))
    return logprob, rank, top_ids, top_logprobs


def _gather(logits: Tensor, ids: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rank = (logits > logits.gather(1, ids)).sum(1, dtype=torch.int32) + 1
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    own = logprobs.gather(1, ids)
    # Lift the token over its ties, which are common among 16-bit logits, while choosing the top.
    logprobs.scatter_(1, ids, torch.where(own < 0, own.nextafter(torch.zeros_like(own)), 1.0))
    top_logprobs, top_ids = logprobs.topk(top)
    return own[:, 0], rank, top_ids.int(), torch.where(top_ids == ids, own, top_logprobs)
