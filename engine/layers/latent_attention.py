"""Multi-head latent attention (MLA), sharded by heads. Each rank with heads caches the latent."""

from torch import Tensor

from nibble.engine.distributed.sharding import split_heads, to_slice
from nibble.engine.layers.architecture import LatentAttentionConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.indexer import LightningIndexer
from nibble.kernels.dispatch.probes.attention import MlaProbe
from nibble.kernels.dispatch.probes.fused_norm import NormLinearProbe
from nibble.kernels.dispatch.probes.sparse import PickedAttentionProbe
from nibble.kernels.specs import MLA, CacheSpec, PendingNorm


class LatentAttention:
    """MLA's projections around `attend_latent`, which applies `kv_b_proj` itself."""

    def __init__(self, build: Builder, name: str, config: LatentAttentionConfig) -> None:
        self.backend, self.group, self.config = build.backend, build.ranks.attention, config
        self.hidden_size = build.hidden_size
        alignment = build.weights.shard_alignment(f"{name}.o_proj")
        plan = split_heads(config.num_heads, 1, config.value_dim, self.group.size, alignment)
        heads = plan[self.group.rank].queries
        width, dtype = config.kv_lora_rank + config.rope_dim, self.backend.cache_dtype
        self.cache_spec = CacheSpec(min(len(heads), 1), width, latent=True, dtype=dtype)
        self.name, self.cache_specs = name, {name: self.cache_spec}
        self.indexer = None
        if config.indexer and not config.indexer.shared:
            self.indexer = LightningIndexer(build, name, config.indexer, self.cache_spec)
            self.cache_specs |= self.indexer.keys.specs
        elif config.indexer:
            build.weights.skip(f"{name}.indexer.")
        self.fuses_norm = bool(heads) and not config.input_size
        if not heads:
            build.weights.skip(f"{name}.")
            return
        self._load_input_projections(build, name, heads)
        kv_norm = build.vector(f"{name}.kv_a_layernorm.weight", config.kv_lora_rank)
        kv_up = self._load_kv_up(build, name, heads)
        k, columns = config.num_heads * config.value_dim, to_slice(heads, config.value_dim)
        self.out = build.row_parallel_linear(f"{name}.o_proj", k, columns, config.bias)
        self.spec = MLA(
            config.scale,
            kv_up,
            config.nope_dim,
            kv_norm,
            config.norm_eps,
            build.rotary,
            build.cache_scales.for_latent(name),
        )
        self.query_scales = build.query_scales(config.query_scaling)
        dense, sparse = MlaProbe(self.spec, self.cache_spec), config.indexer
        self.backend.declare(PickedAttentionProbe(dense, sparse.selection) if sparse else dense)
        if self.fuses_norm:
            self.backend.declare(NormLinearProbe(build.meta_norm_weight(), self.inputs))

    def __call__(self, x: Tensor | PendingNorm, batch: Batch) -> Tensor:
        if isinstance(x, Tensor) and not self.cache_spec.num_heads:
            return x.new_zeros(len(x), self.hidden_size)
        config, backend = self.config, self.backend
        projected = (
            self.inputs(x) if isinstance(x, Tensor) else backend.norm_and_linear(x, self.inputs)
        )
        q, kv, for_indexer = projected.tensor_split(self.input_cuts, dim=1)
        if config.q_lora_rank:
            q = backend.fused_norm_linear(
                PendingNorm(q, None, self.q_norm, config.norm_eps), self.q_up
            )
        if self.indexer:
            q, queries = q.tensor_split([-self.indexer.from_query.width], dim=1)
            batch.picks[:] = [self.indexer(for_indexer, batch, queries)]
        q = q.unflatten(1, (-1, config.nope_dim + config.rope_dim))
        cache, metadata = batch.caches[self.name], batch.attention[self.cache_spec.group]
        if self.query_scales is not None:
            q *= self.query_scales.index_select(0, metadata.positions)[:, None, None]
        arguments = q, kv, cache, metadata, self.spec
        if config.indexer:
            return self.out(
                backend.attend_latent_picked(*arguments, batch.token_rows, *batch.picks)
            )
        return self.out(backend.attend_latent(*arguments))

    def _load_input_projections(self, build: Builder, name: str, heads: range) -> None:
        config, width = self.config, self.cache_spec.head_dim
        dim = config.nope_dim + config.rope_dim
        n, rows = config.num_heads * dim, to_slice(heads, dim)
        if q_width := config.q_lora_rank:
            q = Projection(f"{name}.q_a_proj", q_width, slice(0, q_width), config.bias)
            self.q_norm = build.vector(f"{name}.q_a_layernorm.weight", q_width)
            up = [Projection(f"{name}.q_b_proj", n, rows)]
            up += [self.indexer.from_query] if self.indexer else []
            self.q_up = build.merged_linear(up, q_width)
            self.backend.declare(NormLinearProbe(self.q_norm, self.q_up, has_residual=False))
        else:
            q = Projection(f"{name}.q_proj", n, rows)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", width, slice(0, width), config.bias)
        parts = [q, kv, *(self.indexer.from_hidden if self.indexer else ())]
        self.input_cuts = [q.width, q.width + width]
        self.inputs = build.merged_linear(parts, config.input_size or build.hidden_size)

    def _load_kv_up(self, build: Builder, name: str, heads: range) -> Tensor:
        config = self.config
        dim = config.nope_dim + config.value_dim
        n, rows = config.num_heads * dim, to_slice(heads, dim)
        weight = build.matrix(f"{name}.kv_b_proj", n, config.kv_lora_rank, rows)
        return weight.unflatten(0, (-1, dim)).contiguous()
