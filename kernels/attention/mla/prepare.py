"""MLA's first kernel: the latent's norm, RoPE, the cache write and the absorbed queries."""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import fake_quantize, load_kv_scales
from nibble.kernels.attention.kv_cache import store_kv
from nibble.kernels.attention.mla.plan import STEP_ARGUMENTS, load_step, locate_many
from nibble.kernels.attention.rope import apply_norm_rope, load_heads, load_rope_factors
from nibble.kernels.runtime.launch import pdl_launch_dependents, pdl_wait

BLOCK_T = tl.constexpr(16)  # tokens in a matmul with kv_up
BLOCK_R = tl.constexpr(64)  # the columns of kv_up that one program absorbs into the queries


@triton.jit
def _absorb_queries(
    q: tl.tensor,
    q_stride: int,
    kv_up: tl.tensor,
    q_latent: tl.tensor,
    step_arguments: tl.tuple,
    token_programs: int,
    P: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply the absorbed tokens' q_nope by BLOCK_R columns of one head's key projection."""
    query_start_loc, seq_lens, num_seqs, capacity, num_tokens = step_arguments
    RANK: tl.constexpr = G.main.width
    PER_HEAD: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    block, first = tl.program_id(0) % (G.heads * PER_HEAD), tl.program_id(0) // (G.heads * PER_HEAD)
    head, columns = block // PER_HEAD, block % PER_HEAD * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    channels = tl.arange(0, G.nope.block)
    in_head = channels < G.nope.width
    weight_rows = kv_up + (head * G.kv_width + channels[:, None]) * RANK
    weight = tl.load(weight_rows + columns, in_head[:, None] & (columns < RANK), 0.0)
    # In a step that expands nothing, the plan would only add to the latency.
    count, ends = num_tokens, tl.full([P.block_seqs], 0, tl.int32)
    skipped = ends
    if capacity > 0:
        step = load_step(query_start_loc, seq_lens, num_seqs, capacity, P)
        query_lens = tl.where(step.expanded, 0, step.query_lens)
        count, ends = tl.sum(query_lens), tl.cumsum(query_lens)
        skipped = step.starts + query_lens - ends  # the expanded tokens before each sequence
    for start in tl.range(first * BLOCK_T, count, token_programs * BLOCK_T, num_stages=1):
        items = start + tl.arange(0, BLOCK_T)
        tokens = items
        if capacity > 0:
            tokens += tl.gather(skipped, locate_many(ends, items), 0)
        tokens, valid = tokens.to(tl.int64)[:, None], (items < count)[:, None]
        pdl_wait(PDL)
        q_rows = q + tokens * q_stride + head * G.query_width
        q_nope = tl.load(q_rows + channels[None, :], valid & in_head[None, :], 0.0)
        absorbed = tl.dot(q_nope, weight, input_precision="ieee")
        out_rows = q_latent + (tokens * G.heads + head) * RANK
        tl.store(out_rows + columns, absorbed, valid & (columns < RANK))


@triton.jit(
    do_not_specialize=[*STEP_ARGUMENTS, "positions", "slot_mapping", "num_tokens", "token_programs"]
)
def mla_prepare(
    q: tl.tensor,
    q_stride: int,
    kv: tl.tensor,
    kv_stride: int,
    kv_norm: tl.tensor,
    kv_up: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    q_latent: tl.tensor,
    q_pe: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: int,
    capacity: int,
    num_tokens: int,
    token_programs: int,
    BLOCK_H: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Cache each token's latent, and write the queries that the attention kernels read.

    q         [T, heads, nope + rope]  tokens may be strided, as in kv [T, rank + rope]
    q_latent  [T, heads, rank]         q_nope times the key projection; absorbed tokens only
    q_pe      [T, heads, rope]         after RoPE
    out       [T, heads, value]        zeroed for padding tokens, which nothing else writes

    The first programs compute q_latent, `token_programs` of them for each block of the projection.
    Each of the rest takes one token. The next kernel may start at once, since before its own wait
    it reads no more than this one does.
    """
    MAIN: tl.constexpr = G.main
    PE: tl.constexpr = G.pe
    pdl_launch_dependents(PDL)
    token = tl.program_id(0) - token_programs * (G.heads * tl.cdiv(MAIN.width, BLOCK_R))
    if token < 0:
        step = query_start_loc, seq_lens, num_seqs, capacity, num_tokens
        _absorb_queries(q, q_stride, kv_up, q_latent, step, token_programs, P, G, PDL)
        return
    row = token.to(tl.int64)
    slot, one = tl.load(slot_mapping + token), tl.zeros([1, 1], tl.int32)
    position = tl.where(slot >= 0, tl.load(positions + token), 0)
    latent_factors = load_rope_factors(None, one, kv_norm, MAIN)
    k_factors = load_rope_factors(cos_sin, position + one, None, PE)
    q_factors = load_rope_factors(cos_sin, position + tl.zeros([BLOCK_H, 1], tl.int32), None, PE)
    scale, _ = load_kv_scales(scales, 0, G)

    pdl_wait(PDL)
    raw_latent = load_heads(kv + row * kv_stride + one, slot >= 0, MAIN)
    raw_k_pe = load_heads(kv + row * kv_stride + MAIN.width + one, slot >= 0, PE)
    channels = tl.arange(0, PE.block)[None, :]
    for first_head in range(0, G.heads, BLOCK_H):
        heads = first_head + tl.arange(0, BLOCK_H)[:, None]
        q_rows = q + row * q_stride + heads * G.query_width + G.nope.width
        rotated = apply_norm_rope(load_heads(q_rows, heads < G.heads, PE), q_factors, None, 0, PE)
        valid = (heads < G.heads) & (channels < PE.width)
        tl.store(q_pe + (row * G.heads + heads) * PE.width + channels, rotated, valid)
    latent = apply_norm_rope(raw_latent, latent_factors, kv_norm, G.eps, MAIN)
    k_pe = apply_norm_rope(raw_k_pe, k_factors, None, 0, PE)
    latent, k_pe = fake_quantize(latent, scale, G), fake_quantize(k_pe, scale, G)
    store_kv(cache + one, slot, latent, k_pe, slot >= 0, G)
    if slot < 0:
        WIDTH: tl.constexpr = G.heads * G.v.width
        for start in range(0, WIDTH, 1024):
            columns = start + tl.arange(0, 1024)
            tl.store(out + row * WIDTH + columns, 0.0, columns < WIDTH)
