"""What `nibble check` runs: each kernel on random weights, beside its reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nibble.engine.checkpoint.dummy import random_weight
from nibble.engine.ipc.protocol import Sampling
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probe import Probe, probe_experts, probe_linear
from nibble.kernels.dispatch.self_check import LIMIT, ROUNDING_LIMITS
from nibble.kernels.specs import (
    Attention,
    AttentionMetadata,
    CacheSpec,
    Convolution,
    DeltaRule,
    FeedForward,
    GatedNorm,
    Mamba,
    RecurrentMetadata,
    Rotary,
    Router,
    StateSpec,
)
from nibble.kernels.weight import QuantWeight, Scheme

PAGE = 16


@dataclass(frozen=True)
class Sizes:
    """By default, a layer of Qwen3-30B-A3B."""

    hidden: int = 2048
    width: int = 768
    num_experts: int = 128
    top_k: int = 8
    num_heads: int = 32
    vocab_size: int = 151936
    context: int = 1024  # also the tokens of a prefill


@dataclass(frozen=True)
class Trial:
    name: str
    num_tokens: int
    calls: Sequence[Callable[[], object]]  # to be timed
    error: Callable[[], float]
    limit: float = LIMIT


def matrix_trials(backend: Backend, scheme: Scheme, sizes: Sizes, kernel: str) -> Iterator[Trial]:
    """`backend` has been told to take `kernel`."""
    hidden, width, count, dtype = sizes.hidden, sizes.width, sizes.num_experts, backend.dtype
    rounds, limit = kernel in ROUNDING_LIMITS, ROUNDING_LIMITS.get(kernel, LIMIT)
    # The reference itself is held to what it gives in float32.
    exact = torch.float32 if kernel == "reference" else dtype

    def weight(seed: int, *shape: int) -> QuantWeight:
        format, bits, device = scheme.format, scheme.activation_bits, backend.device
        return random_weight(format, shape, device, dtype=dtype, activation_bits=bits, seed=seed)

    gate, up = (weight(seed, count, width, hidden) for seed in (1, 2))
    spec = FeedForward(gate, up, weight(3, count, hidden, width))
    probe = _in(dtype, probe_experts(spec, range(count), count, sizes.top_k, exact, rounds))
    experts = backend.experts(spec, range(count), count)
    for tokens in (1, sizes.context):
        # Each call takes other experts, or the cache would stand in for memory.
        batches = [_routed(probe, tokens, count) for _ in range(16 if tokens == 1 else 1)]
        calls = [partial(experts, *batch) for batch in batches]
        yield Trial(
            f"experts {scheme}", tokens, calls, partial(probe.error, experts, tokens), limit
        )
    if kernel != "aiter":
        weights = [weight(4, 2 * hidden, hidden)]
        probe, linear = probe_linear(weights, [None], exact, rounds), backend.linear(weights)
        for tokens in (1, sizes.context):
            calls = [partial(linear, *_in(dtype, probe).batch(tokens))] * 4
            error = partial(_in(dtype, probe).error, linear, tokens)
            yield Trial(f"linear {scheme}", tokens, calls, error, limit)


def other_trials(backend: Backend, sizes: Sizes) -> Iterator[Trial]:
    """The kernels that have no alternative but their twins."""
    twin = Backend(backend.device, backend.dtype, triton=False)
    fp8 = Backend(
        backend.device, backend.dtype, fp8_cache=True, machine=backend.machine
    ).cache_dtype
    steps: dict[str, Callable[[Backend, Sizes, int], Step]] = {
        "norm": _norm,
        "routing": _routing,
        "gates": _gates,
        "attention": _attention,
        "attention, FP8 cache": partial(_attention, fp8=fp8),
        "latent attention": partial(_attention, latent=True),
        "latent attention, FP8 cache": partial(_attention, latent=True, fp8=fp8),
        "convolution": _convolution,
        "Mamba-2": _mamba,
        "delta rule": _delta_rule,
        "gated norm": _gated_norm,
    }
    for name, prepare in steps.items():
        for tokens in (1, sizes.context):
            run, compared = prepare(backend, sizes, tokens)
            error = partial(_distance, compared, backend, twin)
            yield Trial(name, tokens, [partial(run, backend)] * 4, error)
    yield _sampling(backend, sizes)


# A call to time, and one that leaves its inputs unchanged and gives a result to compare.
Step = tuple[Callable[[Backend], object], Callable[[Backend], Tensor]]


def _norm(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    x, weight = _normal(backend, tokens, sizes.hidden), _normal(backend, sizes.hidden)

    def run(on: Backend) -> Tensor:
        return on.rms_norm(x, weight, 1e-6)

    return run, run


def _routing(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    x = _normal(backend, tokens, sizes.hidden)
    weight = _normal(backend, sizes.num_experts, sizes.hidden) * sizes.hidden**-0.5
    router = Router(weight, sizes.top_k)

    def scores(on: Backend) -> Tensor:
        """A near tie may go either way, so picks are judged by their exact scores."""
        ids, shares = on.route(x, router)
        exact = (x.float() @ weight.float().T).gather(1, ids.long())
        return torch.cat([exact.sort().values, shares.sort().values * sizes.top_k])

    return lambda on: on.route(x, router), scores


def _gates(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    x, y, z = (_normal(backend, tokens, sizes.hidden) for _ in range(3))
    weight = _normal(backend, sizes.hidden) * sizes.hidden**-0.5

    def run(on: Backend) -> Tensor:
        return on.add_shared(on.sigmoid_gate(x, y), y, z, weight)

    return run, run


def _attention(
    backend: Backend,
    sizes: Sizes,
    tokens: int,
    latent: bool = False,
    fp8: torch.dtype | None = None,
) -> Step:
    """The last `tokens` of one sequence."""
    heads, length = sizes.num_heads // (2 if latent else 1), sizes.context
    kept = CacheSpec(1, 576, latent=True) if latent else CacheSpec(max(heads // 8, 1), 128)
    dim, num_pages = kept.head_dim, length // PAGE
    angles = _normal(backend, length, 32 if latent else 64).float()
    rotary = Rotary(torch.stack([angles.cos(), angles.sin()], dim=1), interleaved=latent)
    scales = angles.new_ones(2, kept.num_heads) if fp8 else None
    spec = Attention(dim**-0.5, heads // kept.num_heads, rotary=rotary, cache_scales=scales)
    places = range(length - tokens, length)
    table = [[0, tokens], [length], [0], [list(range(num_pages))], places, places]
    indices = (torch.tensor(each, dtype=torch.int32, device=backend.device) for each in table)
    paging = AttentionMetadata(*indices, decode_only=tokens == 1)  # type: ignore[misc, arg-type]
    qkv = _normal(backend, tokens, heads + 2 * kept.num_heads, dim)
    cache = _normal(backend, *kept.shape(num_pages, PAGE)).to(fp8 or backend.dtype)

    def run(on: Backend, qkv: Tensor = qkv, cache: Tensor = cache) -> Tensor:
        q, k, v = qkv.split([heads, kept.num_heads, kept.num_heads], dim=1)
        if latent:
            return on.attend_latent(q, k[:, 0], cache, paging, spec)
        return on.attend(q, k, v, cache, paging, spec)

    return run, lambda on: run(on, qkv.clone(), cache.clone())


def _convolution(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    x = _normal(backend, tokens, sizes.hidden)
    spec = Convolution(_normal(backend, 4, sizes.hidden), _normal(backend, sizes.hidden))
    tail, _, recurrence = _states(backend, StateSpec(sizes.hidden, 4, 0, 1, 1), tokens)
    return _and_state(lambda on: on.convolve(x, tail, recurrence, spec), tail)


def _mamba(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    heads = sizes.num_heads
    x, dt = _normal(backend, tokens, heads, 64), _normal(backend, tokens, heads)
    b, c = (_normal(backend, tokens, -(-heads // 8), 128) for _ in range(2))
    a, d, bias = (_normal(backend, heads).float() for _ in range(3))
    spec = Mamba(-a.exp(), d, bias - 3, 8)
    _, state, recurrence = _states(backend, StateSpec(0, 1, heads, 64, 128), tokens)
    return _and_state(lambda on: on.mamba(x, b, c, dt, state, recurrence, spec), state)


def _delta_rule(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    heads = sizes.num_heads
    q, k, v = (_normal(backend, tokens, count, 128) for count in (heads // 2, heads // 2, heads))
    a, b = (_normal(backend, tokens, heads) for _ in range(2))
    spec = DeltaRule(_normal(backend, heads).float(), _normal(backend, heads).float() - 3, 2)
    _, state, recurrence = _states(backend, StateSpec(0, 1, heads, 128, 128), tokens)
    return _and_state(lambda on: on.delta_rule(q, k, v, a, b, state, recurrence, spec), state)


def _gated_norm(backend: Backend, sizes: Sizes, tokens: int) -> Step:
    x, z = (_normal(backend, tokens, sizes.hidden) for _ in range(2))
    spec = GatedNorm(_normal(backend, sizes.hidden), 1e-5, sizes.hidden // 4, 4, gate_first=True)

    def run(on: Backend) -> Tensor:
        return on.gated_norm(x, z, spec)

    return run, run


def _states(
    backend: Backend, kept: StateSpec, tokens: int
) -> tuple[Tensor, Tensor, RecurrentMetadata]:
    """One sequence goes on from slot 0, which stays as it is, and ends in slot 1."""
    table = [0, tokens], [0], [1]
    starts, *slots = (
        torch.tensor(each, dtype=torch.int32, device=backend.device) for each in table
    )
    tail, state = kept.split(_normal(backend, *kept.shape(2)).float())
    return tail, state, RecurrentMetadata(starts, slots[0], slots[1], decode_only=tokens == 1)


def _and_state(run: Callable[[Backend], Tensor], states: Tensor) -> Step:
    """The output and the state that is left count alike, whatever their sizes."""

    def both(on: Backend) -> Tensor:
        states[1].zero_()
        return torch.cat(
            [part.flatten() / part.numel() ** 0.5 for part in (run(on).float(), states[1])]
        )

    return run, both


def _sampling(backend: Backend, sizes: Sizes, count: int = 8) -> Trial:
    """Its error is the share of draws that fall outside their top k."""
    logits, top_k = _normal(backend, count, sizes.vocab_size), 20
    sampler = Sampler(count, sizes.vocab_size, backend)
    settings = Sampling(1, temperature=0.8, top_k=top_k, top_p=0.9)
    rows = torch.arange(count, dtype=torch.int32, device=backend.device)
    draw = partial(sampler.sample, logits, rows, torch.ones_like(rows))

    def error() -> float:
        sampler.admit([(row, settings, [0], []) for row in range(count)])
        drawn = draw().long()[:, None]
        better = (logits > logits.gather(1, drawn.clamp(0, sizes.vocab_size - 1))).sum(1)
        return float(((better >= top_k) | (drawn[:, 0] < 0)).float().mean())

    return Trial("sampling", count, [draw] * 4, error)


def _distance(run: Callable[[Backend], Tensor], backend: Backend, twin: Backend) -> float:
    expected = run(twin).float()
    return float((run(backend).float() - expected).norm() / expected.norm())


def _normal(backend: Backend, *shape: int) -> Tensor:
    return torch.randn(shape, device=backend.device).to(backend.dtype)


def _routed(probe: Probe, num_tokens: int, num_experts: int) -> tuple[Tensor, ...]:
    """The probe's tokens, spread evenly over all experts."""
    x, ids, shares = probe.batch(num_tokens)
    picks = torch.rand(num_tokens, num_experts, device=x.device).topk(ids.shape[1]).indices
    return x, picks.int(), shares


def _in(dtype: torch.dtype, probe: Probe) -> Probe:
    x, *routes = probe.inputs
    return Probe((x.to(dtype), *routes), probe.expected.to(dtype))
