"""The probes of paged attention and of MLA, each with its norms, RoPE and cache write."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.kernels.attention import sm90_decode
from nibble.kernels.attention.mla import launcher as mla
from nibble.kernels.attention.paged import sm90_prefill_unsupported
from nibble.kernels.attention.tiles import FIXED_MAX_MIN_TOKENS
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.registry import (
    ATTENTION,
    SM90_DECODE_ATTENTION,
    SM90_PREFILL_ATTENTION,
    Kernel,
)
from nibble.kernels.runtime.launch import cdiv, num_sms
from nibble.kernels.specs import MLA, Attention, AttentionMetadata, CacheSpec


@dataclass(frozen=True)
class AttentionProbe(OperationProbe):
    kernel = ATTENTION

    attention: Attention
    num_heads: int
    cache: CacheSpec

    def __str__(self) -> str:
        kind = f"attention of {self.num_heads} heads"
        window = f", a window of {self.attention.window}" if self.attention.window else ""
        return f"{kind} of {self.cache.head_dim}{window}{', an FP8 cache' * bool(self.cache.dtype)}"

    def steps(self, limits: StepLimits) -> list[Step]:
        """The usual steps, and a mixed one too short for the fixed maximum if theirs is not."""
        steps = super().steps(limits)
        if steps[-1].num_tokens >= FIXED_MAX_MIN_TOKENS:
            steps.append(Step((1, 41), (1, steps[-1].seq_lens[-1])))
        return steps

    def extra_steps(self, ops: Operations, limits: StepLimits) -> list[Step]:
        """Steps for both tiles of Hopper's decode kernel, and one that it leaves to Triton."""
        one_stream = self.steps(limits)[0]
        if not self._uses_sm90_decode(ops, one_stream):
            return []
        (length,) = one_stream.seq_lens
        largest = sm90_decode.max_decode_batch(self.cache.num_heads, ops.device)
        steps = [replace(one_stream, padding=padding) for padding in (largest - 1, largest)]
        for run_len in (n for n in limits.run_lens if n <= length):
            run = Step((1,) * run_len, tuple(range(length - run_len + 1, length + 1)), 0, run_len)
            steps += run, replace(run, padding=run_len * num_sms(ops.device))
        return steps

    def _uses_sm90_decode(self, ops: Operations, step: Step) -> bool:
        shape = step.num_tokens, self.cache.num_heads, step.decode_only, step.run_len
        return (
            SM90_DECODE_ATTENTION in ops.enabled
            and sm90_decode.takes_layer(self.attention, self.cache.head_dim, ops.dtype)
            and sm90_decode.takes_step(*shape, ops.device)
        )

    def kernels(self, ops: Operations, step: Step) -> tuple[Kernel, ...]:
        if self._uses_sm90_decode(ops, step):
            return SM90_DECODE_ATTENTION, ATTENTION
        suits = not step.decode_only and not sm90_prefill_unsupported(self.cache, ops.dtype)
        if suits and SM90_PREFILL_ATTENTION in ops.enabled:
            return SM90_PREFILL_ATTENTION, ATTENTION
        return (ATTENTION,)

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer = Random(ops), self.attention
        gain = 1 / (layer.scale * self.cache.head_dim**0.5)  # The logits get a spread of about 1.
        spec = replace(
            layer,
            q_norm=random.like_optional(layer.q_norm, gain, 0.2 * gain),
            k_norm=random.like_optional(layer.k_norm, 1, 0.2),
            sinks=random.like_optional(layer.sinks, 2),
            cache_scales=None
            if layer.cache_scales is None
            else torch.full_like(layer.cache_scales, 0.5),
        )
        metadata, num_pages = step_metadata(random, step, page_size)
        heads, dim = [self.num_heads, *[self.cache.num_heads] * 2], self.cache.head_dim
        qkv = random.normal(step.num_tokens, sum(heads), dim)
        qkv[:, : self.num_heads] *= gain
        pages = random.normal(*self.cache.shape(num_pages, page_size))
        cache = pages.to(self.cache.dtype or ops.dtype)

        def launch(on: Operations, qkv: Tensor = qkv, cache: Tensor = cache) -> Tensor:
            q, k, v = qkv.split(heads, dim=1)
            return on.attend(q, k, v, cache, metadata, spec)

        def results(on: Operations) -> list[Tensor]:
            written = cache.clone()
            out = launch(on, qkv.clone(), written)
            return [out[: step.num_real_tokens], written.float().transpose(1, 3).flatten(0, 1)]

        return Call(launch, results)


