"""The n-gram embedding of Qwen3.8-Flash-Next, which transformers calls per-layer embedding (PLE).

Its table is larger than the rest of the model at four bits, so it stays in host memory, sharded by
heads. The GPU hashes the tokens and reads the rows itself.
"""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.engine.distributed.sharding import split
from nibble.engine.layers.architecture import NgramEmbeddingConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.entry_cache import EntryCache
from nibble.kernels.dispatch.probes.streams import HostTableProbe
from nibble.kernels.sparse_specs import EntryWriter, HeadTransform
from nibble.kernels.weight import E2M1_VALUES, Format


class NgramEmbedding:
    """Adds gated rows of the table to each stream, and a dilated convolution over those.

    The recent tokens' ids and the convolution's inputs are in paged caches with a sliding window.
    """

    def __init__(
        self, build: Builder, name: str, config: NgramEmbeddingConfig, num_streams: int
    ) -> None:
        self.backend, self.eps, hidden = build.backend, build.norm_eps, build.hidden_size
        self.table = _Table(build, f"{name}.ple_embedding", config)
        width, self.eos_token = num_streams * hidden, config.eos_token
        parts = [
            Projection.whole(f"{name}.key_proj", width),
            Projection.whole(f"{name}.value_proj", hidden),
        ]
        self.keys_and_value = build.merged_linear(parts, len(config.head_sizes) * config.head_dim)
        key, query, self.conv_norm = (
            build.norm(f"{name}.norm_{part}", width).view(-1, hidden)
            for part in ("key", "query", "conv")
        )
        self.gate_weight = key * query * hidden**-0.5
        taps, dilation = config.conv_kernel_size, len(config.multipliers)
        conv = build.weights.tensor(f"{name}.conv1d.weight", (width, 1, taps))
        self.conv = build.track(conv[:, 0].T.flip(0).contiguous())  # The newest input is first.
        self.id_lags = torch.arange(dilation, device=self.backend.device)
        self.conv_lags = torch.arange(taps, device=self.backend.device) * dilation
        window, as_is = max((taps - 1) * dilation + 1, dilation), EntryWriter(HeadTransform())
        self.ids = EntryCache(build, f"{name}.ids", 1, as_is, window=window, dtype=torch.float32)
        self.conv_inputs = EntryCache(build, f"{name}.conv1d", width, as_is, window=window)
        self.cache_specs = self.ids.specs | self.conv_inputs.specs

    def __call__(self, tokens: Tensor, streams: Tensor, batch: Batch) -> Tensor:
        """Return the streams [T, N, hidden] with the embedding of tokens [T] added."""
        ids, exists = _recall(self.ids, tokens[:, None].float(), self.id_lags, batch)
        ids = ids[..., 0].long()
        ended = ((ids == self.eos_token) | ~exists)[:, 1:].cumsum(1) > 0
        ids[:, 1:].masked_fill_(ended, self.eos_token)
        projected = self.keys_and_value(self.table(ids)).unflatten(1, (-1, streams.shape[2]))
        keys, value = projected.tensor_split([-1], dim=1)
        gates = (self._norm(keys) * self.gate_weight * self._norm(streams)).sum(2, keepdim=True)
        gated = (gates.abs().clamp(min=1e-6).sqrt() * gates.sign()).sigmoid().to(
            value.dtype
        ) * value
        normed = (self._norm(gated) * self.conv_norm).to(value.dtype).flatten(1)
        inputs, exists = _recall(self.conv_inputs, normed, self.conv_lags, batch)
        convolved = inputs.masked_fill_(~exists[..., None], 0).mul_(self.conv).sum(1)
        return streams + gated + F.silu(convolved).view(streams.shape)

    def _norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[2:], eps=self.eps)


def _recall(cache: EntryCache, x: Tensor, lags: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Cache x [T, width]. Return the rows `lags` tokens back [T, lags, width], and which exist."""
    cache.write(x, batch)
    paged, tokens = cache.paged(batch), batch.token_rows
    positions = tokens.lengths[:, None] - 1 - lags
    exists, positions = positions >= 0, positions.clamp(min=0)
    pages = paged.page_table[tokens.rows[:, None], positions // paged.page_size]
    return paged.data[pages, 0, 0, positions % paged.page_size], exists


class _Table:
    """Hashes each n-gram that ends with a token into several heads, and reads one row of each."""

    def __init__(self, build: Builder, name: str, config: NgramEmbeddingConfig) -> None:
        self.backend, self.group = build.backend, build.ranks.attention
        sizes, device = config.head_sizes, build.backend.device
        plan, starts = split(len(sizes), self.group.size), [0, *accumulate(sizes)]
        heads, self.widths = plan[self.group.rank], [len(part) * config.head_dim for part in plan]
        self.stored = None
        if heads:
            shape, rows = (
                (config.num_rows, config.head_dim),
                range(starts[heads.start], starts[heads.stop]),
            )
            self.stored = build.weights.host_table(f"{name}.ngram_embedding", *shape, rows)
            for part in self.stored.parts:
                build.host_table_bytes += part.nbytes
                self.backend.declare(HostTableProbe(part.shape[1]))
        build.weights.skip(f"{name}.")  # Its other tensors follow from the config.
        per_order = len(sizes) // (len(config.multipliers) - 1)
        self.multipliers = torch.tensor(config.multipliers, device=device)
        described = [
            (head // per_order, sizes[head], starts[head] - starts[heads.start]) for head in heads
        ]
        self.orders, self.sizes, self.starts = torch.tensor(described, device=device).view(-1, 3).T
        self.e2m1 = torch.tensor(E2M1_VALUES, device=device)

    def __call__(self, ids: Tensor) -> Tensor:
        """Map each token's id and those before it, int64 [T, n], to rows [T, heads * head_dim]."""
        own = self._read(ids) if self.stored else ids.new_empty(len(ids), 0)
        return self.group.all_gather(own.to(self.backend.dtype), self.widths)

    def _read(self, ids: Tensor) -> Tensor:
        assert self.stored
        _, *hashes = accumulate((ids * self.multipliers).unbind(1), torch.bitwise_xor)
        rows = torch.stack(hashes, 1)[:, self.orders] % self.sizes + self.starts
        codes, *scales = (
            self.backend.gather_rows(part, rows.flatten()) for part in self.stored.parts
        )
        if self.stored.format is Format.NVFP4:
            values = self.e2m1[torch.stack([codes & 15, codes >> 4], 2).int()].view(
                len(codes), -1, 16
            )
            values = values * scales[0].view(torch.float8_e4m3fn).float()[..., None]
        else:
            values = codes.view(self.stored.dtype).float()
        return (values * self.stored.scale).view(len(ids), -1)
