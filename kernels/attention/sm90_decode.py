"""Launches Hopper's decode attention, a fast path over decode.py for small batches.

cuda/sm90_decode.cu describes the kernel. NVRTC compiles it for each layer, run length and tile.
"""

import ctypes
import functools
from ctypes import c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nibble.kernels.attention.geometry import Geometry, describe
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import cdiv, launch_kernel, num_sms, nvidia_arch
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Attention, AttentionMetadata

HEAD_DIMS = 64, 128, 256, 512
TILE_KEYS = 16  # The new tokens of a sequence must fit in one tile.
MAX_SPLIT_RUNS = 32  # With more sequences, the kernel splits none.
MAX_SPLITS = 128  # of all heads together
MAX_BLOCK_OUTPUTS = 4096  # rows times channels, which a warp keeps in registers

_SOURCES = Path(__file__).with_name("cuda")


class DecodeParams(ctypes.Structure):
    """The kernel's argument, as cuda/common.cuh declares it."""

    _fields_ = (
        *((name, c_void_p) for name in ("q", "k", "v", "q_norm", "k_norm", "cos_sin", "sinks")),
        *((name, c_void_p) for name in ("cache_scales", "cache", "out", "seq_lens", "rows")),
        *((name, c_void_p) for name in ("page_table", "positions", "slot_mapping")),
        *((name, c_void_p) for name in ("partial_values", "partial_stats")),
        ("page_stride", c_int64),
        *((f"{name}_{axis}_stride", c_int) for name in "qkv" for axis in ("token", "head")),
        *((name, c_int) for name in ("row_stride", "num_runs", "split_budget")),
        *((name, c_float) for name in ("scale", "eps")),
    )


@dataclass(frozen=True)
class Tiles:
    rows: int  # A row is one query head of one token.
    num_warps: int
    num_stages: int
    min_blocks: int = 1  # of `__launch_bounds__`, which limits the registers