@dataclass(frozen=True)
class MlaProbe(OperationProbe):
    kernel = ATTENTION

    spec: MLA
    cache: CacheSpec

    def __str__(self) -> str:
        kind = f"latent attention of {len(self.spec.kv_up)} heads"
        return f"{kind} of {self.cache.head_dim}{', an FP8 cache' * bool(self.cache.dtype)}"

    @property
    def query_width(self) -> int:
        return self.spec.nope_dim + self.cache.head_dim - len(self.spec.kv_norm)

    def steps(self, limits: StepLimits) -> list[Step]:
        """The usual steps, where the prompt's later chunk has a context that must be split."""
        *decoding, mixed = super().steps(limits)
        seq_lens = *mixed.seq_lens[:-1], min(3500, limits.max_context)
        return [*decoding, replace(mixed, seq_lens=seq_lens)]

    def kernels(self, ops: Operations, step: Step) -> tuple[Kernel, ...]:
        reasons = mla.sm90_prefill_unsupported(self.spec, self.query_width, ops.dtype)
        if not (step.decode_only or reasons) and SM90_PREFILL_ATTENTION in ops.enabled:
            return SM90_PREFILL_ATTENTION, ATTENTION
        return (ATTENTION,)

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer = Random(ops), self.spec
        scales = layer.cache_scales
        spec = replace(
            layer,
            kv_up=random.like(layer.kv_up, std=len(layer.kv_norm) ** -0.5),
            kv_norm=random.like(layer.kv_norm, 1, 0.2),
            cache_scales=None if scales is None else torch.full_like(scales, 0.5),
        )
        metadata, num_pages = step_metadata(random, step, page_size)
        std = 1 / (layer.scale * self.query_width**0.5)  # The logits get a spread of about 1.
        q = random.normal(step.num_tokens, len(layer.kv_up), self.query_width, std=std)
        kv = random.normal(step.num_tokens, self.cache.head_dim)
        pages = random.normal(*self.cache.shape(num_pages, page_size))
        cache = pages.to(self.cache.dtype or ops.dtype)

        def launch(on: Operations, cache: Tensor = cache) -> Tensor:
            return on.attend_latent(q, kv, cache, metadata, spec)

        def results(on: Operations) -> list[Tensor]:
            written = cache.clone()
            out = launch(on, written)
            return [out[: step.num_real_tokens], written.float().transpose(1, 3).flatten(0, 1)]

        return Call(launch, results)


def step_metadata(random: Random, step: Step, page_size: int) -> tuple[AttentionMetadata, int]:
    """Describe a step whose pages lie in reverse order, and say how many pages it needs."""
    counts = [cdiv(length, page_size) for length in step.seq_lens[step.run_len - 1 :: step.run_len]]
    rows = [seq // step.run_len for seq in range(len(step.seq_lens))]
    free, width = list(range(sum(counts))), 16 * cdiv(max(counts), 16)
    table = [[free.pop() if i < count else 0 for i in range(width)] for count in counts]
    positions, slots = [], []
    for row, new, length in zip(rows, step.query_lens, step.seq_lens, strict=True):
        for position in range(length - new, length):
            positions.append(position)
            slots.append(table[row][position // page_size] * page_size + position % page_size)
    zeros = [0] * step.padding
    metadata = AttentionMetadata(
        query_start_loc=random.ints(step.query_start_loc),
        seq_lens=random.ints([*step.seq_lens, *zeros]),
        rows=random.ints(rows + zeros),
        page_table=random.ints(table),
        positions=random.ints(positions + zeros),
        slot_mapping=random.ints(slots + [-1] * step.padding),
        decode_only=step.decode_only,
        run_len=step.run_len,
    )
    return metadata, sum(counts)
