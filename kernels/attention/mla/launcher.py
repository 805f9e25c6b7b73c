"""Launches MLA: three kernels for the absorbed form and, in a mixed step, more for the expanded."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nibble.kernels.attention.mla.absorbed import mla_attend_absorbed, mla_project_absorbed
from nibble.kernels.attention.mla.expand import RECORD_SIZE, mla_expand
from nibble.kernels.attention.mla.expanded import mla_attend_expanded, mla_merge_expanded
from nibble.kernels.attention.mla.geometry import LatentGeometry, describe
from nibble.kernels.attention.mla.plan import TILE, Policy
from nibble.kernels.attention.mla.prepare import BLOCK_R, BLOCK_T, mla_prepare
from nibble.kernels.attention.mla.tiles import LatentTiles, choose_tiles
from nibble.kernels.attention.tiles import block_seqs, timed_attention
from nibble.kernels.runtime.launch import (
    KNOWN_GLUON,
    cache_pointer,
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.runtime.target import target
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import MLA, AttentionMetadata

SM90_HEAD = (128, 64, 128)  # the sizes of q_nope, q_pe and the value that the Gluon kernel takes


def attend_latent(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: MLA,
    workspace: Workspace,
    *,
    sm90_prefill: bool = True,
) -> Tensor:
    """Normalize and cache the latents, apply RoPE, and attend: [T, heads * value_dim].

    q [T, heads, nope + rope] and kv [T, rank + rope] may be views. Without `sm90_prefill`, the
    Triton kernel serves the expanded form on Hopper too, and Gluon is not imported.
    """
    num_tokens, heads, query_width = q.shape
    if not q.numel():
        return q.new_empty(num_tokens, heads * spec.value_dim)
    if not q[0].is_contiguous() or q.stride(0) % 8 or q.storage_offset() % 8:  # as TMA requires
        q = q.clone(memory_format=torch.contiguous_format)
    call = _Call.plan(q, cache, metadata, spec)
    # The splits of the expanded form have their outputs after the tokens' own.
    extra_rows = call.policy.expanded_budget * TILE.value // heads if call.num_chunks else 0
    out = q.new_empty(num_tokens + extra_rows, heads, spec.value_dim)
    q_latent, q_pe = _prepare(call, q, kv if kv.stride(1) == 1 else kv.contiguous(), out)
    _attend_absorbed(call, q_latent, q_pe, out)
    if call.num_chunks:
        sm90 = sm90_prefill and KNOWN_GLUON and nvidia_arch(q.device) == 90
        sm90 = sm90 and not sm90_prefill_unsupported(spec, query_width, q.dtype)
        _attend_expanded(call, q, q_pe, out, workspace, sm90)
    return out[:num_tokens].flatten(1)


def prepare_absorbed(
    q: Tensor, kv: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: MLA
) -> tuple[Tensor, Tensor, LatentGeometry]:
    """Cache the latents. Return all tokens' q_latent and q_pe, for another kernel to attend."""
    call = replace(_Call.plan(q, cache, metadata, spec), num_chunks=0)
    unused = q.new_empty(*q.shape[:2], spec.value_dim)
    q = q if q[0].is_contiguous() else q.contiguous()
    return *_prepare(call, q, kv if kv.stride(1) == 1 else kv.contiguous(), unused), call.geometry


def sm90_prefill_unsupported(spec: MLA, query_width: int, dtype: torch.dtype) -> list[str]:
    """Why the Gluon prefill kernel would not serve a layer on Hopper, in a model of `dtype`.

    The list is empty if it would. It depends neither on the GPU nor on Triton's version.
    """
    reasons = []
    if dtype.itemsize != 2:
        name = str(dtype).removeprefix("torch.")
        reasons.append(f"the model's dtype is {name}, not bfloat16 or float16")
    head = spec.nope_dim, query_width - spec.nope_dim, spec.value_dim
    if head != SM90_HEAD:
        reasons.append(f"MLA's q_nope, q_pe and value have sizes {head}, not {SM90_HEAD}")
    return reasons


@dataclass(frozen=True)
class _Call:
    """What the launches of one call share. All of it follows from shapes."""

    cache: Tensor
    metadata: AttentionMetadata
    spec: MLA
    geometry: LatentGeometry
    tiles: LatentTiles
    policy: Policy
    num_sms: int
    num_chunks: int  # Those past the expanded keys cost two empty launches each.

    @classmethod
    def plan(cls, q: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: MLA) -> "_Call":
        geometry, sms = describe(cache, spec), num_sms(q.device)
        tiles = choose_tiles(geometry, q.dtype, card := target(q.device))
        absorbed = timed_attention(tiles.absorbed, "absorbed", geometry, card)
        tiles = tiles if absorbed is tiles.absorbed else replace(tiles, absorbed=absorbed)
        policy = Policy(
            block_seqs=block_seqs(len(metadata.seq_lens)),
            absorbed_rows=tiles.absorbed.block_m,
            absorbed_keys=tiles.absorbed.block_n,
            absorbed_budget=tiles.absorbed.programs_per_sm * sms,
            min_expanded_len=tiles.min_expanded_len,
            chunk_tiles=tiles.chunk_tiles,
            expanded_budget=tiles.work_tiles_per_sm * sms,
            min_split_tiles=tiles.min_split_tiles,
        )
        num_chunks = 0
        if metadata.may_prefill and len(q) >= policy.min_expanded_len:
            # There is room for the longest context, and for new prompts beside it.
            max_len = min(metadata.page_table.shape[1], len(cache)) * geometry.page_size
            kv_tiles = cdiv(max_len + len(q), TILE.value) + len(q) // policy.min_expanded_len
            num_chunks = cdiv(kv_tiles, policy.chunk_tiles)
        return cls(cache_pointer(cache), metadata, spec, geometry, tiles, policy, sms, num_chunks)

    @property
    def step(self) -> tuple[Tensor | int, ...]:
        """The values of STEP_ARGUMENTS."""
        starts, lengths = self.metadata.query_start_loc, self.metadata.seq_lens
        return starts, lengths, len(lengths), self.num_chunks * self.policy.chunk_tiles

    @property
    def paging(self) -> tuple[Tensor | int, ...]:
        """The values of PAGING_ARGUMENTS."""
        return self.metadata.rows, self.metadata.page_table, self.metadata.page_table.stride(0)

    @property
    def constants(self) -> dict[str, Any]:
        return {"P": self.policy, "G": self.geometry, **pdl_options(self.cache.device)}


