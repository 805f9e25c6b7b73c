"""The gated delta rule for sequences of one token, and the gates that the chunked scan shares."""

import triton
import triton.language as tl

from nibble.kernels.recurrent.sequences import STEP_ARGUMENTS, locate, softplus, zero_padding
from nibble.kernels.runtime.launch import pdl_wait, prefetch

# The gates are read one by one, so their alignment must bring no new variant.
GATE_ARGUMENTS = ["a", "a_stride", "b", "b_stride"]


@triton.jit
def load_gates(
    a: tl.tensor, b: tl.tensor, real: tl.tensor, rate: tl.tensor, bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The log of the decay, and beta. Tokens that are not `real` keep the state as it is."""
    log_decay = -rate * softplus(tl.load(a, real, 0.0).to(tl.float32) + bias)
    beta = tl.sigmoid(tl.load(b, real, 0.0).to(tl.float32))
    return tl.where(real, log_decay, 0.0), tl.where(real, beta, 0.0)


@triton.jit
def inverse_lengths(rows: tl.tensor, G: tl.constexpr) -> tl.tensor:
    rows = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + G.eps)


@triton.jit(do_not_specialize=STEP_ARGUMENTS + GATE_ARGUMENTS)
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
    state: tl.tensor,
    out: tl.tensor,
    query_start_loc: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_seqs: int,
    num_tokens: int,
    ROWS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (i, s) updates ROWS rows of one head's state for sequence s, and for later ones at
    the grid's stride: for those that have exactly one token.

    q, k   [T, key heads, key_dim]             tokens may be strided, as in v, a and b
    state  [slots, heads, value_dim, key_dim]  float32, read and written once
    out    [T, heads, value_dim]               contiguous; padding tokens get zeros here
    """
    BLOCKS: tl.constexpr = (G.value_dim + ROWS - 1) // ROWS
    head, first_row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * ROWS
    lane, lanes = tl.program_id(1), tl.num_programs(1)
    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, G.key_block)[None, :]
    real_rows, real_columns = rows < G.value_dim, columns < G.key_dim
    channels = (head + G.offset) // G.group * G.key_dim + columns
    token, count, source, target = locate(query_start_loc, sources, targets, lane)
    first_padding = tl.load(query_start_loc + num_seqs) + lane
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    state += head * G.value_dim * G.key_dim
    if PDL and G.value_dim % ROWS == 0 and G.key_dim % 4 == 0 and G.slot_stride % 4 == 0:
        one = tl.zeros([1], tl.int32)
        wanted = (count == 1) & (source >= one)
        tile = state + source * G.slot_stride + first_row * G.key_dim
        prefetch(tile + one, wanted, ROWS * G.key_dim)
    pdl_wait(PDL)
    out += head * G.value_dim + rows
    for seq in tl.range(lane, num_seqs, lanes, disable_licm=True):
        if count == 1:
            places, real = rows[:, None] * G.key_dim + columns, real_rows[:, None] & real_columns
            memory = tl.load(state + source * G.slot_stride + places, real & (source >= 0), 0.0)
            query = tl.load(q + token * q_stride + channels, real_columns, 0.0).to(tl.float32)
            key = tl.load(k + token * k_stride + channels, real_columns, 0.0).to(tl.float32)
            value = tl.load(v + token * v_stride + head * G.value_dim + rows, real_rows, 0.0)
            gates = a + token * a_stride + head, b + token * b_stride + head
            log_decay, beta = load_gates(*gates, True, rate, bias)
            key *= inverse_lengths(key, G)[:, None]
            query *= inverse_lengths(query, G)[:, None] * G.scale
            memory *= tl.exp(log_decay)
            change = (value.to(tl.float32) - tl.sum(memory * key, 1)) * beta
            memory += change[:, None] * key
            tl.store(state + target * G.slot_stride + places, memory, real & (target >= 0))
            tl.store(out + token * G.width, tl.sum(memory * query, 1), real_rows)
        if seq + lanes < num_seqs:
            token, count, source, target = locate(query_start_loc, sources, targets, seq + lanes)
    zero_padding(out, real_rows, first_padding, lanes, num_tokens, G.width)