@functools.cache
def choose_tiles(geometry: Geometry, run_len: int, num_runs: int, sms: int) -> Tiles:
    """Choose between a large block for each SM and, for more sequences, several small ones.

    Both were measured on an H100, in whole layers of Qwen3-30B-A3B and gpt-oss-20b and alone.
    """
    needed, dim = run_len * geometry.group, geometry.width
    if dim == 512:  # Not measured: 8 rows fill the registers, and 128 KiB of tiles shared memory.
        return Tiles(8, 8 if geometry.fp8 else 4, 1)
    stages = {64: 4, 128: 3, 256: 2, 512: 1}[dim * (1 if geometry.fp8 else 2)]

    def even_share(most_rows: int) -> int:
        return 8 * cdiv(needed, 8 * cdiv(needed, most_rows))

    rows = even_share(16)
    if 2 * num_runs * geometry.kv_heads * cdiv(needed, rows) > sms:
        return Tiles(even_share(min(32, MAX_BLOCK_OUTPUTS // dim)), 4, stages)
    # With 80 registers, a block fits beside those of the projections before and after it.
    return Tiles(rows, 8, stages, 3 if rows == 8 and dim == 128 and not geometry.fp8 else 1)


def max_decode_batch(kv_heads: int, device: torch.device) -> int:
    """The largest decode-only step that the kernel serves. Beyond it, Triton's is about as fast."""
    return min(MAX_SPLIT_RUNS, num_sms(device) // kv_heads)


def takes_layer(spec: Attention, head_dim: int, dtype: torch.dtype) -> bool:
    """Whether the kernel can be built for a layer, in a model of `dtype`."""
    norm_dtypes = {None if norm is None else norm.dtype for norm in (spec.q_norm, spec.k_norm)}
    has_plain_norms = norm_dtypes in ({None}, {dtype}, {torch.float32})
    return head_dim in HEAD_DIMS and dtype.itemsize == 2 and has_plain_norms


def takes_step(
    num_tokens: int, kv_heads: int, decode_only: bool, run_len: int, device: torch.device
) -> bool:
    """Whether the kernel serves a step on this device."""
    if nvidia_arch(device) != 90 or not num_tokens * kv_heads:
        return False
    if decode_only:
        return num_tokens <= max_decode_batch(kv_heads, device)
    return 1 < run_len <= TILE_KEYS and num_tokens % run_len == 0


def serves(q: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention) -> bool:
    """Whether `attend` should be called with these arguments."""
    step = len(q), cache.shape[2], metadata.decode_only, metadata.run_len, q.device
    lists_every_token = len(metadata.seq_lens) >= len(q)
    return lists_every_token and takes_step(*step) and takes_layer(spec, q.shape[2], q.dtype)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    workspace: Workspace,
) -> Tensor:
    """Do what `paged.attend` does, in one launch, for a decode-only step or a verify step."""
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    geometry, run_len = describe(q.shape[1], cache, spec), metadata.run_len
    num_runs, sms = len(out) // run_len, num_sms(out.device)
    tiles = choose_tiles(geometry, run_len, num_runs, sms)
    head_blocks = geometry.kv_heads * cdiv(run_len * geometry.group, tiles.rows)
    split_budget = max(min(sms, MAX_SPLITS) // head_blocks, 1)
    partials = workspace.mailboxes
    tensors = {"q": q, "k": k, "v": v, "q_norm": spec.q_norm, "k_norm": spec.k_norm}
    tensors |= {"cos_sin": spec.rotary.table.contiguous() if spec.rotary else None}
    tensors |= {"sinks": spec.sinks, "cache_scales": spec.cache_scales, "cache": cache, "out": out}
    tensors |= {"seq_lens": metadata.seq_lens, "rows": metadata.rows}
    tensors |= {"page_table": metadata.page_table, "positions": metadata.positions}
    tensors |= {"slot_mapping": metadata.slot_mapping, "partial_values": partials}
    params = DecodeParams(
        **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
        partial_stats=partials.data_ptr() + partials.nbytes * 2 // 3,
        page_stride=cache.stride(0) * cache.itemsize,
        q_token_stride=q.stride(0),
        q_head_stride=q.stride(1),
        k_token_stride=k.stride(0),
        k_head_stride=k.stride(1),
        v_token_stride=v.stride(0),
        v_head_stride=v.stride(1),
        row_stride=metadata.page_table.stride(0),
        num_runs=num_runs,
        split_budget=split_budget,
        scale=geometry.scale,
        eps=geometry.eps,
    )
    norm_dtype = None if spec.q_norm is None else spec.q_norm.dtype
    kernel = _kernel(geometry, tiles, run_len, out.dtype, norm_dtype, spec.sinks is not None)
    extra_splits = split_budget - 1 if num_runs <= MAX_SPLIT_RUNS else 0
    grid = ((num_runs + extra_splits) * head_blocks,)
    launch_kernel(kernel, grid, params, _shared_bytes(geometry, tiles), out.device)
    return out.flatten(1)


def _shared_bytes(geometry: Geometry, tiles: Tiles) -> int:
    """The size of the kernel's `Shared`."""
    dim = geometry.width
    tile = 2 * TILE_KEYS * dim * (1 if geometry.fp8 else 2)
    warp = max(tiles.num_stages * tile, 128 * cdiv(tiles.rows * (4 * dim + 24), 128))
    return tiles.num_warps * warp + tile + tiles.rows * (2 * dim + 16)


@functools.cache
def _kernel(
    geometry: Geometry,
    tiles: Tiles,
    run_len: int,
    dtype: torch.dtype,
    norm_dtype: torch.dtype | None,
    has_sinks: bool,
) -> nvrtc.CudaKernel:
    constants = {
        "HEADS": geometry.heads,
        "KV_HEADS": geometry.kv_heads,
        "GROUP": geometry.group,
        "HEAD_OFFSET": geometry.offset,
        "HEAD_DIM": geometry.width,
        "PAIRS": geometry.main.pairs,
        "INTERLEAVED": geometry.main.interleaved,
        "WINDOW": geometry.window,
        "PAGE_SIZE": geometry.page_size,
        "IS_FP8": geometry.fp8,
        "IS_BF16": dtype == torch.bfloat16,
        "HAS_NORM": norm_dtype is not None,
        "NORM_IS_FP32": norm_dtype == torch.float32,
        "VALUE_NORM": geometry.value_norm,
        "HAS_SINKS": has_sinks,
        "RUN_LEN": run_len,
        "ROW_TILES": tiles.rows // 8,
        "WARPS": tiles.num_warps,
        "STAGES": tiles.num_stages,
        "MIN_BLOCKS": tiles.min_blocks,
        "SHARED_BYTES": _shared_bytes(geometry, tiles),
    }
    headers = {path.name: path.read_text() for path in sorted(_SOURCES.glob("*.cuh"))}
    headers["config.cuh"] = "".join(
        f"constexpr int {k} = {int(v)};\n" for k, v in constants.items()
    )
    headers["layout.cuh"] = nvrtc.layout_assertions(DecodeParams)
    source = (_SOURCES / "sm90_decode.cu").read_text()
    return nvrtc.CudaKernel("sm90_decode", source, 32 * tiles.num_warps, headers)
