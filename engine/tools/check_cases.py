"""What `nibble check` runs: the self-check's probes, on random layers of a typical size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nibble.engine.checkpoint.dummy import random_weight
from nibble.engine.tools.check_costs import Cost, gemm_cost, operation_cost
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probes import elementwise, recurrent
from nibble.kernels.dispatch.probes.attention import AttentionProbe, MlaProbe
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.gemm import (
    Example,
    GemmProbe,
    examples,
    experts_example,
    linear_example,
)
from nibble.kernels.dispatch.probes.lm_head import LMHeadProbe
from nibble.kernels.dispatch.probes.operation import BoundProbe, OperationProbe, Random, Step
from nibble.kernels.dispatch.probes.router import RouterProbe
from nibble.kernels.dispatch.probes.sampling import SamplingProbe
from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.registry import AITER, REFERENCE, Kernel
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.specs import (
    MLA,
    Attention,
    CacheSpec,
    Convolution,
    DeltaRule,
    FeedForward,
    GatedNorm,
    Mamba,
    Rotary,
    Router,
    StateSpec,
)
from nibble.kernels.weight import QuantWeight, Scheme


@dataclass(frozen=True)
class Sizes:
    """The sizes of the random layers. By default they are those of Qwen3-30B-A3B."""

    hidden: int = 2048
    width: int = 768
    num_experts: int = 128
    top_k: int = 8
    num_heads: int = 32
    vocab_size: int = 151936
    context: int = 1024  # This is also the length of a prefill.


@dataclass(frozen=True)
class CheckCase:
    """One row of the report."""

    kernels: Sequence[Kernel]  # Those that it launches, with the fast paths first.
    name: str
    num_tokens: int
    calls: Sequence[Callable[[], object]]  # These are timed.
    error: Callable[[], float]
    cost: Cost | None


def gemm_cases(backend: Backend, scheme: Scheme, sizes: Sizes) -> Iterator[CheckCase]:
    """Experts and a linear layer in one scheme, on the kernel that `backend` picks for them."""
    hidden, width, count, dtype = sizes.hidden, sizes.width, sizes.num_experts, backend.dtype

    def weight(seed: int, *shape: int) -> QuantWeight:
        format, bits, device = scheme.format, scheme.activation_bits, backend.device
        return random_weight(format, shape, device, dtype=dtype, activation_bits=bits, seed=seed)

    gate, up = (weight(seed, count, width, hidden) for seed in (1, 2))
    spec = FeedForward(gate, up, weight(3, count, hidden, width))
    choice = backend.choose(Layer.feed_forward(spec, True, dtype))
    # The reference itself is held to what it gives in float32.
    exact = torch.float32 if choice.kernel is REFERENCE else dtype
    make = partial(experts_example, spec, range(count), count, sizes.top_k, exact)
    both = examples(choice, lambda rounds: _cast(make(rounds), dtype))
    probe = GemmProbe(choice, backend.experts(spec, range(count), count), *both, count)
    for tokens in sorted({1, cdiv(sizes.context, 32), sizes.context}):
        # Each call takes other experts, or L2 would serve their weights.
        batches = [probe.spread_batch(tokens) for _ in range(16 if tokens == 1 else 1)]
        yield _gemm_case(probe, f"experts {scheme}", batches)
    if choice.kernel is not AITER:
        weights = [weight(4, 2 * hidden, hidden)]
        choice = backend.choose(Layer.linear(weights, dtype))
        make = partial(linear_example, weights, [None], exact)
        both = examples(choice, lambda rounds: _cast(make(rounds), dtype))
        probe = GemmProbe(choice, backend.linear(weights), *both)
        for tokens in (1, sizes.context):
            yield _gemm_case(probe, f"linear {scheme}", [probe.example.batch(tokens)] * 4)


def operation_cases(backend: Backend, sizes: Sizes) -> Iterator[CheckCase]:
    """Every operation other than the GEMMs, in a decode step and in a prefill."""
    decode, prefill = (Step((tokens,), (sizes.context,)) for tokens in (1, sizes.context))
    limits = StepLimits(sizes.context)
    for name, probe in _operations(backend, sizes).items():
        takes_samples = isinstance(probe, SamplingProbe | LMHeadProbe)
        for step in probe.steps(limits) if takes_samples else (decode, prefill):
            case = BoundProbe(probe, backend).case(step, limits.page_size)
            calls, cost = [case.launch] * 4, operation_cost(probe, step, sizes.hidden)
            yield CheckCase(case.kernels, name, step.num_tokens, calls, case.error, cost)


def _operations(backend: Backend, sizes: Sizes) -> dict[str, OperationProbe]:
    random, hidden, heads = Random(backend), sizes.hidden, sizes.num_heads
    per_head, per_channel = random.normal(heads, dtype=torch.float32), random.normal(hidden)
    return {
        "norm": elementwise.RmsNormProbe(per_channel),
        "sandwich norms": elementwise.SandwichProbe(per_channel, *[random.normal(3, hidden)] * 2),
        "routing": RouterProbe(Router(random.normal(sizes.num_experts, hidden), sizes.top_k)),
        "output gate": elementwise.OutputGateProbe(hidden),
        "shared expert's gate": elementwise.SharedExpertSumProbe(hidden, gated=True),
        "attention": attention_probe(backend, sizes),
        "attention, FP8 cache": attention_probe(backend, sizes, fp8=True),
        "latent attention": _latent_attention(backend, sizes),
        "latent attention, FP8 cache": _latent_attention(backend, sizes, fp8=True),
        "convolution": recurrent.ConvolutionProbe(
            Convolution(random.normal(4, hidden), per_channel), StateSpec(hidden, 4, 0, 1, 1)
        ),
        "Mamba-2": recurrent.MambaProbe(
            Mamba(per_head, per_head, per_head, 8), StateSpec(0, 1, heads, 64, 128)
        ),
        "delta rule": recurrent.DeltaRuleProbe(
            DeltaRule(per_head, per_head, 2), StateSpec(0, 1, heads, 128, 128)
        ),
        "Kimi Delta Attention": recurrent.DeltaRuleProbe(
            DeltaRule(per_head, per_head[:, None].repeat(1, 128), 1),
            StateSpec(0, 1, heads, 128, 128),
        ),
        "gated norm": recurrent.GatedNormProbe(
            GatedNorm(per_channel, 1e-5, hidden // 4, 4, gate_first=True)
        ),
        "sampling": SamplingProbe(sizes.vocab_size),
        "part of an LM head": LMHeadProbe(sizes.vocab_size, hidden),
    }


def attention_probe(backend: Backend, sizes: Sizes, fp8: bool = False) -> AttentionProbe:
    cache = CacheSpec(cdiv(sizes.num_heads, 8), 128, dtype=backend.fp8_dtype if fp8 else None)
    spec = Attention(
        cache.head_dim**-0.5,
        sizes.num_heads // cache.num_heads,
        rotary=_rotary(backend, sizes, pairs=64, interleaved=False),
        cache_scales=torch.ones(2, cache.num_heads, device=backend.device) if fp8 else None,
    )
    return AttentionProbe(spec, sizes.num_heads, cache)


def _latent_attention(backend: Backend, sizes: Sizes, fp8: bool = False) -> MlaProbe:
    random = Random(backend)
    spec = MLA(
        scale=192**-0.5,
        kv_up=random.normal(sizes.num_heads // 2, 256, 512),
        nope_dim=128,
        kv_norm=random.normal(512),
        rotary=_rotary(backend, sizes, pairs=32, interleaved=True),
        cache_scales=torch.ones(2, 1, device=backend.device) if fp8 else None,
    )
    return MlaProbe(spec, CacheSpec(1, 576, latent=True, dtype=backend.fp8_dtype if fp8 else None))


def _rotary(backend: Backend, sizes: Sizes, pairs: int, interleaved: bool) -> Rotary:
    angles = Random(backend).normal(sizes.context, pairs, dtype=torch.float32)
    return Rotary(torch.stack([angles.cos(), angles.sin()], dim=1), interleaved)


def _gemm_case(probe: GemmProbe, name: str, batches: Sequence[Sequence[Tensor]]) -> CheckCase:
    tokens, calls = len(batches[0][0]), [partial(probe.layer, *batch) for batch in batches]
    kernels = [REFERENCE] if probe.choice.kernel is REFERENCE else probe.case(tokens).kernels
    error = partial(probe.example_for(tokens).error, probe.layer, tokens)
    return CheckCase(kernels, name, tokens, calls, error, gemm_cost(probe, tokens))


def _cast(example: Example, dtype: torch.dtype) -> Example:
    x, *routing = example.inputs
    return Example((x.to(dtype), *routing), example.expected.to(dtype))
