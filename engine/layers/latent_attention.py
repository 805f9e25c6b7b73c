"""Multi-head latent attention (MLA), split by heads. Every rank with heads caches the latent."""

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import span, split_heads
from nibble.engine.layers.architecture import LatentAttentionShape
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.kernels.specs import Attention, CacheSpec

# DeepSeek's own code and transformers both use this for the two inner norms, whatever the config.
INNER_NORM_EPS = 1e-6


class LatentAttention:
    """Keys and values are never expanded: `kv_b_proj` acts on the queries and on the result."""

    def __init__(self, build: Builder, name: str, shape: LatentAttentionShape) -> None:
        self.backend, self.group, self.shape = build.backend, build.ranks.attention, shape
        unit = build.weights.shard_alignment(f"{name}.o_proj")
        plan = split_heads(shape.num_heads, 1, shape.value_dim, self.group.size, unit)
        heads = plan[self.group.rank].queries
        width, dtype = shape.kv_rank + shape.rope_dim, self.backend.cache_dtype
        self.cache_spec = CacheSpec(min(len(heads), 1), width, latent=True, dtype=dtype)
        if not heads:
            build.weights.skip(f"{name}.")
            return
        self._load_inputs(build, name, heads)
        self._load_expansions(build, name, heads)
        k, columns = shape.num_heads * shape.value_dim, span(heads, shape.value_dim)
        self.out = build.output(f"{name}.o_proj", k, columns, shape.bias)
        scales = build.cache_scales.for_latent(name)
        self.spec = Attention(
            shape.scale, shape.num_heads, rotary=build.rotary, cache_scales=scales
        )

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        if not self.cache_spec.num_heads:
            return self.group.sum(torch.zeros_like(x))
        shape, backend = self.shape, self.backend
        q, kv, k_rope = self.inputs(x).tensor_split(
            [-shape.kv_rank - shape.rope_dim, -shape.rope_dim], dim=1
        )
        if shape.q_rank:
            q = self.q_up(backend.rms_norm(q, self.q_norm, INNER_NORM_EPS))
        latent = torch.cat([backend.rms_norm(kv, self.kv_norm, INNER_NORM_EPS), k_rope], dim=1)
        q = q.unflatten(1, (-1, shape.nope_dim + shape.rope_dim))
        absorbed = _by_head(q[..., : shape.nope_dim], self.key_up)
        q = torch.cat([absorbed, q[..., shape.nope_dim :]], dim=2)
        mixed = backend.attend_latent(q, latent, cache, batch.paging(self.cache_spec), self.spec)
        return self.group.sum(self.out(_by_head(mixed, self.value_up.mT).flatten(1)))

    def _load_inputs(self, build: Builder, name: str, heads: range) -> None:
        shape, width = self.shape, self.cache_spec.head_dim
        dim = shape.nope_dim + shape.rope_dim
        n, rows = shape.num_heads * dim, span(heads, dim)
        if shape.q_rank:
            q = Projection(f"{name}.q_a_proj", shape.q_rank, slice(0, shape.q_rank), shape.bias)
            self.q_norm = build.vector(f"{name}.q_a_layernorm.weight", shape.q_rank)
            self.q_up = build.fused([Projection(f"{name}.q_b_proj", n, rows)], shape.q_rank)
        else:
            q = Projection(f"{name}.q_proj", n, rows)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", width, slice(0, width), shape.bias)
        self.inputs = build.fused([q, kv], build.hidden_size)
        self.kv_norm = build.vector(f"{name}.kv_a_layernorm.weight", shape.kv_rank)

    def _load_expansions(self, build: Builder, name: str, heads: range) -> None:
        shape = self.shape
        dim = shape.nope_dim + shape.value_dim
        n, rows = shape.num_heads * dim, span(heads, dim)
        both = build.matrix(f"{name}.kv_b_proj", n, shape.kv_rank, rows)
        self.key_up, self.value_up = both.unflatten(0, (-1, dim)).tensor_split([shape.nope_dim], 1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """x [T, heads, K] times each head's matrix [heads, K, N], written in place as [T, heads, N]."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
