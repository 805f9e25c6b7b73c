"""The requests that throughput.py times. Nibble and vLLM get them through the same `LLM` calls."""

import random
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from benchmarks.lib.common import Row

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}
# A time that is subtracted must hold no compiling, or it would raise the rate without bound.
EXTRA_TRIES = 6


class Batch(NamedTuple):
    """Requests that are submitted together, and the prompt and output tokens of each."""

    requests: int
    prompt: int
    output: int


class Timer:
    """Times batches of random prompts on one engine."""

    def __init__(self, llm: Any, sampling_params: Any, token_ids: range) -> None:
        self.llm, self.sampling_params, self.token_ids = llm, sampling_params, token_ids
        # The lowest share of a batch's requests that ended on distinct tokens. It falls if they
        # collapse onto one token, which would skew the routing.
        self.distinct = 1.0
        self.repeats = 0.0  # the share of the last batch's tokens that equal the one before

    def seconds(self, batch: Batch, sampling: Row = GREEDY, seed: int | None = None) -> float:
        """Run a batch once. Without a seed its prompts are new."""
        source = random.Random(seed)
        prompts = [
            {"prompt_token_ids": source.choices(self.token_ids, k=batch.prompt)}
            for _ in range(batch.requests)
        ]
        params = self.sampling_params(
            max_tokens=batch.output, ignore_eos=True, detokenize=False, **sampling
        )
        began = time.perf_counter()
        done = self.llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - began
        assert all(len(one.outputs[0].token_ids) == batch.output for one in done)
        last_tokens = {one.outputs[0].token_ids[-1] for one in done}
        self.distinct = min(self.distinct, len(last_tokens) / batch.requests)
        pairs = [a == b for one in done for a, b in pairwise(one.outputs[0].token_ids)]
        self.repeats = sum(pairs) / max(len(pairs), 1)
        return elapsed

    def best(self, batch: Batch, tries: int, **options: Any) -> float:
        # Not the median: some of vLLM's backends go on compiling as they meet new batch sizes.
        return min(self.seconds(batch, **options) for _ in range(tries))

    def settled(self, batch: Batch, tries: int, **options: Any) -> float:
        """The best time, with more tries while no other is within a tenth of it."""
        times = sorted(self.seconds(batch, **options) for _ in range(tries))
        while 1 < len(times) < tries + EXTRA_TRIES and times[1] > 1.1 * times[0]:
            times = sorted([*times, self.seconds(batch, **options)])
        return times[0]

    def decode_rate(self, batch: Batch, tries: int, **options: Any) -> float:
        """Tokens a second without the prefill, from the batch's time less that of a shorter one."""
        quarter = batch._replace(output=batch.output // 4)
        for _ in range(4):  # If the engine compiles in every try of the shorter one, start again.
            whole, part = (self.settled(each, tries, **options) for each in (batch, quarter))
            if whole > part:
                return batch.requests * (batch.output - quarter.output) / (whole - part)
        raise RuntimeError(f"{quarter} kept taking longer than {batch}")


@dataclass(frozen=True)
class ShortRequests:
    """Decode throughput at several numbers of streams, and prefill throughput."""

    streams: tuple[int, ...] = (1, 32, 256)
    curve: tuple[int, ...] = (8, 96)  # more numbers of streams, timed once for the plot
    prompt: int = 128
    output: int = 128
    prefill: Batch = Batch(16, 2048, 1)  # noqa: RUF009
    sampled: bool = False  # also time decoding with a temperature and top-p
    tries: int = 5

    def warm_up(self, timer: Timer) -> None:
        for streams in self.streams:
            timer.best(Batch(streams, self.prompt, 4), tries=2)
        timer.seconds(self.prefill)

    def measure(self, timer: Timer) -> Row:
        def decode(streams: int, tries: int, sampling: Row = GREEDY) -> float:
            batch = Batch(streams, self.prompt, self.output)
            return timer.decode_rate(batch, tries, sampling=sampling)

        curve = {n: decode(n, self.tries) for n in self.streams}
        rates = {f"decode x{n}": rate for n, rate in curve.items()}
        prefill_tokens = self.prefill.requests * self.prefill.prompt
        rates["prefill"] = prefill_tokens / timer.best(self.prefill, self.tries)
        curve |= {n: decode(n, 1) for n in self.curve}
        result: Row = {"tokens_per_s": rates, "curve": curve}
        if self.sampled:
            result["sampled_tokens_per_s"] = {n: decode(n, 2, SAMPLED) for n in self.streams}
        return result | {"distinct_last_tokens": timer.distinct}


@dataclass(frozen=True)
class LongRequests:
    """The seconds that whole batches of long requests take, prefill included."""

    cases: dict[str, Batch]

    def warm_up(self, timer: Timer) -> None:
        """Do nothing: `measure` warms each case up, so that none runs before the short requests."""

    def measure(self, timer: Timer) -> Row:
        seconds, timer.distinct = {}, 1.0
        for case, batch in self.cases.items():
            timer.seconds(batch._replace(output=min(batch.output, 4)))
            seconds[case] = timer.best(batch, tries=2 if batch.output == 1 else 1)
        return {"seconds": seconds, "long_distinct_last_tokens": timer.distinct}


@dataclass(frozen=True)
class LongContextDecode:
    """Decode throughput after long prompts, whose prefill the prefix cache spares."""

    batches: tuple[Batch, ...]

    def warm_up(self, timer: Timer) -> None:
        for batch in self.batches:
            timer.best(batch._replace(prompt=min(batch.prompt, 128), output=4), tries=2)

    def measure(self, timer: Timer) -> Row:
        rates = {}
        for batch in self.batches:
            timer.seconds(batch._replace(output=1), seed=batch.prompt)
            case = f"decode x{batch.requests} at {batch.prompt}"
            rates[case] = timer.decode_rate(batch, tries=2, seed=batch.prompt)
        return {"tokens_per_s": rates, "distinct_last_tokens": timer.distinct}


@dataclass(frozen=True)
class SpeculativeDecode:
    """Decode throughput with the draft of this name, or for comparison with none."""

    draft: str
    streams: tuple[int, ...]
    prompt: int = 128
    output: int = 512
    tries: int = 3
    against_plain: bool = False  # it is compared with Nibble without a draft, and not with vLLM

    def warm_up(self, timer: Timer) -> None:
        for streams in self.streams:
            timer.best(Batch(streams, self.prompt, 16), tries=2)
        # Streams end at different steps, and vLLM compiles for the batch sizes that this leaves.
        for streams in range(2, max(self.streams)) if not self.against_plain else ():
            timer.seconds(Batch(streams, self.prompt, 16))

    def measure(self, timer: Timer) -> Row:
        rates, repeats = {}, {}
        for streams in self.streams:
            case = f"{self.draft} x{streams}"
            rates[case] = timer.decode_rate(Batch(streams, self.prompt, self.output), self.tries)
            # A repeated token is verified by the same experts, which flatters an engine.
            repeats[case] = timer.repeats
        return {"tokens_per_s": rates, "repeats": repeats, "distinct_last_tokens": timer.distinct}


Workload = ShortRequests | LongRequests | LongContextDecode | SpeculativeDecode
