"""The gated delta rule's prefill kernels, which work on chunks of tokens.

Let S be the state before a chunk. A token's error is its value minus what S, decayed until that
token, predicts for its key. The chunk's outputs and the state after it are linear in the errors:

    out   = decayed queries @ S.T + to_outputs.T @ errors
    S_new = decayed S + errors.T @ to_state

`delta_solve` computes the matrices to_outputs and to_state, which do not depend on S, for all
chunks in parallel, by a triangular solve. `delta_scan` then runs through each sequence's chunks in
order. With repeated keys large terms cancel, which happens inside those matrices, before they are
rounded to the activations' type.
"""

import triton
import triton.language as tl

from nibble.kernels.recurrent.delta_step import GATE_ARGUMENTS, inv_l2_norms, load_gates
from nibble.kernels.recurrent.sequences import METADATA_ARGUMENTS, load_sequence
from nibble.kernels.runtime.launch import pdl_wait

# This decay already erases the state. A lower one would only cost the cumulative sums precision.
MIN_LOG_DECAY = tl.constexpr(-20.0)
# The state and the errors may outgrow the values. Divided by this, they still fit float16.
HEADROOM = tl.constexpr(16.0)
WHOLE_SEQUENCE = tl.constexpr(1 << 30)  # a chunk size that no sequence exceeds
SEQS = tl.constexpr(512)  # sequences that are searched at once


