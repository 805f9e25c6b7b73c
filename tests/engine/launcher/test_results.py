"""Ranks in real processes give what one rank gives."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.lib.tiny import FAMILIES, oracle_logits, tiny_checkpoint
from nibble.engine import LLM, SamplingParams
from tests.engine.forward import load, run
from tests.engine.launcher.launching import ask, eventually, free_port, launcher, running
from tests.engine.models.pairings import PAIRINGS, pairing
from tests.engine.models.test_fixtures import CHUNKS, FIXTURES, fixture
from tests.support import LOGIT_LIMITS, distance

SLOW = pytest.mark.slow
PROMPT = list(b"Two ranks, one answer")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def folder(family):
        return root / family if (root / family).exists() else tiny_checkpoint(root / family, family)

    return folder


@pytest.fixture(
    scope="module", params=[pytest.param(2, marks=SLOW), 3, pytest.param(4, marks=SLOW)]
)
def ranks(request):
    with launcher() as launch:
        engine = launch(request.param, "logits_rank")
        # pytest stops capturing between a fixture and its test. A rank that was spawned then would
        # inherit the terminal, and print every later log line there.
        eventually(lambda: len(engine.pids) == request.param)
        yield engine


def check_logits(ranks, folder, ids, by_expert, **options):
    whole = run(load(folder, **options), ids, CHUNKS)
    options["enable_expert_parallel"] = by_expert
    (logits,) = set(ask(ranks, str(folder), ids.tolist(), CHUNKS, options))  # the same on all
    split = torch.frombuffer(bytearray(logits), dtype=torch.float32).view_as(whole)
    assert distance(split, whole) < 1e-4


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_one_rank_logits(ranks, tiny, family, by_expert):
    check_logits(ranks, tiny(family), torch.randint(256, (2, sum(CHUNKS))), by_expert)


@pytest.mark.parametrize("quantization", ["nvfp4", "mxfp4", "int4", "int8"])
def test_quantizing_on_load_gives_the_one_rank_logits(ranks, tiny, quantization):
    ids = torch.randint(256, (2, sum(CHUNKS)))
    check_logits(ranks, tiny("qwen3_moe"), ids, False, quantization=quantization)


@SLOW
@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("name", FIXTURES)
def test_each_export_gives_the_one_rank_logits(ranks, name, by_expert):
    folder, ids, _ = fixture(name)
    check_logits(ranks, folder, ids, by_expert)


@SLOW
@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("name", PAIRINGS)
def test_each_pairing_gives_the_one_rank_logits(ranks, tmp_path_factory, name, by_expert):
    folder, _ = pairing(tmp_path_factory.getbasetemp(), name)
    check_logits(ranks, folder, torch.randint(256, (2, sum(CHUNKS))), by_expert)


@SLOW
def test_a_mesh_connects_each_rank_to_its_attention_and_expert_groups(launch):
    engine = launch(4, "mesh_rank", script={"meshes": [[1, 2, 2], [2, 1, 2], [2, 2, 1]]})
    engine.wait_ready()
    for rank, members in enumerate(engine.receive()):
        pair = [0, 1] if rank < 2 else [2, 3]
        assert members == [[pair, [0, 1, 2, 3]], [pair, pair], [[rank], pair]]


def check_greedy(folder, tokens, slack=1e-3):
    """Each token was the likeliest to transformers too, or within `slack` of it."""
    logits = oracle_logits(folder, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    assert len(tokens) == 8
    assert (logits.amax(1) - logits[range(8), tokens]).max() < slack


SCRIPT = """
import json, psutil
from nibble.engine import LLM, SamplingParams

print("the script runs")
llm = LLM({folder!r}, tensor_parallel_size=2, enforce_eager=True, device="cpu")
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
(output,) = llm.generate({prompt!r}, params)
pids = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps([list(output.outputs[0].token_ids), pids]))
"""
# As a notebook runs a cell: in a __main__ with no file, and with streams that are not files.
CELL = """
import io, sys
real, sys.stdout, sys.stderr = sys.stdout, io.StringIO(), io.StringIO()
exec(open("script.py").read())
real.write(sys.stdout.getvalue())
"""


@pytest.mark.parametrize(
    "arguments", [["script.py"], pytest.param(["-c", CELL], marks=SLOW)], ids=["script", "cell"]
)
def test_a_script_without_a_guard_runs_once_and_leaves_nothing(tiny, tmp_path, arguments):
    folder = tiny("qwen3_moe")
    (tmp_path / "script.py").write_text(SCRIPT.format(folder=str(folder), prompt=PROMPT))
    (tmp_path / "engine.py").write_text("raise SystemExit(9)")
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    banner, result = done.stdout.splitlines()
    tokens, pids = json.loads(result)
    assert banner == b"the script runs"
    assert b"the script runs" not in done.stderr
    assert b"Traceback" not in done.stderr
    check_greedy(folder, tokens)
    assert len(pids) == 2
    assert not running(pids)


def greedy_beside_sampled(llm):
    """A sampled neighbour shows up ranks that draw apart: its logprobs would be another's."""
    common = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}
    params = [SamplingParams(temperature=t, seed=1, **common) for t in (0, 1)]
    return [output.outputs[0] for output in llm.generate([PROMPT, PROMPT], params, use_tqdm=False)]


def logprob_error(folder, output):
    tokens = list(output.token_ids)
    exact = oracle_logits(folder, PROMPT + tokens)[len(PROMPT) - 1 : -1].log_softmax(1)
    got = [entry[token].logprob for entry, token in zip(output.logprobs, tokens, strict=True)]
    return float((torch.tensor(got) - exact[range(8), tokens]).abs().max())


def test_two_launches_serve_as_two_hosts(tiny, launch):
    folder = tiny("qwen3_moe")
    options = {"nnodes": 2, "master_port": free_port(), "enable_expert_parallel": True}
    second = launch(2, "nibble.engine.worker", folder, node_rank=1, **options)
    llm = LLM(folder, tensor_parallel_size=2, device="cpu", **options)
    try:
        greedy, sampled = greedy_beside_sampled(llm)
    finally:
        llm.close()
    second.wait()
    check_greedy(folder, list(greedy.token_ids))
    assert logprob_error(folder, sampled) < LOGIT_LIMITS[torch.float32]


@pytest.mark.gpu
def test_two_ranks_share_the_card_over_gloo(tiny, capfd):
    folder = tiny("qwen3_moe")
    sizes = {"max_num_seqs": 4, "max_model_len": 64, "gpu_memory_utilization": 0.2}
    llm = LLM(folder, tensor_parallel_size=2, distributed_backend="gloo", dtype="float16", **sizes)
    try:
        greedy, sampled = greedy_beside_sampled(llm)
    finally:
        llm.close()
    check_greedy(folder, list(greedy.token_ids), slack=0.1)
    assert logprob_error(folder, sampled) < 0.1
    assert "gloo goes through host memory" in capfd.readouterr().err
