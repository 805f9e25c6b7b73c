"""Launches paged attention: one kernel for a decode-only step, and three for a mixed one."""

import torch
from torch import Tensor

from nibble.kernels.attention.decode import attend_decode
from nibble.kernels.attention.geometry import Geometry, describe
from nibble.kernels.attention.prefill import attend_prefill, write_cache
from nibble.kernels.attention.tiles import (
    FIXED_MAX_MIN_TOKENS,
    SM90_PREFILL,
    SM90_PREFILL_FP8,
    block_seqs,
    decode_tiles,
    prefill_tiles,
    timed_attention,
)
from nibble.kernels.runtime.launch import (
    KNOWN_GLUON,
    cache_pointer,
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.runtime.target import target
from nibble.kernels.runtime.workspace import NUM_COUNTERS, Workspace
from nibble.kernels.specs import Attention, AttentionMetadata, CacheSpec

Strided = tuple[Tensor, int, int]  # [T, heads, width], its token stride and its head stride


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    workspace: Workspace,
    *,
    sm90_prefill: bool = True,
) -> Tensor:
    """Apply QK norm and RoPE, write k and v to the cache, and attend: [T, heads * head_dim].

    q [T, heads, head_dim], k and v [T, kv_heads, head_dim] may be views. Without `sm90_prefill`,
    the Triton prefill kernel serves on Hopper too, and Gluon is not imported.
    """
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    if not out.numel():
        return out.flatten(1)
    inputs, geometry = (_strided(q), _strided(k), _strided(v)), describe(q.shape[1], cache, spec)
    use_sm90 = sm90_prefill and metadata.may_prefill and _sm90_prefill_serves(cache, spec, q.dtype)
    cache = cache_pointer(cache)
    if not metadata.decode_only:
        # The queries wait in `out`, in the type that multiplies the cache.
        q_rotated = out.view(torch.float16) if geometry.fp8 and q.dtype == torch.bfloat16 else out
        if use_sm90 and _fixes_max(q_rotated, geometry):
            q_rotated = torch.empty_like(out)  # A work tile may need them a second time.
        _write_cache(*inputs, cache, q_rotated, out, metadata, spec, geometry)
        if metadata.may_prefill:
            _prefill(q_rotated, cache, out, metadata, spec, geometry, workspace, use_sm90)
    _decode(*inputs, cache, out, metadata, spec, geometry, workspace)
    return out.flatten(1)


def write_kv(
    k: Tensor, v: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention
) -> None:
    """Apply the K norm and RoPE, and write k and v [T, kv_heads, head_dim] to the cache."""
    # The kernel also rotates queries. It is given one head of k as those, and a place for them.
    geometry, unused = describe(1, cache, spec), k.new_empty(len(k), 1, k.shape[2])
    cache = cache_pointer(cache)
    keys = _strided(k)
    _write_cache(keys, keys, _strided(v), cache, unused, unused, metadata, spec, geometry)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention
) -> Tensor:
    """Do what `write_kv` does, and return q after its norm and RoPE, in the type for the cache."""
    geometry = describe(q.shape[1], cache, spec)
    dtype = torch.float16 if geometry.fp8 and q.dtype == torch.bfloat16 else q.dtype
    out = torch.empty(q.shape, dtype=dtype, device=q.device)
    cache = cache_pointer(cache)
    _write_cache(_strided(q), _strided(k), _strided(v), cache, out, out, metadata, spec, geometry)
    return out


def sm90_prefill_unsupported(cache: CacheSpec, dtype: torch.dtype) -> list[str]:
    """Why the Gluon prefill kernel would not serve a layer on Hopper, in a model of `dtype`.

    The list is empty if it would. It depends neither on the GPU nor on Triton's version.
    """
    if not cache.num_heads:
        return ["this rank holds none of the layer's heads"]
    reasons = []
    if dtype.itemsize != 2:
        name = str(dtype).removeprefix("torch.")
        reasons.append(f"the model's dtype is {name}, not bfloat16 or float16")
    if cache.head_dim not in SM90_PREFILL:
        reasons.append(f"the head size is {cache.head_dim}, not 64, 128 or 256")
    return reasons


def _sm90_prefill_serves(cache: Tensor, spec: Attention, dtype: torch.dtype) -> bool:
    if not KNOWN_GLUON or nvidia_arch(cache.device) != 90:
        return False
    _, _, kv_heads, _, head_dim = cache.shape
    fp8 = cache.dtype if cache.itemsize == 1 else None
    layer = CacheSpec(kv_heads, head_dim, window=spec.window, dtype=fp8)
    return not sm90_prefill_unsupported(layer, dtype)


def _fixes_max(q_rotated: Tensor, geometry: Geometry) -> bool:
    """Whether the Gluon kernel keeps the first KV tile's maximum, which a window may hide."""
    long_enough = len(q_rotated) >= FIXED_MAX_MIN_TOKENS
    return long_enough and q_rotated.dtype == torch.bfloat16 and not geometry.window


def _strided(x: Tensor) -> Strided:
    if x.stride(2) != 1:
        x = x.contiguous()
    return x, x.stride(0), x.stride(1)


