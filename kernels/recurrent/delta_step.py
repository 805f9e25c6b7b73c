"""The gated delta rule's decode kernel, and the gates that it shares with the chunked scan."""

import triton
import triton.language as tl

from nibble.kernels.recurrent.sequences import (
    METADATA_ARGUMENTS,
    is_stepped,
    load_sequence,
    softplus,
    zero_padding,
)
from nibble.kernels.runtime.launch import pdl_wait, prefetch

# The gates are read as scalars, so Triton must not specialize on their alignment.
GATE_ARGUMENTS = ["a", "a_stride", "b", "b_stride"]


@triton.jit
def to_log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.lower_bound < 0:
        return G.lower_bound * tl.sigmoid(rate * (a.to(tl.float32) + bias))
    else:
        return -rate * softplus(a.to(tl.float32) + bias)


@triton.jit
def load_gates(
    a: tl.tensor, b: tl.tensor, valid: tl.tensor, rate: tl.tensor, bias: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Compute the log of the decay, and beta. For tokens that are not `valid`, both are 0."""
    log_decay = to_log_decay(tl.load(a, valid, 0.0), rate, bias, G)
    beta = tl.sigmoid(tl.load(b, valid, 0.0).to(tl.float32))
    return tl.where(valid, log_decay, 0.0), tl.where(valid, beta, 0.0)


@triton.jit
def inv_l2_norms(rows: tl.tensor, G: tl.constexpr) -> tl.tensor:
    rows = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + G.eps)


@triton.jit(do_not_specialize=METADATA_ARGUMENTS + GATE_ARGUMENTS)
def delta_step(
    q: tl.tensor,
    q_stride: int,
    k: tl.tensor,
    k_stride: int,
    v: tl.tensor,
    v_stride: int,
    a: tl.tensor,
    a_stride: int,
    b: tl.tensor,
    b_stride: int,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    ssm_state: tl.tensor,
    out: tl.tensor,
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
    """Apply the recurrence to the sequences that have from 1 to TOKENS tokens.

    q, k       [T, key heads, key_dim]             tokens may be strided, as in v, a and b
    ssm_state  [slots, heads, value_dim, key_dim]  float32, read and written once
    out        [T, heads, value_dim]               contiguous; padding tokens get zeros here

    A program updates ROWS rows of one head's state, in a grid-stride loop over the sequences.
    """
    BLOCKS: tl.constexpr = (G.value_dim + ROWS - 1) // ROWS
    head, first_row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * ROWS
    first_seq, seq_stride = tl.program_id(1), tl.num_programs(1)
    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, G.key_block)[None, :]
    row_mask, column_mask = rows < G.value_dim, columns < G.key_dim
    channels = (head + G.offset) // G.group * G.key_dim + columns
    token, query_len, read_slot, write_slot = load_sequence(
        query_start_loc, read_slots, write_slots, first_seq
    )
    first_padding = tl.load(query_start_loc + num_seqs) + first_seq
    gate = head * G.key_dim + tl.where(column_mask, columns, 0) if G.per_channel else head
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + gate)
    ssm_state += head * G.value_dim * G.key_dim
    if PDL and G.value_dim % ROWS == 0 and G.key_dim % 4 == 0 and G.slot_stride % 4 == 0:
        one = tl.zeros([1], tl.int32)
        wanted = is_stepped(query_len, write_slot, TOKENS, STATES_ONLY) & (read_slot >= one)
        tile = ssm_state + read_slot * G.slot_stride + first_row * G.key_dim
        prefetch(tile + one, wanted, ROWS * G.key_dim)
    pdl_wait(PDL)
    out += head * G.value_dim + rows
    for seq in tl.range(first_seq, num_seqs, seq_stride, disable_licm=True):
        if is_stepped(query_len, write_slot, TOKENS, STATES_ONLY):
            offsets, valid = rows[:, None] * G.key_dim + columns, row_mask[:, None] & column_mask
            state = tl.load(
                ssm_state + read_slot * G.slot_stride + offsets, valid & (read_slot >= 0), 0.0
            )
            outputs: tl.tuple = ()
            for i in tl.static_range(TOKENS):
                at, is_real = token + i, True if i == 0 else i < query_len
                query = tl.load(q + at * q_stride + channels, column_mask & is_real, 0.0)
                key = tl.load(k + at * k_stride + channels, column_mask & is_real, 0.0)
                values = v + at * v_stride + head * G.value_dim + rows
                value = tl.load(values, row_mask & is_real, 0.0)
                gates = a + at * a_stride + gate, b + at * b_stride + head
                log_decay, beta = load_gates(*gates, is_real, rate, bias, G)
                key = key.to(tl.float32) * inv_l2_norms(key, G)[:, None]
                query = query.to(tl.float32) * (inv_l2_norms(query, G)[:, None] * G.scale)
                state *= tl.exp(log_decay)
                delta = (value.to(tl.float32) - tl.sum(state * key, 1)) * beta
                state += delta[:, None] * key
                if i == TOKENS - 1:
                    targets = ssm_state + write_slot * G.slot_stride + offsets
                    tl.store(targets, state, valid & (write_slot >= 0))
                outputs += (tl.sum(state * query, 1),)
            # Stored only now, so that no token's loads have to wait behind a store.
            for i in tl.static_range(0 if STATES_ONLY else TOKENS):
                tl.store(out + (token + i) * G.width, outputs[i], row_mask & (i < query_len))
        if seq + seq_stride < num_seqs:
            token, query_len, read_slot, write_slot = load_sequence(
                query_start_loc, read_slots, write_slots, seq + seq_stride
            )
    zero_padding(out, row_mask, first_padding, seq_stride, num_tokens, G.width)
