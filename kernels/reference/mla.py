"""Multi-head latent attention in plain torch, always in its absorbed form."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.reference.attention import apply_rope, write_and_attend
from nibble.kernels.specs import MLA, Attention, AttentionMetadata


def attend_latent(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: MLA,
    attend: Callable[..., Tensor] = write_and_attend,
) -> Tensor:
    (num_tokens, heads, _), rank = q.shape, len(spec.kv_norm)
    if q.numel() == 0:
        return q.new_empty(num_tokens, heads * spec.value_dim)
    key_up, value_up = spec.kv_up.tensor_split([spec.nope_dim], dim=1)
    # The token's key follows the heads' queries, so that RoPE is applied to all at once.
    qk = q.new_empty((num_tokens, heads + 1, kv.shape[1]), dtype=torch.float32)
    qk[:, :heads, :rank] = _per_head_matmul(q[..., : spec.nope_dim], key_up)
    qk[:, heads, :rank] = F.rms_norm(
        kv[:, :rank].float(), [rank], spec.kv_norm.float(), spec.norm_eps
    )
    qk[:, :heads, rank:], qk[:, heads, rank:] = q[..., spec.nope_dim :], kv[:, rank:]
    if spec.rotary:
        pe = qk[..., rank : rank + 2 * spec.rotary.table.shape[2]]
        apply_rope(pe, metadata.positions, spec.rotary)
    absorbed = Attention(spec.scale, heads, cache_scales=spec.cache_scales)
    out = attend(qk[:, :heads], qk[:, None, heads:].to(q.dtype), cache, metadata, absorbed)
    return _per_head_matmul(out[..., :rank].to(q.dtype), value_up.mT).flatten(1)


def _per_head_matmul(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply x [T, heads, K] by matrices [heads, K, N] into [T, heads, N]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
