"""The least that each case of `nibble check` must move and compute, and its share of the card."""

from dataclasses import dataclass

from nibble.kernels.dispatch.probes import elementwise, recurrent
from nibble.kernels.dispatch.probes.attention import AttentionProbe, MlaProbe
from nibble.kernels.dispatch.probes.gemm import GemmProbe
from nibble.kernels.dispatch.probes.lm_head import MAX_ROWS, LMHeadProbe
from nibble.kernels.dispatch.probes.operation import OperationProbe, Step
from nibble.kernels.dispatch.probes.router import RouterProbe
from nibble.kernels.dispatch.probes.sampling import SamplingProbe
from nibble.kernels.runtime.timing import PeakRates

HALF = 2  # the bytes of an activation
# The rows of the hidden size that an elementwise kernel reads or writes for each token.
_ROWS = {
    elementwise.RmsNormProbe: 4,
    elementwise.SandwichProbe: 4,
    elementwise.OutputGateProbe: 3,
    elementwise.SharedExpertSumProbe: 4,
    recurrent.ConvolutionProbe: 2,
    recurrent.GatedNormProbe: 3,
}


@dataclass(frozen=True)
class Cost:
    nbytes: float  # Each input is read once, and each output is written once.
    flops: float = 0

    def share(self, microseconds: float, peak: PeakRates) -> str:
        """The share of the card's bandwidth or of its arithmetic, whichever is the larger."""
        seconds = microseconds / 1e6
        of_bandwidth, of_flops = (
            self.nbytes / peak.bytes / seconds,
            self.flops / peak.flops / seconds,
        )
        if of_flops > of_bandwidth:
            return f"{of_flops:.0%} of FLOPs"
        return f"{of_bandwidth:.0%} of bandwidth"


def gemm_cost(probe: GemmProbe, num_tokens: int) -> Cost:
    """The cost of a linear layer, or of gated experts to which tokens are routed evenly."""
    layer, top_k = probe.choice.layer, probe.top_k
    assert layer
    touched = 1 - (1 - top_k / probe.num_experts) ** num_tokens
    activations = HALF * num_tokens * (layer.hidden + probe.example.expected.shape[1])
    weights_per_token = layer.hidden * layer.width * (3 * top_k if layer.routed else 1)
    return Cost(touched * probe.layer.nbytes + activations, 2 * num_tokens * weights_per_token)


def operation_cost(probe: OperationProbe, step: Step, hidden: int) -> Cost | None:
    """The cost of a step of one sequence, or of sampling for several. None if it is not known."""
    tokens, context = step.num_tokens, step.seq_lens[0]
    pairs = tokens * (context - (tokens - 1) / 2)  # of a query and a key that it sees
    if isinstance(probe, AttentionProbe):
        width, cache = probe.num_heads * probe.cache.head_dim, probe.cache
        cached = 2 * context * cache.num_heads * cache.head_dim * (1 if cache.dtype else HALF)
        return Cost(cached + 2 * tokens * width * HALF, 4 * pairs * width)
    if isinstance(probe, MlaProbe):
        kv_up, cache = probe.spec.kv_up, probe.cache
        width = len(kv_up) * (probe.query_width + probe.spec.value_dim)
        cached = context * cache.head_dim * (1 if cache.dtype else HALF)
        nbytes = cached + kv_up.nbytes + tokens * width * HALF
        return Cost(nbytes, 2 * (pairs * width + tokens * kv_up.numel()))
    if isinstance(probe, recurrent.MambaProbe | recurrent.DeltaRuleProbe):
        width = probe.state.num_heads * probe.state.value_dim
        state = width * probe.state.key_dim
        return Cost(2 * (4 * state + tokens * width * HALF), 4 * tokens * state)
    if isinstance(probe, RouterProbe):
        weight = probe.router.weight
        return Cost(weight.nbytes + tokens * hidden * HALF, 2 * tokens * weight.numel())
    if isinstance(probe, SamplingProbe):
        return Cost(tokens * probe.vocab_size * HALF)
    if isinstance(probe, LMHeadProbe):
        weights = min(probe.vocab_size, MAX_ROWS) * hidden
        return Cost(weights * HALF, 2 * tokens * weights)
    rows = _ROWS.get(type(probe))
    return Cost(rows * tokens * hidden * HALF) if rows else None