def _cos_sin(spec: Attention) -> Tensor | None:
    return spec.rotary.table.contiguous() if spec.rotary else None


def _sequence_arguments(metadata: AttentionMetadata) -> tuple[Tensor | int, ...]:
    pages = metadata.page_table
    return metadata.query_start_loc, metadata.seq_lens, metadata.rows, pages, pages.stride(0)


def _write_cache(
    q: Strided,
    k: Strided,
    v: Strided,
    cache: Tensor,
    q_rotated: Tensor,
    out: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    geometry: Geometry,
) -> None:
    kv_heads = next_power_of_2(geometry.kv_heads)
    warps = min(max(kv_heads * geometry.main.block // 256, 1), 16)
    launch_kernel(
        write_cache,
        (len(out),),
        *q,
        *k,
        *v,
        spec.q_norm,
        spec.k_norm,
        _cos_sin(spec),
        cache,
        spec.cache_scales,
        q_rotated,
        out,
        metadata.positions,
        metadata.slot_mapping,
        HEADS=max(1, 512 * warps // geometry.main.block),
        KV_HEADS=kv_heads,
        G=geometry,
        num_warps=warps,
        **pdl_options(out.device),
    )


def _prefill(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    geometry: Geometry,
    workspace: Workspace,
    use_sm90: bool,
) -> None:
    num_seqs = len(metadata.seq_lens)

    def num_work_tiles(block_m: int) -> int:
        short_blocks = max(1, min(num_seqs, len(out) // 2))
        return (len(out) * geometry.group // block_m + short_blocks) * geometry.kv_heads

    arguments = (
        q,
        spec.sinks,
        cache,
        spec.cache_scales,
        out,
        *_sequence_arguments(metadata),
        num_seqs,
    )
    constants = {"BLOCK_SEQS": block_seqs(num_seqs), "G": geometry, **pdl_options(out.device)}
    if use_sm90:
        from nibble.kernels.attention.sm90_prefill import attend_prefill_hopper

        sm90_tiles = (SM90_PREFILL_FP8 if geometry.fp8 else SM90_PREFILL)[geometry.width]
        overflowed = out.new_empty(num_work_tiles(sm90_tiles.block_m), dtype=torch.int32)
        passes = [(True, 0), (False, 1)] if _fixes_max(q, geometry) else [(False, 0)]
        for fixed_max, repeating in passes:
            launch_kernel(
                attend_prefill_hopper,
                (min(len(overflowed), num_sms(out.device)),),
                *(*arguments, workspace.counters, overflowed, repeating),
                T=sm90_tiles,
                FIXED_MAX=fixed_max,
                **constants,
            )
    else:
        card = target(out.device)
        tiles = timed_attention(prefill_tiles(geometry, out.dtype, card), "prefill", geometry, card)
        grid = (num_work_tiles(tiles.block_m),)
        launch_kernel(attend_prefill, grid, *arguments, **tiles.options, **constants)


def _merge_levels(split_budget: int) -> int:
    """The depth of the tree that merges split-KV outputs.

    Two levels merge 64 splits. With few KV heads, one long sequence needs more to fill a GPU.
    """
    return 3 if split_budget >= 128 else 2


def _decode(
    q: Strided,
    k: Strided,
    v: Strided,
    cache: Tensor,
    out: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    geometry: Geometry,
    workspace: Workspace,
) -> None:
    card = target(out.device)
    tiles = timed_attention(decode_tiles(geometry, out.dtype, card), "decode", geometry, card)
    num_seqs, block = len(metadata.seq_lens), geometry.main.block
    max_seqs = len(out) if metadata.decode_only else min(num_seqs, len(out))
    head_blocks = geometry.kv_heads * cdiv(geometry.group, tiles.block_m)
    programs = min(tiles.programs_per_sm * num_sms(out.device), NUM_COUNTERS)
    split_budget = max(1, programs // head_blocks)
    partial_rows = min(tiles.block_m, next_power_of_2(geometry.group))
    partials = out.new_empty(
        split_budget * head_blocks * partial_rows * (block + 1), dtype=torch.float32
    )
    pdl = pdl_options(out.device)
    if metadata.run_len > 1:  # Its prologue reads the cache, which the kernel just before writes.
        pdl.pop("launch_pdl", None)
    launch_kernel(
        attend_decode,
        ((max_seqs + split_budget) * head_blocks,),
        *q,
        *k,
        *v,
        spec.q_norm,
        spec.k_norm,
        _cos_sin(spec),
        spec.sinks,
        cache,
        spec.cache_scales,
        out,
        *_sequence_arguments(metadata),
        metadata.positions,
        metadata.slot_mapping,
        num_seqs,
        len(out) if metadata.decode_only else 0,
        split_budget,
        partials,
        workspace.counters,
        BLOCK_SEQS=block_seqs(max(num_seqs, max_seqs)),
        PARTIAL_ROWS=partial_rows,
        MERGE_ROWS=min(partial_rows, max(1, 256 * tiles.num_warps // block)),
        MERGE_LEVELS=_merge_levels(split_budget),
        G=geometry,
        **tiles.options,
        **pdl,
    )
