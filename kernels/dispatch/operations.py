"""The operations other than GEMMs, each on its Triton kernel or on that kernel's torch twin."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from nibble.kernels.attention import paged, sm90_decode
from nibble.kernels.attention.mla import launcher as mla
from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.sparse_operations import SparseOperations
from nibble.kernels.dispatch.stream_operations import StreamOperations
from nibble.kernels.elementwise import gates, norm, sandwich
from nibble.kernels.gemm.dequant.layers import Linear
from nibble.kernels.lm_head import bounds, gemv, screen
from nibble.kernels.moe import fetch, norm_router
from nibble.kernels.moe import router as routing
from nibble.kernels.moe.expert_rows import ExpertRows
from nibble.kernels.recurrent import conv, delta, gated_norm, mamba
from nibble.kernels.reference import attention as reference_attention
from nibble.kernels.reference import conv as reference_conv
from nibble.kernels.reference import delta as reference_delta
from nibble.kernels.reference import fetch as reference_fetch
from nibble.kernels.reference import gated_norm as reference_gated_norm
from nibble.kernels.reference import gates as reference_gates
from nibble.kernels.reference import lm_head as reference_lm_head
from nibble.kernels.reference import mamba as reference_mamba
from nibble.kernels.reference import mla as reference_mla
from nibble.kernels.reference import ngram as reference_ngram
from nibble.kernels.reference import norm as reference_norm
from nibble.kernels.reference import routing as reference_routing
from nibble.kernels.reference import sampling as reference_sampling
from nibble.kernels.reference import sandwich as reference_sandwich
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.sampling import ngram, sample, sharded
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.specs import (
    MLA,
    Attention,
    AttentionMetadata,
    Convolution,
    DeltaRule,
    GatedNorm,
    Mamba,
    NgramLookup,
    PendingNorm,
    RecurrentMetadata,
    Router,
)


class Operations(SparseOperations, StreamOperations):
    """Runs each operation on its kernel if that is among the `enabled`, and else on its twin."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, enabled: Iterable[registry.Kernel] = ()
    ) -> None:
        self.device, self.dtype, self.enabled = device, dtype, frozenset(enabled)
        self.workspace = Workspace(device)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """The norm of x [T, width]; or, in place, `residual += x * scale` and the norm of that."""
        kernel = norm.rms_norm if registry.RMS_NORM in self.enabled else reference_norm.rms_norm
        return kernel(x, weight, eps, residual, scale)

    def apply_norm(self, pending: PendingNorm) -> Tensor:
        """Evaluate a pending norm in a launch of its own."""
        if pending.result is not None:
            return pending.result
        return self.rms_norm(
            pending.x, pending.weight, pending.eps, pending.residual, pending.scale
        )

    def norm_and_linear(self, pending: PendingNorm, linear: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a linear layer to a norm's result, in one launch where the layer's kernel can."""
        if pending.residual is None:  # One launch in a step is not worth another kernel variant.
            return linear(self.apply_norm(pending))
        return self.fused_norm_linear(pending, linear)

    def fused_norm_linear(self, pending: PendingNorm, linear: Callable[[Tensor], Tensor]) -> Tensor:
        """Like `norm_and_linear`, but also fuse a norm without a residual, as inside MLA."""
        enabled = registry.FUSED_NORM in self.enabled
        if enabled and isinstance(linear, Linear) and linear.fuses_norm(len(pending.x)):
            return linear.after_norm(pending)
        return linear(self.apply_norm(pending))

    def fetch_experts(
        self, ids: Tensor, rows: ExpertRows, staging: Tensor, landed: bool = False
    ) -> None:
        """Copy the experts that `ids` name into the staging buffer; see moe/expert_rows.py."""
        module = fetch if registry.FETCH_EXPERTS in self.enabled else reference_fetch
        module.fetch_experts(ids, rows, staging, landed)

    def norm_and_route(
        self, pending: PendingNorm, router: Router, num_real_tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a norm's result, and what `route` gives for it."""
        enabled = {registry.FUSED_NORM, registry.ROUTER} <= self.enabled
        may_fuse = enabled and pending.residual is not None
        if may_fuse and norm_router.suits(len(pending.x), router):
            return norm_router.norm_and_route(pending, router, num_real_tokens)
        x = self.apply_norm(pending)
        return x, *self.route(x, router, num_real_tokens)

    def sandwich_inputs(
        self, x: Tensor, x_weight: Tensor, stream: Tensor, weights: Tensor, eps: float
    ) -> Tensor:
        """`stream += norm(x) * x_weight`, and then norm(stream) * weights[i]: [N, T, hidden]."""
        kernel = sandwich if registry.RMS_NORM in self.enabled else reference_sandwich
        return kernel.sandwich_inputs(x, x_weight, stream, weights, eps)

    def sandwich_output(
        self, branches: Sequence[Tensor], weights: Tensor, stream: Tensor, scale: Tensor, eps: float
    ) -> Tensor:
        """`stream *= scale`, and norm(the sum of the branches) * weights[0] * scale.

        If there are two branches, they are first normed, by weights[1] and weights[2].
        """
        kernel = sandwich if registry.RMS_NORM in self.enabled else reference_sandwich
        return kernel.sandwich_output(branches, weights, stream, scale, eps)

    def output_gate(self, x: Tensor, gate: Tensor, softplus: bool = False) -> Tensor:
        """x [T, width] * sigmoid(gate), or softplus. `gate` is [T, width] or [T, heads], a view."""
        kernel = gates if registry.GATES in self.enabled else reference_gates
        return kernel.output_gate(x, gate, softplus)

    def add_shared(
        self, routed: Tensor, shared: Tensor, x: Tensor, gate_weight: Tensor | None
    ) -> Tensor:
        """routed + sigmoid(x @ gate_weight) * shared, all [T, hidden]; with no weight, the sum."""
        kernel = gates if registry.GATES in self.enabled else reference_gates
        return kernel.add_shared(routed, shared, x, gate_weight)

    def route(
        self, x: Tensor, router: Router, num_real_tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, int32 [T, top_k], and their weights, float32 [T, top_k].

        Tokens from `num_real_tokens` (int32 [1]) on are padding, and get the first token's.
        """
        if registry.ROUTER in self.enabled:
            return routing.route(x, router, self.workspace, num_real_tokens)
        return reference_routing.route(x, router, num_real_tokens)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        paging: AttentionMetadata,
        spec: Attention,
    ) -> Tensor:
        """Apply QK norm and RoPE, cache k and v, and attend: [T, heads * head_dim].

        q [T, heads, head_dim], k and v [T, kv_heads, head_dim] may be views of one projection's
        output, and may be overwritten. Padding tokens give finite rows.
        """
        has_sm90_decode = registry.SM90_DECODE_ATTENTION in self.enabled
        if has_sm90_decode and sm90_decode.serves(q, cache, paging, spec):
            return sm90_decode.attend(q, k, v, cache, paging, spec, self.workspace)
        if registry.ATTENTION in self.enabled:
            sm90_prefill = registry.SM90_PREFILL_ATTENTION in self.enabled
            return paged.attend(
                q, k, v, cache, paging, spec, self.workspace, sm90_prefill=sm90_prefill
            )
        return reference_attention.attend(q, k, v, cache, paging, spec)

    def write_kv(
        self, k: Tensor, v: Tensor, cache: Tensor, paging: AttentionMetadata, spec: Attention
    ) -> None:
        """Apply the K norm and RoPE, and cache k and v as `attend` would, without attending."""
        kernel = paged if registry.ATTENTION in self.enabled else reference_attention
        kernel.write_kv(k, v, cache, paging, spec)

    def attend_latent(
        self, q: Tensor, kv: Tensor, cache: Tensor, paging: AttentionMetadata, spec: MLA
    ) -> Tensor:
        """Normalize and cache MLA's latents, apply RoPE, and attend: [T, heads * value_dim].

        q [T, heads, nope + rope] and kv [T, rank + rope] may be views of projections' outputs.
        Padding tokens give finite rows.
        """
        if registry.ATTENTION in self.enabled:
            sm90_prefill = registry.SM90_PREFILL_ATTENTION in self.enabled
            return mla.attend_latent(
                q, kv, cache, paging, spec, self.workspace, sm90_prefill=sm90_prefill
            )
        return reference_mla.attend_latent(q, kv, cache, paging, spec)

    def lm_head(self, x: Tensor, weight: Tensor) -> Tensor:
        """The logits x [S, K] @ weight [N, K].T of a 16-bit head, for S <= `gemv.MAX_SEQS`."""
        kernel = gemv if registry.LM_HEAD in self.enabled else reference_lm_head
        return kernel.multiply(x, weight)

    def screened_lm_head(
        self,
        x: Tensor,
        weight: Tensor,
        copy: bounds.Int8Copy,
        first: int,
        sampler: SamplerInputs,
        cap: float | None = None,
    ) -> Tensor:
        """Logits that give the same samples as `lm_head`'s, after a `soft_cap` if there is one.

        See `kernels/lm_head/screen.py`.
        """
        if registry.SCREENED_LM_HEAD in self.enabled:
            capped = partial(self.soft_cap, cap=cap)
            return screen.screened_logits(x, weight, copy, first, sampler, self.workspace, capped)
        return self.lm_head(x, weight)

    def soft_cap(self, logits: Tensor, cap: float | None) -> Tensor:
        """cap * tanh(logits / cap), for logits [S, N]. Without a cap, nothing is launched."""
        kernel = gates if registry.GATES in self.enabled else reference_gates
        return kernel.soft_cap(logits, cap) if cap else logits

    def estimate_logits(self, x: Tensor, copy: bounds.Int8Copy) -> Tensor:
        """The logits of x [S, K] by an LM head's int8 copy, for a few sequences."""
        if registry.SCREENED_LM_HEAD not in self.enabled:
            return (x.float() @ copy.codes.float().T * copy.scale).to(x.dtype)
        lower, upper = bounds.bound_logits(x, copy)
        return lower.lerp_(upper, 0.5)

    def sample(
        self,
        logits: Tensor,
        rows: Tensor,
        lengths: Tensor,
        masks: Tensor | None,
        settings: Tensor,
        token_state: Tensor,
    ) -> Tensor:
        """Sample a token, int32 [S], from each row of logits. See `kernels/sampling/sample.py`."""
        kernel = sample if registry.SAMPLING in self.enabled else reference_sampling
        return kernel.sample(logits, rows, lengths, masks, settings, token_state)

    def find_candidates(
        self, shard: Tensor, first: int, widest: int, sampler: SamplerInputs
    ) -> Tensor:
        """Find a shard's best tokens, [S, C, 2]. See `kernels/sampling/sharded.py`."""
        kernel = sharded if registry.SHARDED_SAMPLING in self.enabled else reference_sampling
        return kernel.find_candidates(shard, first, widest, sampler)

    def sample_candidates(self, candidates: Tensor, sampler: SamplerInputs) -> Tensor:
        """Sample a token, int32 [S], from all ranks' candidates [ranks, S, C, 2]."""
        kernel = sharded if registry.SHARDED_SAMPLING in self.enabled else reference_sampling
        return kernel.sample_candidates(candidates, sampler)

    def draft_ngrams(
        self, history: Tensor, rows: Tensor, positions: Tensor, count: int, lookup: NgramLookup
    ) -> Tensor:
        """Draft tokens, int32 [S, count], by n-gram lookup. See `kernels/sampling/ngram.py`.

        It needs no self-check, since a wrong draft cannot change the output.
        """
        kernel = ngram if registry.SAMPLING in self.enabled else reference_ngram
        return kernel.draft_ngrams(history, rows, positions, count, lookup)

    def convolve(
        self, x: Tensor, conv_state: Tensor, recurrence: RecurrentMetadata, spec: Convolution
    ) -> Tensor:
        """The causal convolution and SiLU of x [T, channels], whose rows may be strided.

        `conv_state` [slots, taps - 1, channels] keeps each sequence's last inputs, oldest first.
        """
        kernel = conv if registry.CONVOLUTION in self.enabled else reference_conv
        return kernel.convolve(x, conv_state, recurrence, spec)

    def mamba(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        state: Tensor,
        recurrence: RecurrentMetadata,
        spec: Mamba,
    ) -> Tensor:
        """Mamba-2's scan: [T, heads * head_dim], in float32 where x is float16.

        x [T, heads, head_dim], b and c [T, groups, state_dim] and dt [T, heads] may be views;
        `state` is [slots, heads, head_dim, state_dim].
        """
        kernel = mamba if registry.MAMBA in self.enabled else reference_mamba
        return kernel.scan(x, b, c, dt, state, recurrence, spec)

    def gated_norm(
        self, x: Tensor, z: Tensor, spec: GatedNorm, squares: Tensor | None = None
    ) -> Tensor:
        """The norm of x [T, width], gated by z [T, width], in z's dtype. Rows may be strided.

        Where a group spans ranks, `squares` is the sum over the ranks of `gated_squares`.
        """
        kernel = gated_norm if registry.GATED_NORM in self.enabled else reference_gated_norm
        return kernel.gated_norm(x, z, spec, squares)

    def gated_squares(self, x: Tensor, z: Tensor, spec: GatedNorm) -> Tensor:
        """This rank's part of each group's sum of squares: float32 [T, num_groups]."""
        kernel = gated_norm if registry.GATED_NORM in self.enabled else reference_gated_norm
        return kernel.gated_squares(x, z, spec)

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        state: Tensor,
        recurrence: RecurrentMetadata,
        spec: DeltaRule,
    ) -> Tensor:
        """The gated delta rule, [T, heads * value_dim]; `state` is updated in place.

        q, k [T, key_heads, key_dim], v [T, heads, value_dim] and a, b [T, heads] may be views of
        wider rows. state is float32 [slots, heads, value_dim, key_dim]. In KDA, `a` is
        [T, heads, key_dim].
        """
        rule = (
            delta.delta_rule if registry.DELTA_RULE in self.enabled else reference_delta.delta_rule
        )
        return rule(q, k, v, a, b, state, recurrence, spec)
