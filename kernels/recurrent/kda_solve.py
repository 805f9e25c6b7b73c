"""The triangular solve of Kimi Delta Attention (KDA): a delta rule whose key channels decay apart.

It gives `delta_scan` the same matrices as `delta_solve` does. But the decay between two tokens now
lies inside their dot product. Splitting it into a factor for each token, relative to the chunk's
start, would overflow. So a chunk is halved again and again, and each pair of tokens is computed at
the level that parts them, relative to that boundary. Both factors are then at most 1.
"""

import triton
import triton.language as tl

from nibble.kernels.recurrent.delta_scan import (
    MIN_LOG_DECAY,
    count_chunks,
    dot,
    find_chunk,
    invert,
)
from nibble.kernels.recurrent.delta_step import GATE_ARGUMENTS, inv_l2_norms, to_log_decay
from nibble.kernels.recurrent.sequences import METADATA_ARGUMENTS
from nibble.kernels.runtime.launch import pdl_wait


@triton.jit
def _decay_over(spans: tl.tensor, log_decay: tl.tensor) -> tl.tensor:
    """Row t is each channel's decay over the tokens that spans[t] selects.

    A matmul does the sums. The difference of two cumulative sums would lose a slow decay.
    """
    return tl.exp(dot(tl.where(spans, 1.0, 0.0).to(log_decay.dtype), log_decay))


@triton.jit(do_not_specialize=METADATA_ARGUMENTS + GATE_ARGUMENTS[2:])
def kda_solve(
    q: tl.tensor,
    Q_STRIDE: tl.constexpr,
    k: tl.tensor,
    K_STRIDE: tl.constexpr,
    a: tl.tensor,
    A_STRIDE: tl.constexpr,
    b: tl.tensor,
    b_stride: int,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    to_outputs: tl.tensor,
    to_state: tl.tensor,
    chunk_decays: tl.tensor,
    decayed: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: int,
    CHUNK: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the matrices of each chunk for one head, in a grid-stride loop over the chunks.

    to_outputs, to_state                      as in `delta_solve`
    chunk_decays  [chunks, heads, key_block]  float32: the decay over a whole chunk. The chunk of
                                              sequence s from token t on has row t // CHUNK + s
    decayed       [T, 2, heads, key_dim]      the query and the key, each of length 1, times the
                                              decay since the chunk began
    """
    DTYPE: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16
    WIDTH: tl.constexpr = G.heads * G.key_dim
    head = tl.program_id(0)
    offsets, columns = tl.arange(0, CHUNK), tl.arange(0, G.key_block)[None, :]
    rows, others = offsets[:, None], offsets[None, :]
    channels, own = (head + G.offset) // G.group * G.key_dim + columns, head * G.key_dim + columns
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + own, columns < G.key_dim, 0.0)
    num_chunks = count_chunks(query_start_loc, num_seqs, CHUNK)
    pdl_wait(PDL)
    for chunk in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), disable_licm=True):
        seq, number = find_chunk(query_start_loc, num_seqs, chunk, CHUNK)
        first = (tl.load(query_start_loc + seq) + number * CHUNK).to(tl.int64)
        valid = rows < (tl.load(query_start_loc + seq + 1) - first).to(tl.int32)
        mask = valid & (columns < G.key_dim)
        keys = tl.load(k + first * K_STRIDE + (rows * K_STRIDE + channels), mask, 0.0)
        queries = tl.load(q + first * Q_STRIDE + (rows * Q_STRIDE + channels), mask, 0.0)
        gates = tl.load(a + first * A_STRIDE + (rows * A_STRIDE + own), mask, 0.0)
        beta = tl.load(b + (first + rows) * b_stride + head, valid, 0.0)
        beta = tl.where(valid, tl.sigmoid(beta.to(tl.float32)), 0.0)
        keys = (keys * inv_l2_norms(keys, G)[:, None]).to(DTYPE)
        queries = (queries * inv_l2_norms(queries, G)[:, None]).to(DTYPE)
        log_decay = tl.maximum(to_log_decay(gates, rate, bias, G), MIN_LOG_DECAY)
        log_decay = tl.where(mask, log_decay, 0.0)
        target = chunk_decays + ((first // CHUNK + seq) * G.heads + head) * G.key_block
        tl.store(target + columns, tl.exp(tl.sum(log_decay, 0, keep_dims=True)))
        log_decay = log_decay.to(DTYPE)

        from_start = _decay_over(others <= rows, log_decay)
        pointers = decayed + first * (2 * WIDTH) + (rows * (2 * WIDTH) + own)
        tl.store(pointers, queries * from_start, mask)
        tl.store(pointers + WIDTH, keys * from_start, mask)

        # Rows are earlier tokens and columns later ones.
        qk = tl.where(rows == others, dot(keys, queries.T), 0.0).to(DTYPE)
        kk = tl.zeros_like(qk)
        half = 1
        while half < CHUNK:
            middle = (rows & -2 * half) + half  # the first token of the later half of a row's block
            to_middle = _decay_over((others <= rows) != (others < middle), log_decay).to(DTYPE)
            near_keys = keys * to_middle
            parted = (rows < middle) & (others >= middle) & (others < middle + half)
            qk = tl.where(parted, dot(near_keys, (queries * to_middle).T).to(DTYPE), qk)
            kk = tl.where(parted, dot(near_keys, near_keys.T).to(DTYPE), kk)
            half *= 2

        inverse = invert((kk * beta.T).to(DTYPE))
        decayed_keys = (keys * _decay_over(others > rows, log_decay)).to(DTYPE)
        entry, entries = first * G.heads + head, rows * G.heads
        output_map = to_outputs + entry * CHUNK + (entries * CHUNK + others)
        tl.store(output_map, dot(inverse, qk) * (beta * G.scale), valid)
        state_map = to_state + entry * G.key_block + (entries * G.key_block + columns)
        tl.store(state_map, dot(inverse, decayed_keys) * beta, valid)
