"""Mamba-2's two kernels: one token at a time, and a chunk at a time on the tensor cores.

Both take, with the `Shape` G:

x      [T, heads, head_dim]                 tokens may be strided, here and in b, c and dt
b, c   [T, groups, state_dim]
dt     [T, heads]                           before its bias and softplus
a, d, dt_bias  [heads]                      float32
out    [T, heads, head_dim]
state  [slots, heads, head_dim, state_dim]  float32; slots are strided

A program owns ROWS of one head's channels, and only it reads or writes their state.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibble.kernels.recurrent.sequences import STEP_ARGUMENTS, locate, softplus, zero_padding
from nibble.kernels.runtime.launch import pdl_wait

LOG2_E = tl.constexpr(1.4426950408889634)
# One token's decay, to the base 2, that leaves nothing. Lower ones would only cost the sums digits.
FORGOTTEN = tl.constexpr(-32.0)
SPAN = tl.constexpr(1024)  # tokens whose decays are worked out at once


class Shape(NamedTuple):
    heads: int
    head_dim: int
    state_dim: int
    state_block: int  # a power of two
    group_size: int
    head_offset: int
    min_step: float
    max_step: float


@triton.jit
def _step_size(raw: tl.tensor, bias: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(raw.to(tl.float32) + bias), G.min_step), G.max_step)


@triton.jit
def _own_rows(ROWS: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, the place of its group in b and c, and its first channel in the head."""
    PER_HEAD: tl.constexpr = (G.head_dim + ROWS - 1) // ROWS
    head = tl.program_id(0) // PER_HEAD
    group = (head + G.head_offset) // G.group_size
    return head, group * G.state_dim, tl.program_id(0) % PER_HEAD * ROWS


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def mamba_update(
    x: tl.tensor,
    x_stride: int,
    b: tl.tensor,
    b_stride: int,
    c: tl.tensor,
    c_stride: int,
    dt: tl.tensor,
    dt_stride: int,
    a: tl.tensor,
    d: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    slot_stride: int,
    query_start_loc: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_seqs: int,
    num_tokens: int,
    ROWS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Serves the sequences that have one token, all in float32, and zeroes padding tokens.

    Their states are read before the wait for x, so the kernel just before must not write those.
    """
    WIDTH: tl.constexpr = G.heads * G.head_dim
    seq = tl.program_id(1)
    head, group, first = _own_rows(ROWS, G)
    rows = first + tl.arange(0, ROWS)[:, None]
    # Runs of four, so that each thread loads b and c for just the state that it holds.
    columns = tl.max_contiguous(tl.arange(0, G.state_block), 4)[None, :]
    channels, held = head * G.head_dim + rows, rows < G.head_dim
    token, count, source, target = locate(query_start_loc, sources, targets, seq)
    padding = tl.load(query_start_loc + num_seqs)
    rate, skip, bias = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)
    inside = held & (columns < G.state_dim) & (count == 1)
    state += channels * G.state_dim + columns
    memory = tl.load(state + source * slot_stride, inside & (source >= 0), 0.0)

    pdl_wait(PDL)
    # Not in the branch, where the assembler would issue these loads one after another.
    raw = tl.load(dt + token * dt_stride + head, count == 1, 0.0)
    values = tl.load(x + token * x_stride + channels, held & (count == 1), 0.0)
    keys = tl.load(b + token * b_stride + group + columns, inside, 0.0)
    queries = tl.load(c + token * c_stride + group + columns, inside, 0.0)
    tl.debug_barrier()  # in a small tile, several warps read the same part of the state
    if count == 1:
        step = _step_size(raw, bias, G)
        memory = memory * tl.exp(step * rate) + (values.to(tl.float32) * step) * keys.to(tl.float32)
        tl.store(state + target * slot_stride, memory, inside & (target >= 0))
        y = tl.sum(memory * queries.to(tl.float32), 1, keep_dims=True) + skip * values.to(
            tl.float32
        )
        tl.store(out + token * WIDTH + channels, y, held)
    zero_padding(out + channels, held, padding + seq, num_seqs, num_tokens, WIDTH)


@triton.jit
def _next_prompt(
    query_start_loc: tl.tensor, seq: tl.tensor, num_seqs: int, above: int, most: int
) -> tl.tensor:
    """The first of this program's sequences from `seq` on whose length is in range, or num_seqs."""
    found = num_seqs
    while seq < found:
        seqs = seq + tl.arange(0, 128) * tl.num_programs(1)
        ends = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
        counts = ends - tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
        found = tl.min(tl.where((counts > above) & (counts <= most), seqs, num_seqs))
        seq += 128 * tl.num_programs(1)
    return found


@triton.jit
def _note_decays(
    notes: tl.tensor,
    dt: tl.tensor,
    dt_stride: int,
    rate: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    CHUNK: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Writes two rows of SPAN logarithms, to the base 2, of which `count` are for real tokens.

    `later` is of the decay from a chunk's start through a token; `earlier`, of that decay divided
    by the token's step. Token j then reaches token i with the weight 2 ** (later[i] - earlier[j]).
    """
    tokens = tl.arange(0, SPAN)
    step = _step_size(tl.load(dt + tokens * dt_stride, tokens < count, 0.0), bias, G)
    own = tl.where(tokens < count, tl.maximum(step * (rate * LOG2_E), FORGOTTEN), 0.0)
    logs = tl.cumsum(own.reshape(SPAN // CHUNK, CHUNK), 1).reshape(SPAN)
    tl.debug_barrier()  # other warps may still be reading the notes before these
    tl.store(notes + tokens, logs)
    tl.store(
        notes + SPAN + tokens,
        logs - tl.where(tokens < count, tl.log2(tl.maximum(step, 1e-37)), -float("inf")),
    )
    tl.debug_barrier()


@triton.jit
def _product(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + left @ right, where one side is float32 and may be past the range of float16."""
    if left.dtype == tl.bfloat16 or right.dtype == tl.bfloat16:
        return tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    else:
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=PRECISION)


@triton.jit
def _chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    memory: tl.tensor,
    notes: tl.tensor,
    skip: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's outputs and the transposed state after it: attention with decays for a softmax."""
    turns = tl.arange(0, keys.shape[0])
    later, earlier = tl.load(notes + turns), tl.load(notes + SPAN + turns)
    whole = tl.load(notes + keys.shape[0] - 1)
    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    causal = turns[:, None] >= turns[None, :]
    scores *= tl.exp2(tl.where(causal, later[:, None] - earlier[None, :], -float("inf")))
    y = _product(queries, memory, None, PRECISION) * tl.exp2(later)[:, None]
    y = _product(scores, values, y + skip * values.to(tl.float32), PRECISION)
    written = values.to(tl.float32) * tl.exp2(whole - earlier)[:, None]
    return y, _product(tl.trans(keys), written, memory * tl.exp2(whole), PRECISION)


@triton.jit(do_not_specialize=[*STEP_ARGUMENTS, "above", "most"])
def mamba_chunks(
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    b: tl.tensor,
    B_STRIDE: tl.constexpr,
    c: tl.tensor,
    C_STRIDE: tl.constexpr,
    dt: tl.tensor,
    dt_stride: int,
    a: tl.tensor,
    d: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    slot_stride: int,
    query_start_loc: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_seqs: int,
    above: int,
    most: int,
    notes: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Serves the sequences with above < tokens <= most; the grid's second axis deals them out.

    The state stays in registers, in float32, from a sequence's first chunk to its last. Strides are
    constants, since the loop has no registers to spare for addresses.

    notes [programs, 2, SPAN] is float32 scratch. Decays are worked out there for many chunks at
    once, which keeps them out of the loop whose every turn waits for the one before.
    """
    WIDTH: tl.constexpr = G.heads * G.head_dim
    head, group, first = _own_rows(ROWS, G)
    rows, columns = first + tl.arange(0, ROWS)[None, :], tl.arange(0, G.state_block)
    channels, held, used = head * G.head_dim + rows, rows < G.head_dim, columns < G.state_dim
    rate, skip, bias = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)
    state += channels * G.state_dim + columns[:, None]
    notes += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * SPAN
    seq = _next_prompt(query_start_loc, tl.program_id(1), num_seqs, above, most)

    pdl_wait(PDL)
    while seq < num_seqs:
        start, count, source, target = locate(query_start_loc, sources, targets, seq)
        memory = tl.load(state + source * slot_stride, held & used[:, None] & (source >= 0), 0.0)
        for begun in tl.range(0, count, SPAN, disable_licm=True):
            token, left = start + begun, tl.minimum(count - begun, SPAN)
            _note_decays(
                notes, dt + token * dt_stride + head, dt_stride, rate, bias, left, CHUNK, G
            )
            for done in tl.range(0, left, CHUNK, num_stages=STAGES):
                turns = tl.arange(0, CHUNK)[:, None]
                tokens, real = token + done + turns, turns < left - done
                queries = tl.load(c + group + tokens * C_STRIDE + columns, real & used, 0.0)
                keys = tl.load(b + group + tokens * B_STRIDE + columns, real & used, 0.0)
                values = tl.load(x + tokens * X_STRIDE + channels, real & held, 0.0)
                y, memory = _chunk(queries, keys, values, memory, notes + done, skip, PRECISION)
                tl.store(out + tokens * WIDTH + channels, y, real & held)
        tl.store(state + target * slot_stride, memory, held & used[:, None] & (target >= 0))
        seq = _next_prompt(query_start_loc, seq + tl.num_programs(1), num_seqs, above, most)