def _prepare(call: _Call, q: Tensor, kv: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    geometry, spec, (num_tokens, heads, _) = call.geometry, call.spec, q.shape
    q_latent = q.new_empty(num_tokens, heads, geometry.main.width)
    q_pe = q.new_empty(num_tokens, heads, geometry.pe.width)
    weight_blocks = heads * cdiv(geometry.main.width, BLOCK_R.value)
    token_programs = min(cdiv(num_tokens, BLOCK_T.value), cdiv(4 * call.num_sms, weight_blocks))
    launch_kernel(
        mla_prepare,
        (weight_blocks * token_programs + num_tokens,),
        *(q, q.stride(0), kv, kv.stride(0), spec.kv_norm, spec.kv_up),
        spec.rotary.table.contiguous() if spec.rotary else None,
        *(call.cache, spec.cache_scales, q_latent, q_pe, out),
        *(call.metadata.positions, call.metadata.slot_mapping),
        *(*call.step, num_tokens, token_programs),
        BLOCK_H=min(next_power_of_2(heads), 32),
        **call.constants,
    )
    return q_latent, q_pe


def _attend_absorbed(call: _Call, q_latent: Tensor, q_pe: Tensor, out: Tensor) -> None:
    (num_tokens, heads, rank), policy, tiles = q_latent.shape, call.policy, call.tiles
    num_partials = num_tokens + policy.absorbed_budget * policy.absorbed_rows // heads
    partials = q_latent.new_empty(num_partials, heads, rank)
    partial_lse = q_latent.new_empty(num_partials, heads, dtype=torch.float32)
    # Programs without work would delay the next kernel, so the grid is what decoding needs.
    max_seqs = min(num_tokens, len(call.metadata.seq_lens))
    programs = max(policy.absorbed_budget, max_seqs * cdiv(heads, policy.absorbed_rows))
    launch_kernel(
        mla_attend_absorbed,
        (programs,),
        *(q_latent, q_pe, call.cache, call.spec.cache_scales, partials, partial_lse),
        *call.paging,
        *call.step,
        **tiles.absorbed.options,
        **call.constants,
    )
    weight_blocks = heads * cdiv(call.spec.value_dim, tiles.project.block_m)
    token_programs = max(tiles.project.programs_per_sm * call.num_sms // weight_blocks, 1)
    launch_kernel(
        mla_project_absorbed,
        (weight_blocks, min(num_tokens, token_programs)),
        *(partials, partial_lse, call.spec.kv_up, out, *call.step),
        **tiles.project.options,
        **call.constants,
    )


def _attend_expanded(
    call: _Call, q: Tensor, q_pe: Tensor, out: Tensor, workspace: Workspace, sm90: bool
) -> None:
    geometry, policy, tiles, num_tokens = call.geometry, call.policy, call.tiles, len(q)
    expanded = workspace.scratch(
        (policy.chunk_tiles * TILE.value, geometry.expanded_width), q.dtype
    )
    lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    # Each sequence's last query tile may be short, and splitting adds at most the budget.
    max_records = num_tokens // TILE.value + num_tokens // policy.min_expanded_len
    max_records += policy.expanded_budget // geometry.heads
    work_list = out.new_empty(1 + max_records, RECORD_SIZE.value, dtype=torch.int32)
    outputs, options = (work_list, out, lse), {"G": geometry, **pdl_options(q.device)}
    attend: Any = mla_attend_expanded
    if sm90:
        from nibble.kernels.attention.mla import sm90_expanded

        attend, programs = sm90_expanded.mla_attend_expanded_sm90, call.num_sms
        arguments = *sm90_expanded.descriptors(q, q_pe, expanded), *outputs, workspace.counters
    else:
        # Its KV tiles hold one head's expanded keys and values, not latents.
        head = replace(geometry, main=geometry.nope, pe=geometry.v, fp8=False)
        expanded_tiles = timed_attention(tiles.expanded, "expanded", head, target(q.device))
        programs = expanded_tiles.programs_per_sm * call.num_sms
        arguments = q, q.stride(0), q_pe, expanded, *outputs
        options |= expanded_tiles.options
    for chunk in range(call.num_chunks):
        launch_kernel(
            mla_expand,
            (tiles.expand.programs_per_sm * call.num_sms,),
            *(call.cache, call.spec.cache_scales, call.spec.kv_up, expanded, work_list),
            *(*call.paging, *call.step, num_tokens, chunk),
            BLOCK_K=tiles.expand_k,
            **tiles.expand.options,
            **call.constants,
        )
        launch_kernel(attend, (programs,), *arguments, **options)
    launch_kernel(
        mla_merge_expanded,
        (4 * call.num_sms,),
        *(out, lse, *call.step, num_tokens),
        BLOCK_M=32,
        **call.constants,
    )
