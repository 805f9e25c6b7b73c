"""Dummy steps for compiling, profiling and warm-up, so that no request waits for a compiler."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.ipc.protocol import Sampling
from nibble.engine.scheduler.step import Admission, Masks, PromptLogprobsSpan, Step
from nibble.engine.worker.runner.buckets import Bucket
from nibble.engine.worker.runner.logprobs import USUAL_TOP, rows_per_piece
from nibble.engine.worker.runner.model_runner import (
    PROMPT_LOGPROBS_ROWS,
    ModelRunner,
    SampleVariant,
)
from nibble.engine.worker.speculation.runner import SpeculativeRunner, VerifyBucket

DummyStep = Callable[[], None]  # leaves no work pending on the device

# Kernels are chosen by the bucket alone, so one token and much padding stand for any step.
_STEP = Step(
    rows=[0],
    query_lens=[1],
    seq_lens=[1],
    read_state_slots=[-1],
    write_state_slots=[0],
    tokens=[0],
    sample_indices=[0],
)
_SAMPLING = Sampling(1, temperature=1.0, repetition_penalty=1.1)


class Warmer:
    """Runs dummy steps so that a stuck collective is reported, and a slow compile never is.

    Any kernel may be compiled at its first launch, for any length of time, while the other ranks
    wait in a collective. So each rank first rehearses the steps alone, with its collectives skipped
    and no time limit. Then all ranks meet, and run the steps together under the watchdog.

    A single rank has no collectives, so it neither rehearses nor is watched.
    """

    def __init__(self, ranks: Ranks, control: Control) -> None:
        self.ranks, self._control = ranks, control

    def rehearse(self, steps: Iterable[DummyStep]) -> None:
        if self._control.size > 1:
            with self.ranks.without_collectives():
                for step in steps:
                    step()
            torch.cuda.empty_cache()  # so that the real steps find the allocator as it was

    def run(self, name: str, steps: Iterable[DummyStep]) -> None:
        """Run steps whose kernels have been rehearsed. The timeout applies to each by itself."""
        watched = self._control.size > 1
        self._control.barrier()
        for step in steps:
            with self._control.watched_at_startup(name) if watched else nullcontext():
                step()


def bucket_steps(
    runner: ModelRunner, buckets: list[Bucket], variants: list[SampleVariant]
) -> list[DummyStep]:
    """Return a step of the model for each of `buckets`, and of the sampler for each variant."""
    return [
        *(partial(_run_model, runner, bucket) for bucket in buckets),
        *(partial(_run_sampler, runner, variant) for variant in variants),
    ]


def verify_steps(runner: ModelRunner) -> list[DummyStep]:
    """Return a verify step for each bucket, the smallest first. There are none without drafts."""
    buckets = runner.verify_buckets() if isinstance(runner, SpeculativeRunner) else []
    return [partial(_run_verify, runner, bucket) for bucket in buckets]


def _run_verify(runner: ModelRunner, bucket: VerifyBucket) -> None:
    step = replace(_STEP, num_drafts=bucket.num_drafts)
    runner.forward(step, Bucket(bucket.num_seqs, bucket.num_seqs, decode_only=True))
    runner.sample(step, None, SampleVariant(bucket.num_seqs, False, bucket.screened)).wait()


def _run_model(runner: ModelRunner, bucket: Bucket) -> None:
    runner.forward(_STEP, bucket)
    runner.sample(replace(_STEP, sample_indices=[])).wait()


def _run_sampler(runner: ModelRunner, variant: SampleVariant) -> None:
    runner.sample(_STEP, _allow_all(runner, 1), variant).wait()


def _allow_all(runner: ModelRunner, num_samples: int) -> Masks:
    bits = np.full((num_samples, -(-runner.model.vocab_size // 32)), -1, np.int32)
    return Masks(list(range(num_samples)), bits.tobytes())


def run_heaviest(runner: ModelRunner, max_logprobs: int) -> None:
    """Run the largest step, with every option that takes memory or has kernels of its own."""
    bucket, num_samples = runner.buckets.large()[-1], runner.buckets.sample_sizes[-1]
    largest = runner.model.vocab_size if max_logprobs < 0 else max_logprobs
    usual = min(largest, USUAL_TOP)
    rows = min(PROMPT_LOGPROBS_ROWS, bucket.num_tokens)
    # More rows than one piece take no more device memory, only more pinned memory.
    piece_rows = rows_per_piece(runner.model.vocab_size, largest)
    step = replace(
        _STEP,
        admissions=[Admission(0, _SAMPLING, [0], [0])],
        table_indices=[0],
        table_pages=[0],
        logprobs=dict.fromkeys(range(num_samples), usual),
        prompt_logprobs=[
            PromptLogprobsSpan(0, [0] * rows, usual),
            PromptLogprobsSpan(0, [0] * min(rows, piece_rows), largest),
        ],
    )
    runner.forward(step, bucket)
    variant = SampleVariant(num_samples, masked=True, screened=False)
    runner.sample(step, _allow_all(runner, num_samples), variant).wait()
