"""Mamba-2's kernels: the selective state update for decoding, and the chunked scan for prefill.

Both take these tensors, whose sizes are in the `Geometry` G:

x              [T, heads, head_dim]                 tokens may be strided, as in b, c and dt
b, c           [T, groups, state_dim]
dt             [T, heads]                           before its bias and softplus
a, d, dt_bias  [heads]                              float32
out            [T, heads, head_dim]
ssm_state      [slots, heads, head_dim, state_dim]  float32; slots are strided

Seen as linear attention, c is the query, b the key and x the value. A program owns ROWS of one
head's channels, and only it reads or writes their state.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibble.kernels.recurrent.sequences import (
    METADATA_ARGUMENTS,
    is_stepped,
    load_sequence,
    softplus,
    zero_padding,
)
from nibble.kernels.runtime.launch import pdl_wait

LOG2_E = tl.constexpr(1.4426950408889634)
# This log2 decay already erases the state. A lower one would only cost the sums precision.
MIN_LOG_DECAY = tl.constexpr(-32.0)
SEGMENT = tl.constexpr(1024)  # tokens whose decays are computed at once


class Geometry(NamedTuple):
    """A layer's sizes, as compile-time constants of the kernels."""

    heads: int
    head_dim: int
    state_dim: int
    state_block: int  # a power of two
    group_size: int
    head_offset: int
    min_dt: float
    max_dt: float


@triton.jit
def _time_step(raw: tl.tensor, bias: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(raw.to(tl.float32) + bias), G.min_dt), G.max_dt)


