"""The probe of the LM head's own kernels: the GEMV, and screening with it."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.probes.sampling import SETTINGS
from nibble.kernels.dispatch.registry import LM_HEAD, SCREENED_LM_HEAD, Kernel
from nibble.kernels.lm_head import bounds, gemv, screen
from nibble.kernels.reference import sampling as reference_sampling
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.sampling.state import SamplerInputs

# A shard of any length runs the same compiled kernels, so a short one saves time and memory.
MAX_ROWS = 5000


@dataclass(frozen=True)
class LMHeadProbe(OperationProbe):
    """Checks the GEMV alone in a step of one sequence, and screening in larger steps."""

    kernel = LM_HEAD

    vocab_size: int
    hidden_size: int

    def __str__(self) -> str:
        return f"an LM head of {self.vocab_size} x {self.hidden_size}"

    def steps(self, limits: StepLimits) -> list[Step]:
        counts = 1, gemv.MAX_SEQS // 2, gemv.MAX_SEQS
        return [Step((1,) * count, tuple(range(5, 5 + count))) for count in counts]

    def kernels(self, ops: Operations, step: Step) -> tuple[Kernel, ...]:
        screened = SCREENED_LM_HEAD in ops.enabled and step.num_tokens > 1
        return (SCREENED_LM_HEAD, LM_HEAD) if screened else (LM_HEAD,)

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, count, k = Random(ops), step.num_tokens, self.hidden_size
        x, n = random.normal(count, k), min(self.vocab_size, MAX_ROWS)
        weight, first = random.normal(n, k, std=3 * k**-0.5), self.vocab_size - n
        if SCREENED_LM_HEAD not in self.kernels(ops, step):
            return Call(lambda on: on.lm_head(x, weight), lambda on: [on.lm_head(x, weight)])

        copy, sampler = bounds.quantize(weight), self._sampler_inputs(random, step)

        def launch(on: Operations) -> Tensor:
            return on.screened_lm_head(x, weight, copy, first, sampler)

        def results(on: Operations) -> list[Tensor]:
            """Whether the samples, and their logits' bits, are those of the unscreened kernel."""
            full = ops.lm_head(x, weight)
            logits = launch(on) if on is ops else full
            padded = torch.nn.functional.pad(logits, (first, 0), value=-1e4)
            counted = sampler._replace(token_state=sampler.token_state.clone())
            tokens = reference_sampling.sample(padded, *counted).long()[:, None]
            is_exact = padded.gather(1, tokens) == full.gather(1, (tokens - first).clamp(min=0))
            is_bound = (logits >= full).all(1, keepdim=True)
            return [torch.zeros_like(padded).scatter_(1, tokens, 1), is_exact, is_bound]

        return Call(launch, results)

    def _sampler_inputs(self, random: Random, step: Step) -> SamplerInputs:
        count, vocab_size = step.num_tokens, self.vocab_size
        own = itertools.cycle(filter(screen.leaves_few_survivors, SETTINGS))
        settings = list(itertools.islice(own, count))
        return SamplerInputs(
            random.ints(range(count)),
            random.ints(step.seq_lens),
            random.ints([[0x55555555]]).repeat(count, cdiv(vocab_size, 32)),
            torch.tensor(settings, dtype=torch.float64, device=random.device),
            (random.normal(count, vocab_size) > 0).int(),
        )
