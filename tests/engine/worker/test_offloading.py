"""Whole engines with a host tier: what comes back has the same bits, on any split."""

import logging
import socket
from types import SimpleNamespace

import msgpack
import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine import LLM, SamplingParams
from nibble.engine.distributed import host_memory
from nibble.engine.distributed.host_memory import GIB, HostMemory
from nibble.engine.ipc.protocol import Request, ResetPrefixCache, Sampling
from nibble.engine.worker.runner import cache_copier
from nibble.engine.worker.startup import host_tier
from nibble.engine.worker.startup.host_tier import RankMemory, plan_sizes
from nibble.kernels.specs import StateSpec
from tests.engine.worker.test_loop import assert_greedy, assert_idle, prompt, run, start, tiny_model
from tests.engine.worker.test_speculation import NGRAM
from tests.support import ON_GPU

SMALL = {"num_gpu_blocks_override": 8, "max_model_len": 128, "kv_offloading_size": 0.004}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return SimpleNamespace(folder=tiny_checkpoint(tmp_path_factory.mktemp("small"), "qwen3_moe"))


def cached_bits(engine):
    """Return the bytes of each cached page and state checkpoint, by cache and hash."""
    runner, pools = engine.runner, engine.scheduler.cache.all_pools
    groups = [group.name for group in runner.num_pages]
    return {
        (name, page_hash): runner.caches[name][page].view(torch.uint8).cpu().numpy().tobytes()
        for name, spec in runner.model.cache_specs.items()
        for pool in [pools[-1 if isinstance(spec, StateSpec) else groups.index(spec.group)]]
        for page_hash, page in pool.by_hash.items()
    }


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {}),
        ("qwen3_next", {}),
        slow("deepseek_v3", {"kv_cache_dtype": "fp8"}),
        slow("nemotron_h", {"speculative_config": NGRAM}),
        slow("gpt_oss", {"speculative_config": NGRAM, "block_size": 32, "max_model_len": 96}),
    ],
)
def test_a_returning_conversation_gets_its_bits_back(
    tmp_path_factory, monkeypatch, family, options
):
    # A page then spans blocks, and a transfer takes several chunks.
    monkeypatch.setattr(cache_copier, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(cache_copier, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(cache_copier, "SLAB_BYTES", 1 << 20)
    monkeypatch.setattr("nibble.engine.worker.startup.memory.MIN_USEFUL_STATE_SLOTS", 0)
    model = tiny_model(tmp_path_factory, family)
    engine = start(model, max_num_seqs=1, **SMALL | options)
    first = Request(0, prompt(74), Sampling(2))
    run(engine, [first])
    assert_idle(engine)
    before = cached_bits(engine)
    run(engine, [Request(i, prompt(90, i), Sampling(1)) for i in range(1, 6)])
    assert not before.keys() & cached_bits(engine).keys()

    again = Request(6, [*first.prompt_token_ids, 5], Sampling(6))
    seen = run(engine, [again])
    assert_idle(engine)
    after = cached_bits(engine)
    assert seen[6].cached == engine.scheduler.stats.host_hits == 64
    back = before.keys() & after.keys()
    assert {name for name, _ in back} == engine.runner.caches.keys()
    assert all(before[key] == after[key] and any(before[key]) for key in back)
    if "kv_cache_dtype" not in options:
        assert_greedy(model, [again], seen)
    assert engine.scheduler.stats.host_usage == 0


@pytest.mark.slow
def test_preempted_sequences_resume_from_the_host_without_the_loop_ever_waiting(tmp_path_factory):
    model = tiny_model(tmp_path_factory, "qwen3_moe")
    engine = start(model, **SMALL)
    requests = [Request(i, prompt(18 + i, i), Sampling(60)) for i in range(4)]
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        seen = run(engine, requests)
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")
    assert_greedy(model, requests, seen)
    assert engine.scheduler.stats.num_preemptions and engine.scheduler.stats.host_loaded_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("family", "size"), [("deepseek_v3", 3), ("nemotron_h", 2)])
def test_ranks_reload_their_shards_and_hold_a_latent_cache_once(tmp_path, family, size):
    folder = tiny_checkpoint(tmp_path, family)
    options = SMALL | {"device": "cpu", "dtype": "float32", "kv_offloading_size": 0.02}
    prompts = [{"prompt_token_ids": prompt(90, seed)} for seed in (0, 1, 2, 0)]
    with LLM(folder, tensor_parallel_size=size, **options) as llm:
        how = SamplingParams(max_tokens=5, temperature=0, logprobs=0, ignore_eos=True)
        first, *_, again = (llm.generate(one, how, use_tqdm=False)[0] for one in prompts)
        host_pages = llm._client.ready.num_host_pages
    assert again.num_cached_tokens == 80
    assert again.outputs[0].token_ids == first.outputs[0].token_ids
    expected = pytest.approx(first.outputs[0].cumulative_logprob, abs=1e-4)
    assert again.outputs[0].cumulative_logprob == expected
    if family == "deepseek_v3":
        alone = start(SimpleNamespace(folder=folder), **options | {"dtype": "float32"})
        assert host_pages == alone.ready.num_host_pages


@pytest.mark.slow
def test_each_data_parallel_replica_has_a_tier_of_its_own(small):
    options = SMALL | {"device": "cpu", "dtype": "float32", "data_parallel_size": 2}
    prompts = [{"prompt_token_ids": prompt(90, seed)} for seed in range(6)]
    with LLM(small.folder, **options) as llm:
        how = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
        rounds = [llm.generate(prompts, how, use_tqdm=False) for _ in range(2)]
        assert all(stats.host_hits for stats in llm._client.replica_stats)
    first, again = ([one.outputs[0].token_ids for one in outputs] for outputs in rounds)
    assert first == again


def member(host="a", page_bytes=(1000,), spare=100, size=1.0, ratio=None):
    return RankMemory(host, list(page_bytes), ("the host", 0, int(spare * GIB)), size, ratio)


def test_the_size_counts_all_ranks_of_a_replica_and_states_get_at_most_half():
    assert plan_sizes([10], False, [member(), member()]) == ([GIB // 2000], None)
    assert plan_sizes([10], False, [member(), member()], replicas=2) == ([GIB // 1000], None)
    assert plan_sizes([8, 2], False, [member(page_bytes=[4, 4], size=None, ratio=3)])[0] == [24, 6]
    assert plan_sizes([8, 100], True, [member(page_bytes=[64, 1024])])[0] == [2**23, 2**19]


def test_the_host_with_the_least_memory_cuts_the_size_down_and_is_named():
    members = [member(host, [1024], spare, 64) for host, spare in [("a", 30), ("b", 9), ("b", 8)]]
    sizes, problem = plan_sizes([16], False, members)
    assert sizes == [4 << 20]
    assert "42.7 GiB are asked for on b" in problem and "8.0 can be spared" in problem


@pytest.mark.parametrize(
    ("cgroup", "files", "available"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "5"}, None),
        ("0::/a/b", {"a/memory.max": "900", "a/memory.current": "500"}, 400),
        (
            "0::/",
            {
                "memory.high": "900",
                "memory.current": "500",
                "memory.stat": "anon 9\nactive_file 30\ninactive_file 20",
            },
            450,
        ),
        (
            "4:memory:/x",
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "800",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
            },
            400,
        ),
    ],
)
def test_a_containers_limit_counts_but_its_cached_files_do_not(tmp_path, cgroup, files, available):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    memory = host_memory.host_memory(tmp_path)
    if available:
        assert (memory.owner, memory.spare) == ("the container", available - 900 // 4)
    else:
        assert memory.owner != "the container"


def test_what_cannot_be_had_is_reported_and_the_engine_starts(small, monkeypatch, caplog):
    def launch(**options):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            engine = start(small, **SMALL | {"enforce_eager": True} | options)
        lanes = engine.offloading.copier.lanes if engine.offloading.copier else []
        return sum(block.nbytes for lane in lanes for block in lane._blocks), caplog.text

    monkeypatch.setattr(host_tier, "host_memory", lambda: HostMemory("the container", 0, 8 << 20))
    held, log = launch(kv_offloading_size=1e9)
    assert 7 << 20 < held <= 8 << 20 and "cut down" in log and "the container has" in log

    allocate = cache_copier.Lane.allocate

    def refuse_much(lane, count):
        allocate(lane, count if count * lane.page_bytes < 1 << 20 else 2**50)

    with monkeypatch.context() as patch:
        patch.setattr(cache_copier, "SLAB_BYTES", 2**60)
        patch.setattr(cache_copier.Lane, "allocate", refuse_much)
        held, log = launch()
    assert 0 < held < 1 << 20 and "refused" in log
    for options, words in [
        ({"kv_offloading_size": 1e-9}, "too small"),
        ({"enable_prefix_caching": False}, "prefix caching is off"),
    ]:
        held, log = launch(**options)
        assert not held and words in log
    monkeypatch.setattr(host_tier, "has_unified_memory", lambda _: True)
    held, log = launch()
    assert not held and "shares the host's memory" in log


def test_a_subscriber_gets_vllms_frames_and_can_ask_for_a_replay(small, tmp_path, caplog):
    zmq = pytest.importorskip("zmq")
    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as sub,
        context.socket(zmq.DEALER) as ask,
    ):
        sub.rcvtimeo = ask.rcvtimeo = 60_000
        sub.linger = ask.linger = 0
        sub.subscribe("kv@")
        port = sub.bind_to_random_port("tcp://127.0.0.1")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            replay = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}"}
        events |= {"topic": "kv@pod@model", "replay_endpoint": replay}
        engine = start(small, kv_events_config=events, enforce_eager=True)
        while not sub.poll(10):  # A subscription takes a moment to arrive.
            engine.handle(ResetPrefixCache())
            engine.step()
        run(engine, [Request(0, prompt(33), Sampling(1))])
        while (frames := sub.recv_multipart()) and b"BlockStored" not in frames[2]:
            pass
        _, (event,), replica = msgpack.unpackb(frames[2])
        assert (frames[0], event["token_ids"], replica) == (b"kv@pod@model", prompt(32), 0)
        ask.connect(replay)
        ask.send_multipart([b"nonsense"])
        ask.send_multipart([b"", frames[1]])
        assert ask.recv_multipart() == [b"", *frames]
        assert ask.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
        engine.overlap = True  # The last page is then cached by the last step of all.
        run(engine, [Request(1, prompt(33), Sampling(16))])
        assert b"BlockStored" in sub.recv_multipart()[2]

        start(small, kv_events_config=events, enforce_eager=True)  # The replay's port is taken.
        assert "No KV events are published" in caplog.text
