"""Multi-head latent attention (MLA), sharded by heads. Each rank with heads caches the latent."""

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import split_heads, to_slice
from nibble.engine.layers.architecture import LatentAttentionConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.kernels.dispatch.probes.attention import AttentionProbe
from nibble.kernels.specs import Attention, CacheSpec

# DeepSeek's own code and transformers both use this for the two inner norms, whatever the config.
INNER_NORM_EPS = 1e-6


class LatentAttention:
    """MLA with absorbed weights, in prefill and decode alike.

    `kv_b_proj` is applied to the queries and to the output, so keys and values are never expanded.
    """

    fuses_norm = False

    def __init__(self, build: Builder, name: str, config: LatentAttentionConfig) -> None:
        self.backend, self.group, self.config = build.backend, build.ranks.attention, config
        self.hidden_size = build.hidden_size
        alignment = build.weights.shard_alignment(f"{name}.o_proj")
        plan = split_heads(config.num_heads, 1, config.value_dim, self.group.size, alignment)
        heads = plan[self.group.rank].queries
        width, dtype = config.kv_lora_rank + config.rope_dim, self.backend.cache_dtype
        self.cache_spec = CacheSpec(min(len(heads), 1), width, latent=True, dtype=dtype)
        self.name, self.cache_specs = name, {name: self.cache_spec}
        if not heads:
            build.weights.skip(f"{name}.")
            return
        self._load_input_projections(build, name, heads)
        self._load_up_projections(build, name, heads)
        k, columns = config.num_heads * config.value_dim, to_slice(heads, config.value_dim)
        self.out = build.row_parallel_linear(f"{name}.o_proj", k, columns, config.bias)
        scales = build.cache_scales.for_latent(name)
        self.spec = Attention(
            config.scale, config.num_heads, rotary=build.rotary, cache_scales=scales
        )
        self.backend.declare(AttentionProbe(self.spec, len(heads), self.cache_spec))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.cache_spec.num_heads:
            return x.new_zeros(len(x), self.hidden_size)
        config, backend = self.config, self.backend
        q, kv, k_rope = self.inputs(x).tensor_split(
            [-config.kv_lora_rank - config.rope_dim, -config.rope_dim], dim=1
        )
        if config.q_lora_rank:
            q = self.q_up(backend.rms_norm(q, self.q_norm, INNER_NORM_EPS))
        latent = torch.cat([backend.rms_norm(kv, self.kv_norm, INNER_NORM_EPS), k_rope], dim=1)
        q = q.unflatten(1, (-1, config.nope_dim + config.rope_dim))
        absorbed = _per_head_matmul(q[..., : config.nope_dim], self.key_up)
        q = torch.cat([absorbed, q[..., config.nope_dim :]], dim=2)
        cache, metadata = batch.caches[self.name], batch.attention[self.cache_spec.group]
        attn_out = backend.attend_latent(q, latent, cache, metadata, self.spec)
        return self.out(_per_head_matmul(attn_out, self.value_up.mT).flatten(1))

    def _load_input_projections(self, build: Builder, name: str, heads: range) -> None:
        config, width = self.config, self.cache_spec.head_dim
        dim = config.nope_dim + config.rope_dim
        n, rows = config.num_heads * dim, to_slice(heads, dim)
        if q_width := config.q_lora_rank:
            q = Projection(f"{name}.q_a_proj", q_width, slice(0, q_width), config.bias)
            self.q_norm = build.vector(f"{name}.q_a_layernorm.weight", q_width)
            self.q_up = build.merged_linear([Projection(f"{name}.q_b_proj", n, rows)], q_width)
        else:
            q = Projection(f"{name}.q_proj", n, rows)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", width, slice(0, width), config.bias)
        self.inputs = build.merged_linear([q, kv], config.input_size or build.hidden_size)
        self.kv_norm = build.vector(f"{name}.kv_a_layernorm.weight", config.kv_lora_rank)

    def _load_up_projections(self, build: Builder, name: str, heads: range) -> None:
        config = self.config
        dim = config.nope_dim + config.value_dim
        n, rows = config.num_heads * dim, to_slice(heads, dim)
        both = build.matrix(f"{name}.kv_b_proj", n, config.kv_lora_rank, rows)
        self.key_up, self.value_up = both.unflatten(0, (-1, dim)).tensor_split([config.nope_dim], 1)


def _per_head_matmul(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply x [T, heads, K] by matrices [heads, K, N] into a contiguous [T, heads, N]."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