@triton.jit
def _chunk_counts(
    query_start_loc: tl.tensor, first_seq: tl.tensor, num_seqs: int, CHUNK: tl.constexpr
) -> tl.tensor:
    seqs = first_seq + tl.arange(0, SEQS)
    query_lens = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    query_lens -= tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    return tl.where(query_lens > 1, (query_lens + (CHUNK - 1)) // CHUNK, 0)


@triton.jit
def count_chunks(query_start_loc: tl.tensor, num_seqs: int, CHUNK: tl.constexpr) -> tl.tensor:
    """Count the chunks of all sequences that have more than one token."""
    total = 0
    for first_seq in range(0, num_seqs, SEQS):
        total += tl.sum(_chunk_counts(query_start_loc, first_seq, num_seqs, CHUNK))
    return total


@triton.jit
def find_chunk(
    query_start_loc: tl.tensor, num_seqs: int, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Find the sequence that a chunk belongs to, and the chunk's index within it."""
    seq, chunks_before, total = 0, 0, 0
    for first_seq in range(0, num_seqs, SEQS):
        counts = _chunk_counts(query_start_loc, first_seq, num_seqs, CHUNK)
        earlier = total + tl.cumsum(counts) <= chunk
        seq += tl.sum(earlier.to(tl.int32))
        chunks_before += tl.sum(tl.where(earlier, counts, 0))
        total += tl.sum(counts)
    return seq, chunk - chunks_before


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def invert(upper: tl.tensor) -> tl.tensor:
    """Invert I + upper, where `upper` is strictly upper triangular.

    This is blockwise inversion: inverted blocks on the diagonal are merged in pairs, so every step
    holds entries of the true inverse, which lie within [-1, 1]. The terms of a Neumann series would
    reach 1e17 with repeated keys.
    """
    SIZE: tl.constexpr = upper.shape[0]
    xor = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(xor == 0, 1.0, tl.where(xor == 1, -upper, 0.0)).to(upper.dtype)
    for level in tl.static_range(1, 6):
        if 1 << level < SIZE:
            corners = dot(dot(inverse, upper).to(upper.dtype), inverse).to(upper.dtype)
            inverse = tl.where(xor >> level == 1, -corners, inverse)
    return inverse


@triton.jit(do_not_specialize=METADATA_ARGUMENTS + GATE_ARGUMENTS)
def delta_solve(
    q: tl.tensor,
    Q_STRIDE: tl.constexpr,
    k: tl.tensor,
    K_STRIDE: tl.constexpr,
    a: tl.tensor,
    a_stride: int,
    b: tl.tensor,
    b_stride: int,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    to_outputs: tl.tensor,
    to_state: tl.tensor,
    factors: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: int,
    CHUNK: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the matrices of each chunk for one head, in a grid-stride loop over the chunks.

    to_outputs  [T, heads, CHUNK]      how a token's error enters each output of its chunk
    to_state    [T, heads, key_block]  how it enters the state after the chunk
    factors     [T, heads, 4]          float32: the decay since the chunk began, times the query's
                                       scale, times the key's negated scale, and alone; then padding
    """
    # The operands of the solve are about 1 at most, where float16 is more precise than bfloat16.
    SOLVE_DTYPE: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16
    head = tl.program_id(0)
    offsets, columns = tl.arange(0, CHUNK), tl.arange(0, G.key_block)[None, :]
    channels = (head + G.offset) // G.group * G.key_dim + columns
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    num_chunks = count_chunks(query_start_loc, num_seqs, CHUNK)
    pdl_wait(PDL)
    for chunk in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), disable_licm=True):
        seq, number = find_chunk(query_start_loc, num_seqs, chunk, CHUNK)
        first, end = (
            tl.load(query_start_loc + seq) + number * CHUNK,
            tl.load(query_start_loc + seq + 1),
        )
        tokens, valid = first.to(tl.int64) + offsets, offsets < end - first
        mask = valid[:, None] & (columns < G.key_dim)
        keys = tl.load(k + tokens[:, None] * K_STRIDE + channels, mask, 0.0)
        queries = tl.load(q + tokens[:, None] * Q_STRIDE + channels, mask, 0.0)
        gates = a + tokens * a_stride + head, b + tokens * b_stride + head
        log_decay, beta = load_gates(*gates, valid, rate, bias, G)
        log_decay = tl.maximum(log_decay, MIN_LOG_DECAY)
        cumsum = tl.cumsum(log_decay)
        key_norms, query_norms = inv_l2_norms(keys, G), inv_l2_norms(queries, G)
        entries, decay_from_start = tokens * G.heads + head, tl.exp(cumsum)
        tl.store(factors + entries * 4, decay_from_start * query_norms * G.scale, valid)
        tl.store(factors + entries * 4 + 1, -decay_from_start * key_norms, valid)
        tl.store(factors + entries * 4 + 2, decay_from_start, valid)
        decay_to_end = tl.exp(tl.sum(log_decay) - cumsum) * key_norms
        decayed_keys = (keys * decay_to_end[:, None]).to(SOLVE_DTYPE)

        # Rows are earlier tokens and columns later ones.
        distance = offsets[None, :] - offsets[:, None]
        decay_mask = tl.exp(
            tl.where(distance >= 0, cumsum[None, :] - cumsum[:, None], -float("inf"))
        )
        decay_mask *= key_norms[:, None]
        qk = (dot(keys, queries.T) * decay_mask * query_norms[None, :]).to(SOLVE_DTYPE)
        kk = dot(keys, keys.T) * decay_mask * (key_norms * beta)[None, :]
        inverse = invert(tl.where(distance > 0, kk, 0.0).to(SOLVE_DTYPE))
        entries, valid, beta = entries[:, None], valid[:, None], beta[:, None]
        pointers = to_outputs + entries * CHUNK + offsets[None, :]
        tl.store(pointers, dot(inverse, qk) * (beta * G.scale), valid)
        tl.store(
            to_state + entries * G.key_block + columns, dot(inverse, decayed_keys) * beta, valid
        )


@triton.jit(do_not_specialize=METADATA_ARGUMENTS)
def delta_scan(
    q: tl.tensor,
    Q_STRIDE: tl.constexpr,
    k: tl.tensor,
    K_STRIDE: tl.constexpr,
    v: tl.tensor,
    V_STRIDE: tl.constexpr,
    to_outputs: tl.tensor,
    to_state: tl.tensor,
    factors: tl.tensor,
    ssm_state: tl.tensor,
    out: tl.tensor,
    query_start_loc: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    num_seqs: int,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Carry ROWS rows of one head's state through the chunks of each sequence in prefill.

    The grid's second axis strides over those sequences. Tokens run along the columns, so the state
    and the errors are left operands, and stay in registers. Tensors are as in `delta_step` and
    `delta_solve`. Constant strides save the registers that a tile's addresses would take.

    In KDA, q and k are `kda_solve`'s decayed ones, and `factors` are its `chunk_decays`.
    """
    BLOCKS: tl.constexpr = (G.value_dim + ROWS - 1) // ROWS
    DTYPE: tl.constexpr = k.dtype.element_ty
    head, first_row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * ROWS
    offsets, rows = tl.arange(0, CHUNK)[:, None], tl.arange(0, ROWS)
    columns, row_mask = tl.arange(0, G.key_block), first_row + rows < G.value_dim
    row_mask |= G.value_dim % ROWS == 0  # so that the compiler knows
    key_channel, channel = (head + G.offset) // G.group * G.key_dim, head * G.value_dim + first_row
    q, k, v, out = q + key_channel, k + key_channel, v + channel, out + channel
    ssm_state += (channel + rows[:, None]) * G.key_dim + columns
    state_mask = row_mask[:, None] & (columns < G.key_dim)
    # The values are multiplied by this matrix, since Triton prefetches a dot's operands into
    # shared memory. Prefetched into registers, they would spill.
    scaled_identity = tl.where(rows[:, None] == rows, 1 / HEADROOM, 0.0).to(DTYPE)
    num_prefills = count_chunks(query_start_loc, num_seqs, WHOLE_SEQUENCE)
    pdl_wait(PDL)
    for item in tl.range(tl.program_id(1), num_prefills, tl.num_programs(1), disable_licm=True):
        seq, _ = find_chunk(query_start_loc, num_seqs, item, WHOLE_SEQUENCE)
        start, query_len, read_slot, write_slot = load_sequence(
            query_start_loc, read_slots, write_slots, seq
        )
        state = tl.load(ssm_state + read_slot * G.slot_stride, state_mask & (read_slot >= 0), 0.0)
        state *= 1 / HEADROOM
        for chunk_start in tl.range(0, query_len, CHUNK, num_stages=STAGES):
            first, valid = start + chunk_start, offsets < query_len - chunk_start
            entry, last = first * G.heads + head, tl.minimum(query_len - chunk_start, CHUNK) - 1
            entries, mask = offsets * G.heads, valid & (columns < G.key_dim)
            if G.per_channel:
                decays = factors + ((first // CHUNK + seq) * G.heads + head) * G.key_block
                decay, query_factors, key_factors = tl.load(decays + columns), G.scale, -1.0
            else:
                decay = tl.load(factors + (entry + last * G.heads) * 4 + 2)
                pairs = tl.load(factors + entry * 4 + (entries * 4 + tl.arange(0, 2)), valid, 0.0)
                query_factors, key_factors = tl.split(pairs)
            keys = tl.load(k + first * K_STRIDE + (offsets * K_STRIDE + columns), mask, 0.0)
            queries = tl.load(q + first * Q_STRIDE + (offsets * Q_STRIDE + columns), mask, 0.0)
            values = tl.load(
                v + first * V_STRIDE + (offsets * V_STRIDE + rows), valid & row_mask, 0.0
            )
            pointers = to_outputs + entry * CHUNK + (entries * CHUNK + tl.arange(0, CHUNK))
            output_map = tl.load(pointers, valid, 0.0)
            pointers = to_state + entry * G.key_block + (entries * G.key_block + columns)
            state_map = tl.load(pointers, valid, 0.0)

            rounded = state.to(DTYPE)
            errors = dot(scaled_identity, values.T, dot(rounded, keys.T) * key_factors).to(DTYPE)
            outputs = dot(errors, output_map, dot(rounded, queries.T) * query_factors)
            state = dot(errors, state_map, state * decay)
            outputs = (outputs * HEADROOM).to(DTYPE).T
            tl.store(out + first * G.width + (offsets * G.width + rows), outputs, valid & row_mask)
        tl.store(
            ssm_state + write_slot * G.slot_stride, state * HEADROOM, state_mask & (write_slot >= 0)
        )
