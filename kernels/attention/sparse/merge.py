"""Merges the splits of `attend_gathered`, fused with what follows: a projection, or RoPE undone."""

import triton
import triton.language as tl

from nibble.kernels.attention.sparse.entries import rotate
from nibble.kernels.runtime.launch import pdl_wait


@triton.jit(do_not_specialize=["lengths", "num_tokens", "splits"])
def merge_splits(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    value_up: tl.tensor,
    head_stride: int,
    cos_sin: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    splits: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge partials [T, splits, HEADS, WIDTH] into out [T, HEADS, OUT].

    value_up  [HEADS, OUT, WIDTH], MLA's value projection, with `head_stride`; or None
    cos_sin   the table of the RoPE that H describes, to undo it; or None

    A program takes BLOCK_OUT channels of one head, and strides over blocks of ROWS partials, which
    `splits` divides. The merge is a matmul, whose left side has each token's weights in a row.
    """
    PER_HEAD: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    head = tl.program_id(0) // PER_HEAD
    columns = tl.program_id(0) % PER_HEAD * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    if value_up is None:
        channels = columns
    else:
        channels = tl.arange(0, BLOCK)[None, :]
        weight_rows = value_up + head * head_stride + tl.trans(columns) * WIDTH
        weight = tl.load(weight_rows + channels, tl.trans(columns < OUT) & (channels < WIDTH), 0.0)
    places, each = tl.arange(0, ROWS), ROWS // splits
    owns = places[None, :] // splits == places[:, None]
    pdl_wait(PDL)
    for block in range(tl.program_id(1), tl.cdiv(num_tokens, each), tl.num_programs(1)):
        indices = block * ROWS + places
        rows, exists = indices.to(tl.int64) * HEADS + head, indices < num_tokens * splits
        lse = tl.where(owns, tl.load(partial_lse + rows, exists, 0.0)[None, :], -float("inf"))
        mask = exists[:, None] & (channels < WIDTH)
        values = tl.load(partials + rows[:, None] * WIDTH + channels, mask, 0.0)
        largest = tl.where(places < each, tl.max(lse, 1), 0.0)
        probs = tl.exp2(lse - largest[:, None]).to(values.dtype)
        total = tl.where(places < each, tl.sum(probs.to(tl.float32), 1), 1.0)
        result = tl.dot(probs, values, input_precision="ieee") * (1.0 / total)[:, None]
        tokens = (block * each + places).to(tl.int64)[:, None]
        valid = (places[:, None] < each) & (tokens < num_tokens)
        if value_up is not None:
            result = tl.dot(result.to(weight.dtype), tl.trans(weight), input_precision="ieee")
        if cos_sin is not None:
            positions = tl.maximum(tl.load(lengths + tokens, valid, 0) - 1, 0)
            result = rotate(result, columns, cos_sin, positions, H, -1.0)
        tl.store(out + (tokens * HEADS + head) * OUT + columns, result, valid & (columns < OUT))