@triton.jit
def _program_rows(ROWS: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, its group's offset in b and c, and its first channel in the head."""
    PER_HEAD: tl.constexpr = (G.head_dim + ROWS - 1) // ROWS
    head = tl.program_id(0) // PER_HEAD
    group = (head + G.head_offset) // G.group_size
    return head, group * G.state_dim, tl.program_id(0) % PER_HEAD * ROWS


@triton.jit(do_not_specialize=METADATA_ARGUMENTS)
def mamba_state_update(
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
    ssm_state: tl.tensor,
    slot_stride: int,
    query_start_loc: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    num_seqs: int,
    num_tokens: int,
    TOKENS: tl.constexpr,
    STATES_ONLY: tl.constexpr,
    ROWS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Update the sequences that have 1 to TOKENS tokens, in float32, and zero the padding tokens.

    The states are read before the PDL wait, so the kernel just before this one must not write them.
    """
    WIDTH: tl.constexpr = G.heads * G.head_dim
    seq = tl.program_id(1)
    head, group, first = _program_rows(ROWS, G)
    rows = first + tl.arange(0, ROWS)[:, None]
    # Runs of four, so that each thread loads b and c for just the state that it holds.
    columns = tl.max_contiguous(tl.arange(0, G.state_block), 4)[None, :]
    channels, row_mask = head * G.head_dim + rows, rows < G.head_dim
    token, query_len, read_slot, write_slot = load_sequence(
        query_start_loc, read_slots, write_slots, seq
    )
    padding = tl.load(query_start_loc + num_seqs)
    rate, skip, bias = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)
    is_served = is_stepped(query_len, write_slot, TOKENS, STATES_ONLY)
    mask = row_mask & (columns < G.state_dim) & is_served
    ssm_state += channels * G.state_dim + columns
    state = tl.load(ssm_state + read_slot * slot_stride, mask & (read_slot >= 0), 0.0)

    pdl_wait(PDL)
    # Inside the branch below, ptxas would issue these loads one after another.
    inputs: tl.tuple = ()
    for i in tl.static_range(TOKENS):
        at, is_real = token + i, is_served if i == 0 else is_served & (i < query_len)
        inputs += (
            tl.load(dt + at * dt_stride + head, is_real, 0.0),
            tl.load(x + at * x_stride + channels, row_mask & is_real, 0.0),
            tl.load(b + at * b_stride + group + columns, mask & is_real, 0.0),
            tl.load(c + at * c_stride + group + columns, mask & is_real, 0.0),
        )
    tl.debug_barrier()  # in a small tile, several warps read the same part of the state
    if is_served:
        for i in tl.static_range(TOKENS):
            values, keys = inputs[4 * i + 1].to(tl.float32), inputs[4 * i + 2].to(tl.float32)
            time_step = tl.where(i < query_len, _time_step(inputs[4 * i], bias, G), 0.0)
            state *= tl.exp(time_step * rate)
            state += (values * time_step) * keys
            if i == TOKENS - 1:
                tl.store(ssm_state + write_slot * slot_stride, state, mask & (write_slot >= 0))
            y = tl.sum(state * inputs[4 * i + 3].to(tl.float32), 1, keep_dims=True) + skip * values
            if not STATES_ONLY:
                tl.store(out + (token + i) * WIDTH + channels, y, row_mask & (i < query_len))
    zero_padding(out + channels, row_mask, padding + seq, num_seqs, num_tokens, WIDTH)


@triton.jit
def _next_prefill(
    query_start_loc: tl.tensor, seq: tl.tensor, num_seqs: int, above_len: int, max_len: int
) -> tl.tensor:
    """Find this program's next sequence, from `seq` on, with a length in range; else num_seqs."""
    found = num_seqs
    while seq < found:
        seqs = seq + tl.arange(0, 128) * tl.num_programs(1)
        ends = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
        query_lens = ends - tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
        found = tl.min(tl.where((query_lens > above_len) & (query_lens <= max_len), seqs, num_seqs))
        seq += 128 * tl.num_programs(1)
    return found


@triton.jit
def _store_log_decays(
    log_decays: tl.tensor,
    dt: tl.tensor,
    dt_stride: int,
    rate: tl.tensor,
    bias: tl.tensor,
    query_len: tl.tensor,
    CHUNK: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Write a segment's log2 decays as two rows of SEGMENT values, of which `query_len` are valid.

    The first row, `to_token`, is the cumulative decay from a chunk's start through each token. The
    second, `from_token`, is that decay divided by the token's time step. Token j then contributes
    to token i with the weight 2 ** (to_token[i] - from_token[j]).
    """
    tokens = tl.arange(0, SEGMENT)
    time_step = _time_step(tl.load(dt + tokens * dt_stride, tokens < query_len, 0.0), bias, G)
    log_decay = tl.where(
        tokens < query_len, tl.maximum(time_step * (rate * LOG2_E), MIN_LOG_DECAY), 0.0
    )
    cumsum = tl.cumsum(log_decay.reshape(SEGMENT // CHUNK, CHUNK), 1).reshape(SEGMENT)
    tl.debug_barrier()  # other warps may still be reading the previous segment's values
    tl.store(log_decays + tokens, cumsum)
    tl.store(
        log_decays + SEGMENT + tokens,
        cumsum - tl.where(tokens < query_len, tl.log2(tl.maximum(time_step, 1e-37)), -float("inf")),
    )
    tl.debug_barrier()


@triton.jit
def _dot_mixed(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """acc + left @ right, where one operand is float32 and may be past the range of float16."""
    if left.dtype == tl.bfloat16 or right.dtype == tl.bfloat16:
        return tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), acc)
    else:
        return tl.dot(left.to(tl.float32), right.to(tl.float32), acc, input_precision=PRECISION)


@triton.jit
def _scan_chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    state: tl.tensor,
    log_decays: tl.tensor,
    skip: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Compute a chunk's outputs, as causal attention with decays, and the next transposed state."""
    offsets = tl.arange(0, keys.shape[0])
    to_token, from_token = tl.load(log_decays + offsets), tl.load(log_decays + SEGMENT + offsets)
    chunk_log_decay = tl.load(log_decays + keys.shape[0] - 1)
    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    causal = offsets[:, None] >= offsets[None, :]
    scores *= tl.exp2(tl.where(causal, to_token[:, None] - from_token[None, :], -float("inf")))
    y = _dot_mixed(queries, state, None, PRECISION) * tl.exp2(to_token)[:, None]
    y = _dot_mixed(scores, values, y + skip * values.to(tl.float32), PRECISION)
    decayed_values = values.to(tl.float32) * tl.exp2(chunk_log_decay - from_token)[:, None]
    state = _dot_mixed(tl.trans(keys), decayed_values, state * tl.exp2(chunk_log_decay), PRECISION)
    return y, state


@triton.jit(do_not_specialize=[*METADATA_ARGUMENTS, "above_len", "max_len"])
def mamba_chunk_scan(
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
    ssm_state: tl.tensor,
    slot_stride: int,
    query_start_loc: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    num_seqs: int,
    above_len: int,
    max_len: int,
    log_decays: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scan the sequences with above_len < query length <= max_len, striding over grid axis 1.

    The state stays in registers, in float32, from a sequence's first chunk to its last. Strides are
    constants, since the loop has no registers to spare for addresses.

    log_decays [programs, 2, SEGMENT] is float32 scratch. The decays of many chunks are computed
    there at once, which keeps that work out of the sequential loop.
    """
    WIDTH: tl.constexpr = G.heads * G.head_dim
    head, group, first = _program_rows(ROWS, G)
    rows, columns = first + tl.arange(0, ROWS)[None, :], tl.arange(0, G.state_block)
    channels = head * G.head_dim + rows
    row_mask, column_mask = rows < G.head_dim, columns < G.state_dim
    rate, skip, bias = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)
    ssm_state += channels * G.state_dim + columns[:, None]
    log_decays += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * SEGMENT
    seq = _next_prefill(query_start_loc, tl.program_id(1), num_seqs, above_len, max_len)

    pdl_wait(PDL)
    while seq < num_seqs:
        start, query_len, read_slot, write_slot = load_sequence(
            query_start_loc, read_slots, write_slots, seq
        )
        state = tl.load(
            ssm_state + read_slot * slot_stride,
            row_mask & column_mask[:, None] & (read_slot >= 0),
            0.0,
        )
        for segment_start in tl.range(0, query_len, SEGMENT, disable_licm=True):
            token, left = start + segment_start, tl.minimum(query_len - segment_start, SEGMENT)
            _store_log_decays(
                log_decays, dt + token * dt_stride + head, dt_stride, rate, bias, left, CHUNK, G
            )
            for chunk_start in tl.range(0, left, CHUNK, num_stages=STAGES):
                offsets = tl.arange(0, CHUNK)[:, None]
                tokens, valid = token + chunk_start + offsets, offsets < left - chunk_start
                queries = tl.load(c + group + tokens * C_STRIDE + columns, valid & column_mask, 0.0)
                keys = tl.load(b + group + tokens * B_STRIDE + columns, valid & column_mask, 0.0)
                values = tl.load(x + tokens * X_STRIDE + channels, valid & row_mask, 0.0)
                y, state = _scan_chunk(
                    queries, keys, values, state, log_decays + chunk_start, skip, PRECISION
                )
                tl.store(out + tokens * WIDTH + channels, y, valid & row_mask)
        tl.store(
            ssm_state + write_slot * slot_stride,
            state,
            row_mask & column_mask[:, None] & (write_slot >= 0),
        )
        seq = _next_prefill(query_start_loc, seq + tl.num_programs(1), num_seqs, above_len, max_len)
