"""Steps that are run before the first request, so that none waits for a compiler."""

from dataclasses import replace

import numpy as np

from nibble.engine.ipc.protocol import Sampling
from nibble.engine.scheduler.step import Admission, Masks, Scoring, Step
from nibble.engine.worker.runner.buckets import Shape
from nibble.engine.worker.runner.model_runner import Runner

# Kernels are chosen by shape alone, so one token and much padding stand for any step.
_STEP = Step(rows=[0], counts=[1], lengths=[1], sources=[-1], targets=[0], tokens=[0], draws=[0])
_SAMPLING = Sampling(1, temperature=1.0, repetition_penalty=1.1)


def run_shapes(runner: Runner, shapes: list[Shape], num_draws: list[int]) -> None:
    """The model on each of `shapes`, and the sampler on each of `num_draws`."""
    for shape in shapes:
        runner.forward(_STEP, shape)
        runner.sample(replace(_STEP, draws=[])).wait()
    masks = Masks([0], np.full(-(-runner.model.vocab_size // 32), -1, np.int32).tobytes())
    for size in num_draws:
        runner.sample(_STEP, None, size)
        runner.sample(_STEP, masks, size).wait()


def run_heaviest(runner: Runner, max_logprobs: int) -> None:
    """The largest step, with every option that takes memory or has kernels of its own."""
    step = replace(
        _STEP,
        admissions=[Admission(0, _SAMPLING, [0], [0])],
        table_cells=[0],
        table_pages=[0],
        logprobs=max_logprobs if max_logprobs > 0 else 20,
        scorings=[Scoring(0, [0], 1)],
    )
    runner.forward(step, runner.shapes.large()[-1])
    runner.sample(step, None, runner.shapes.draw_buckets[-1]).wait()
