"""Dummy steps for compiling, profiling and warm-up, so that no request waits for a compiler."""

from dataclasses import replace

import numpy as np

from nibble.engine.ipc.protocol import Sampling
from nibble.engine.scheduler.step import Admission, Masks, PromptLogprobsSpan, Step
from nibble.engine.worker.runner.buckets import Bucket
from nibble.engine.worker.runner.logprobs import USUAL_TOP, rows_per_piece
from nibble.engine.worker.runner.model_runner import PROMPT_LOGPROBS_ROWS, ModelRunner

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


def run_buckets(runner: ModelRunner, buckets: list[Bucket], sample_sizes: list[int]) -> None:
    """Run the model on each of `buckets`, and the sampler on each of `sample_sizes`."""
    for bucket in buckets:
        runner.forward(_STEP, bucket)
        runner.sample(replace(_STEP, sample_indices=[])).wait()
    masks = Masks([0], np.full(-(-runner.model.vocab_size // 32), -1, np.int32).tobytes())
    for size in sample_sizes:
        runner.sample(_STEP, None, size)
        runner.sample(_STEP, masks, size).wait()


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
    runner.sample(step, None, num_samples).wait()
