"""The gated delta rule for sequences of several tokens, a chunk at a time.

Let S be the state before a chunk, and a token's surprise its value less what S, decayed until then,
says for its key. Both the chunk's outputs and the state after it are linear in the surprises:

    out   = decayed queries @ S.T + to_outputs.T @ surprises
    after = decayed S + surprises.T @ to_state

`delta_solve` finds the two maps, which do not depend on S, for all chunks at once. `delta_scan`
then walks each sequence's chunks. Repeated keys make large terms cancel; that happens inside the
maps, before they are rounded to the activations' type.
"""

import triton
import triton.language as tl

from nibble.kernels.recurrent.delta_step import GATE_ARGUMENTS, inverse_lengths, load_gates
from nibble.kernels.recurrent.sequences import STEP_ARGUMENTS, locate
from nibble.kernels.runtime.launch import pdl_wait

# A log decay that leaves nothing. Any lower would only cost the sums of a chunk their precision.
FORGOTTEN = tl.constexpr(-20.0)
# The state and the surprises may outgrow the values. Divided by this, they still fit float16.
HEADROOM = tl.constexpr(16.0)
WHOLE = tl.constexpr(1 << 30)  # as a chunk, all of a sequence
SEQS = tl.constexpr(512)  # that are searched at once


@triton.jit
def _chunk_counts(
    query_start_loc: tl.tensor, first_seq: tl.tensor, num_seqs: int, CHUNK: tl.constexpr
) -> tl.tensor:
    seqs = first_seq + tl.arange(0, SEQS)
    counts = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    counts -= tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    return tl.where(counts > 1, (counts + (CHUNK - 1)) // CHUNK, 0)


@triton.jit
def _count_chunks(query_start_loc: tl.tensor, num_seqs: int, CHUNK: tl.constexpr) -> tl.tensor:
    """Of all the sequences that have several tokens."""
    total = 0
    for first_seq in range(0, num_seqs, SEQS):
        total += tl.sum(_chunk_counts(query_start_loc, first_seq, num_seqs, CHUNK))
    return total


@triton.jit
def _find_chunk(
    query_start_loc: tl.tensor, num_seqs: int, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that a chunk lies in, and its number there."""
    seq, passed, total = 0, 0, 0
    for first_seq in range(0, num_seqs, SEQS):
        counts = _chunk_counts(query_start_loc, first_seq, num_seqs, CHUNK)
        earlier = total + tl.cumsum(counts) <= chunk
        seq += tl.sum(earlier.to(tl.int32))
        passed += tl.sum(tl.where(earlier, counts, 0))
        total += tl.sum(counts)
    return seq, chunk - passed


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _invert(upper: tl.tensor) -> tl.tensor:
    """The inverse of I + upper, which is strictly upper triangular.

    Inverted blocks on the diagonal are joined in pairs, so every step holds entries of the true
    inverse, which lie within [-1, 1]. A series of powers would reach 1e17 with repeated keys.
    """
    SIZE: tl.constexpr = upper.shape[0]
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -upper, 0.0)).to(upper.dtype)
    for level in tl.static_range(1, 6):
        if 1 << level < SIZE:
            corners = _dot(_dot(inverse, upper).to(upper.dtype), inverse).to(upper.dtype)
            inverse = tl.where(apart >> level == 1, -corners, inverse)
    return inverse


@triton.jit(do_not_specialize=STEP_ARGUMENTS + GATE_ARGUMENTS)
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
    gains: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: int,
    CHUNK: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (h, i) takes head h of chunk i, and of later ones at the grid's stride.

    to_outputs  [T, heads, CHUNK]      how a token's surprise enters each output of its chunk
    to_state    [T, heads, key_block]  and the state after the chunk
    gains       [T, heads, 4]          float32: the decay since the chunk began, times the raw
                                       query's scale, the raw key's negated, and 1; then a gap
    """
    # The operands of the solve are about 1 at most, where float16 is the finer 16-bit type.
    FINE: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16
    head, steps, columns = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, G.key_block)[None, :]
    channels = (head + G.offset) // G.group * G.key_dim + columns
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    num_chunks = _count_chunks(query_start_loc, num_seqs, CHUNK)
    pdl_wait(PDL)
    for chunk in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), disable_licm=True):
        seq, number = _find_chunk(query_start_loc, num_seqs, chunk, CHUNK)
        first, end = (
            tl.load(query_start_loc + seq) + number * CHUNK,
            tl.load(query_start_loc + seq + 1),
        )
        tokens, real = first.to(tl.int64) + steps, steps < end - first
        inside = real[:, None] & (columns < G.key_dim)
        keys = tl.load(k + tokens[:, None] * K_STRIDE + channels, inside, 0.0)
        queries = tl.load(q + tokens[:, None] * Q_STRIDE + channels, inside, 0.0)
        gates = a + tokens * a_stride + head, b + tokens * b_stride + head
        log_decay, beta = load_gates(*gates, real, rate, bias)
        log_decay = tl.maximum(log_decay, FORGOTTEN)
        logs = tl.cumsum(log_decay)
        key_norms, query_norms = inverse_lengths(keys, G), inverse_lengths(queries, G)
        entries, since_start = tokens * G.heads + head, tl.exp(logs)
        tl.store(gains + entries * 4, since_start * query_norms * G.scale, real)
        tl.store(gains + entries * 4 + 1, -since_start * key_norms, real)
        tl.store(gains + entries * 4 + 2, since_start, real)
        to_end = tl.exp(tl.sum(log_decay) - logs) * key_norms
        kept = (keys * to_end[:, None]).to(FINE)

        # Rows are earlier tokens and columns later ones.
        ahead = steps[None, :] - steps[:, None]
        between = tl.exp(tl.where(ahead >= 0, logs[None, :] - logs[:, None], -float("inf")))
        between *= key_norms[:, None]
        reads = (_dot(keys, queries.T) * between * query_norms[None, :]).to(FINE)
        overlap = _dot(keys, keys.T) * between * (key_norms * beta)[None, :]
        inverse = _invert(tl.where(ahead > 0, overlap, 0.0).to(FINE))
        entries, real, beta = entries[:, None], real[:, None], beta[:, None]
        places = to_outputs + entries * CHUNK + steps[None, :]
        tl.store(places, _dot(inverse, reads) * (beta * G.scale), real)
        tl.store(to_state + entries * G.key_block + columns, _dot(inverse, kept) * beta, real)


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def delta_scan(
    q: tl.tensor,
    Q_STRIDE: tl.constexpr,
    k: tl.tensor,
    K_STRIDE: tl.constexpr,
    v: tl.tensor,
    V_STRIDE: tl.constexpr,
    to_outputs: tl.tensor,
    to_state: tl.tensor,
    gains: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    query_start_loc: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_seqs: int,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (r, i) carries ROWS rows of one head's state through the i-th sequence of several
    tokens, and through later ones at the grid's stride.

    Tokens run along the columns, so the state and the surprises are left operands, and stay in
    registers. Tensors are as in `delta_step` and `delta_solve`. Constant strides spare the
    registers that a tile's addresses would take.
    """
    BLOCKS: tl.constexpr = (G.value_dim + ROWS - 1) // ROWS
    DTYPE: tl.constexpr = k.dtype.element_ty
    head, first_row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * ROWS
    steps, rows = tl.arange(0, CHUNK)[:, None], tl.arange(0, ROWS)
    columns, held = tl.arange(0, G.key_block), first_row + rows < G.value_dim
    held |= G.value_dim % ROWS == 0  # so that the compiler knows
    key_channel, channel = (head + G.offset) // G.group * G.key_dim, head * G.value_dim + first_row
    q, k, v, out = q + key_channel, k + key_channel, v + channel, out + channel
    state += (channel + rows[:, None]) * G.key_dim + columns
    real_state = held[:, None] & (columns < G.key_dim)
    # Values enter by a product too: Triton then fetches them ahead into shared memory, and not
    # into registers, which would spill.
    shrink = tl.where(rows[:, None] == rows, 1 / HEADROOM, 0.0).to(DTYPE)
    num_long = _count_chunks(query_start_loc, num_seqs, WHOLE)
    pdl_wait(PDL)
    for item in tl.range(tl.program_id(1), num_long, tl.num_programs(1), disable_licm=True):
        seq, _ = _find_chunk(query_start_loc, num_seqs, item, WHOLE)
        start, count, source, target = locate(query_start_loc, sources, targets, seq)
        memory = tl.load(state + source * G.slot_stride, real_state & (source >= 0), 0.0)
        memory *= 1 / HEADROOM
        for done in tl.range(0, count, CHUNK, num_stages=STAGES):
            first, real = start + done, steps < count - done
            entry, last = first * G.heads + head, tl.minimum(count - done, CHUNK) - 1
            entries, inside = steps * G.heads, real & (columns < G.key_dim)
            decay = tl.load(gains + (entry + last * G.heads) * 4 + 2)
            pairs = tl.load(gains + entry * 4 + (entries * 4 + tl.arange(0, 2)), real, 0.0)
            query_gains, key_gains = tl.split(pairs)
            keys = tl.load(k + first * K_STRIDE + (steps * K_STRIDE + columns), inside, 0.0)
            queries = tl.load(q + first * Q_STRIDE + (steps * Q_STRIDE + columns), inside, 0.0)
            values = tl.load(v + first * V_STRIDE + (steps * V_STRIDE + rows), real & held, 0.0)
            places = to_outputs + entry * CHUNK + (entries * CHUNK + tl.arange(0, CHUNK))
            output_map = tl.load(places, real, 0.0)
            places = to_state + entry * G.key_block + (entries * G.key_block + columns)
            state_map = tl.load(places, real, 0.0)

            rounded = memory.to(DTYPE)
            surprises = _dot(shrink, values.T, _dot(rounded, keys.T) * key_gains).to(DTYPE)
            outputs = _dot(surprises, output_map, _dot(rounded, queries.T) * query_gains)
            memory = _dot(surprises, state_map, memory * decay)
            outputs = (outputs * HEADROOM).to(DTYPE).T
            tl.store(out + first * G.width + (steps * G.width + rows), outputs, real & held)
        tl.store(state + target * G.slot_stride, memory * HEADROOM, real_state & (target >= 0))
