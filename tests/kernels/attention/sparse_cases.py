"""The probes of each family's sparse layers, at their real sizes or at tiny ones."""

import torch

from nibble.kernels.dispatch.probes import sparse, streams
from nibble.kernels.dispatch.probes.attention import AttentionProbe, MlaProbe
from nibble.kernels.sparse_specs import (
    CompressedAttention,
    EntryWriter,
    HeadTransform,
    Pooling,
    Selection,
)
from nibble.kernels.specs import MLA, Attention, CacheSpec, Rotary
from nibble.kernels.stream_specs import GatedResidual, HyperConnection


def probes(device, dtype, real, fp8=None, positions=50_000):
    """The probes by name. Tiny sizes are no powers of two, where the kernels allow that."""

    def size(whole, tiny):
        return whole if real else tiny

    def ones(*shape, dtype=dtype):
        return torch.ones(shape, dtype=dtype, device=device)

    def floats(*shape):
        return ones(*shape, dtype=torch.float32)

    def one(width, ratio=1, **more):
        return CacheSpec(1, width, latent=True, tokens_per_entry=ratio, **more)

    def entries(width, key, query=None, heads=0, pooling=None, ratio=1, dtype=None):
        waiting = pooling and one(pooling.token_width(width), window=pooling.window)
        writer = EntryWriter(key, query or HeadTransform(), pooling)
        return sparse.EntriesProbe(writer, heads, one(width, ratio, dtype=dtype), waiting)

    def scales(heads):
        return floats(2, heads) if fp8 else None

    def latent(nope, pe, selection):
        spec = MLA(0.1, ones(size(8, 3), nope + size(256, 24), rank), nope, ones(rank))
        spec = MLA(**vars(spec) | {"rotary": pairs if pe else None, "cache_scales": scales(1)})
        return sparse.PickedAttentionProbe(MlaProbe(spec, one(rank + pe, dtype=fp8)), selection)

    def grouped(group, width, selection):
        spec = Attention(0.1, group, size(0, 1), None, halves, ones(width), cache_scales=scales(2))
        dense = AttentionProbe(spec, 2 * group - size(0, 2), CacheSpec(2, width, dtype=fp8))
        return sparse.PickedAttentionProbe(dense, selection)

    def compressed(ratio, selection=None):
        spec = CompressedAttention(0.1, size(128, 20), ratio, floats(size(64, 18)), pairs)
        cache = one(wide, min(ratio, 16), dtype=fp8) if ratio else None
        return sparse.CompressedAttentionProbe(spec, one(wide, dtype=fp8), cache, selection)

    def hyper(logits):
        shared = floats(logits), floats(logits), ones(hidden), 1e-6, 1e-6, size(20, 4)
        return streams.HyperConnectionProbe(HyperConnection(floats(logits, 4 * hidden), *shared))

    rope, dim, wide, rank = size(64, 8), size(128, 24), size(512, 40), size(512, 48)
    angles = torch.arange(positions * rope // 2, device=device).view(positions, -1) * 0.37
    table = torch.stack([angles.cos(), angles.sin()], dim=1)
    halves, pairs, hidden = Rotary(table), Rotary(table, interleaved=True), size(4096, 160)
    layer_norm = HeadTransform("layer", ones(dim), ones(dim), rotary=halves)
    rms = HeadTransform("rms", floats(dim), rotary=halves)
    last = HeadTransform("rms", ones(wide), rotary=pairs, rotates_last=True)
    heads, long = size(32, 5), size(128, 32)
    tokens, groups = Selection(size(2048, 21)), Selection(size(512, 6), 4)
    blocks = Selection(size(15, 2), long, local=1, by_head=True)
    overlapping, gated = (
        Pooling(4, floats(4, 2 * wide), True),
        Pooling(4, floats(4, dim), False, True),
    )
    return {
        "keys": entries(dim, layer_norm, HeadTransform(rotary=halves), heads),
        "mean keys": entries(dim, rms, rms, 4, Pooling(4), 4),
        "gated keys": entries(dim, HeadTransform("layer", ones(dim)), None, heads, gated, 4),
        "window": entries(wide, last, last, 2 * heads, dtype=fp8),
        "overlapping": entries(wide, last, None, 0, overlapping, 4, fp8),
        "long groups": entries(wide, last, None, 0, Pooling(long, floats(long, wide)), 16, fp8),
        "top tokens": sparse.IndexerProbe(tokens, heads, True, one(dim), one(rank)),
        "top groups": sparse.IndexerProbe(groups, 4, False, one(dim, 4), CacheSpec(2, wide)),
        "top entries": sparse.IndexerProbe(groups, 2 * heads, True, one(dim, 4), one(wide, 4)),
        "top blocks": sparse.IndexerProbe(blocks, size(4, 3), False, one(dim), CacheSpec(4, dim)),
        "latent": latent(size(192, 24), rope, tokens),
        "latent without RoPE": latent(size(256, 24), 0, groups),
        "grouped": grouped(size(12, 3), size(256, 24), groups),
        "blocks": grouped(size(16, 3), dim, blocks),
        "window alone": compressed(0),
        "picked entries": compressed(4, groups),
        "all entries": compressed(long),
        "hyper-connection": hyper(24),
        "last hyper-connection": hyper(4),
        "gated residual": streams.GatedResidualProbe(
            GatedResidual(floats(4, hidden), ones(4 * hidden, size(320, 72)), 1e-6)
        ),
        "host table": streams.HostTableProbe(size(160, 10)),
    }
