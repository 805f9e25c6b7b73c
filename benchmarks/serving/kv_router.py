"""Checks Nibble's KV events against Dynamo's router, which must predict every prefix hit.

    pip install ai-dynamo-runtime
    python -m benchmarks.serving.kv_router [--requests 200]

A tiny model serves conversations that overflow both tiers of its cache. Before each request, the
router's index is asked how much of it is cached. The exit status is 1 if it is ever wrong.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.lib.live_server import Served, real_server
from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.scheduler.kv_events import DYNAMO_SALT_TAG

PAGE_SIZE = 16
FLAGS = "--device cpu --max-model-len 256 --num-gpu-blocks-override 24 --kv-offloading-ratio 2"
SETTLE_SECONDS = 0.2  # for the events to reach the index


async def check(served: Served, endpoint: str, requests: int) -> Counter[str]:
    """Count the requests by where their prefix was, or as `wrong`."""
    from dynamo.llm import SelectionService

    router, rng = SelectionService(indexer_threads=1), random.Random(0)
    worker = {"worker_id": 1, "endpoint": served.url, "block_size": PAGE_SIZE}
    worker |= {"max_num_batched_tokens": 512, "kv_events_endpoints": {0: endpoint}}
    await router.upsert_worker(worker)
    await asyncio.sleep(10 * SETTLE_SECONDS)
    system, counts = rng.choices(range(256), k=40), Counter[str]()
    histories: list[list[int]] = [[] for _ in range(12)]
    for number in range(requests):
        if number == requests // 2:
            served.post("/reset_prefix_cache")
        user = rng.randrange(len(histories))
        history, salt = histories[user], {"cache_salt": "tenant"} if user % 3 == 0 else {}
        if not 0 < len(history) < 180:
            history[:] = system
        history += rng.choices(range(256), k=rng.randint(1, 40))
        await asyncio.sleep(SETTLE_SECONDS)
        # The last token is always computed.
        (scores,) = (await router.overlap_scores({"token_ids": history[:-1], **salt}))["workers"]
        on_gpu, in_all = scores["device_blocks"], scores["host_pinned_blocks"]
        tagged = {key: DYNAMO_SALT_TAG + value for key, value in salt.items()}
        reply = served.complete(history, max_tokens=8, return_token_ids=True, **tagged).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        if cached != in_all * PAGE_SIZE:
            counts["wrong"] += 1
            print(f"Request {number} {salt} had {cached} cached tokens, not {in_all * PAGE_SIZE}")
        else:
            counts["host" if in_all > on_gpu else "device" if on_gpu else "nowhere"] += 1
        history += reply["choices"][0]["token_ids"]
    router.shutdown()
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, endpoint = tiny_checkpoint(Path(scratch, "model"), "mixtral"), f"ipc://{scratch}/kv"
        events = json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint})
        flags = [*FLAGS.split(), "--kv-events-config", events]
        with real_server(Path(scratch, "log"), model, *flags) as served:
            counts = asyncio.run(check(served, endpoint, args.requests))
    print(dict(counts))
    return bool(counts["wrong"] or not counts["host"])


if __name__ == "__main__":
    sys.exit(main())
