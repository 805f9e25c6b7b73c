import itertools
from dataclasses import dataclass, replace

import pytest
import torch

from nibble.kernels.attention import paged
from nibble.kernels.reference import attention as twin
from nibble.kernels.runtime.launch import KNOWN_GLUON, dry_run
from nibble.kernels.specs import Attention, AttentionMetadata, CacheSpec, Rotary
from tests.support import DEVICE, HALF_DTYPES, ON_GPU, WORKSPACE, distance

LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    dim: int
    pairs: int
    group: int = 0
    offset: int = 0
    interleaved: bool = False
    norm: bool = False
    sinks: bool = False
    window: int | None = None
    latent: bool = False
    page: int = 16
    dtype: torch.dtype = HALF_DTYPES[0]
    fp8: torch.dtype | None = None
    value_norm: bool = False


LAYERS = {
    "qwen": Layer(8, 1, 128, 64, norm=True),
    "gpt-oss": Layer(16, 2, 64, 32, sinks=True, window=40),
    "cut-groups": Layer(5, 3, 24, 6, group=3, offset=2, norm=True, page=4, dtype=torch.float32),
    "interleaved": Layer(2, 2, 80, 20, interleaved=True, sinks=True, page=64, dtype=torch.float16),
    "no-rope": Layer(20, 1, 256, 0, window=3, page=1),
    "one-kv-head": Layer(3, 1, 32, 4, page=8, dtype=torch.float32, value_norm=True),
}
LAYERS |= {
    "gpt-oss-fp8": replace(LAYERS["gpt-oss"], fp8=FN),
    "cut-groups-fp8": replace(LAYERS["cut-groups"], window=70, fp8=FNUZ),
}
if ON_GPU:  # wide tiles, which only Hopper and its like are given
    LAYERS["qwen3.6"] = Layer(16, 2, 256, 32, norm=True)
    LAYERS["nemotron"] = Layer(32, 2, 128, 0)
    LAYERS["gemma"] = Layer(16, 2, 512, 256, norm=True, value_norm=True)
    LAYERS["mimo"] = Layer(32, 4, 192, 32, sinks=True, window=129)
    LAYERS |= {
        f"{n}-fp8": replace(LAYERS[n], fp8=FN) for n in ("qwen", "qwen3.6", "nemotron", "gemma")
    }
FP8_LAYERS = [name for name in LAYERS if LAYERS[name].fp8] if ON_GPU else []


def slow_to_interpret(*names):
    return [pytest.param(name, marks=() if ON_GPU else pytest.mark.slow) for name in names]


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def make_spec(layer, positions):
    angles = 6 * torch.rand(positions, layer.pairs, device=DEVICE)
    rotary = Rotary(torch.stack([angles.cos(), angles.sin()], 1), layer.interleaved)
    q_norm, k_norm = (1 + 0.3 * torch.randn(2, layer.dim)).to(DEVICE, layer.dtype)
    scales = 0.01 + 0.1 * torch.rand(2, layer.kv_heads)
    return Attention(
        scale=2 * layer.dim**-0.5,
        group_size=layer.group or layer.heads // layer.kv_heads,
        head_offset=layer.offset,
        window=layer.window,
        rotary=rotary if layer.pairs else None,
        q_norm=q_norm if layer.norm else None,
        k_norm=k_norm if layer.norm else None,
        sinks=3 + torch.randn(layer.heads, device=DEVICE) if layer.sinks else None,
        cache_scales=scales.to(DEVICE) if layer.fp8 else None,
        value_norm=layer.value_norm,
    )


def make_step(layer, sequences, padding=0, decode_only=False):
    """Sequences are (cached, new) tokens. Every slot that must not be read holds NaN."""
    width = max(-(-sum(sequence) // layer.page) for sequence in sequences)
    table = torch.randperm(len(sequences) * width).view(-1, width)
    shape = CacheSpec(layer.kv_heads, layer.dim, layer.latent).shape(table.numel(), layer.page)
    cache = torch.full(shape, torch.nan, dtype=layer.dtype)
    rows, positions, slots = list(reversed(range(len(sequences)))), [], []
    for row, (cached, new) in zip(rows, sequences, strict=True):
        first = max(0, cached + 1 - layer.window) if layer.window else 0
        old, fresh = torch.arange(first, cached), torch.arange(cached, cached + new)
        entries = torch.randn(len(old), *shape[1:3], layer.dim).to(layer.dtype)
        entries *= 10 if layer.fp8 else 1
        cache[table[row, old // layer.page], :, :, old % layer.page] = entries
        positions += fresh.tolist()
        slots += (table[row, fresh // layer.page] * layer.page + fresh % layer.page).tolist()
        table[row, : first // layer.page] = table[row, -(-(cached + new) // layer.page) :] = 2**30
    counts = [new for _, new in sequences] + [0] * padding
    metadata = AttentionMetadata(
        query_start_loc=ints(itertools.accumulate(counts, initial=0)),
        seq_lens=ints([sum(sequence) for sequence in sequences] + [0] * padding),
        rows=ints(rows + [0] * padding),
        page_table=table.to(DEVICE, torch.int32),
        positions=ints(positions + [0] * padding),
        slot_mapping=ints(slots + [-1] * padding),
        decode_only=decode_only,
    )
    projected = torch.randn(len(slots) + padding, layer.heads + 2 * layer.kv_heads, layer.dim)
    projected[len(slots) :] = torch.nan
    return (
        projected.to(DEVICE, layer.dtype),
        cache.to(layer.fp8 or layer.dtype).to(DEVICE),
        metadata,
    )


def make_verify_step(layer, contexts, run_len, padding=0, causal=True):
    """Each context has a run of new tokens, listed as sequences. `padding` counts runs."""
    sequences = [(cached, run_len) for cached in contexts]
    projected, cache, runs = make_step(layer, sequences, padding * run_len)
    lengths = [n + (i + 1 if causal else run_len) for n in contexts for i in range(run_len)]
    metadata = replace(
        runs,
        query_start_loc=ints(min(i, len(lengths)) for i in range(len(projected) + 1)),
        seq_lens=ints(lengths + [0] * padding * run_len),
        rows=runs.rows[: len(contexts) + padding].repeat_interleave(run_len),
        run_len=run_len,
    )
    return projected, cache, metadata


def run(module, layer, projected, cache, metadata, spec, **keywords):
    q, k, v = projected.clone().split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
    scratch = [WORKSPACE] if module is paged else []
    return module.attend(q, k, v, cache, metadata, spec, *scratch, **keywords)


def on_host(cache):
    return cache.cpu().float()


def assert_matches_twin(layer, sequences, **options):
    spec = make_spec(layer, max(map(sum, sequences)))
    projected, cache, metadata = make_step(layer, sequences, **options)
    expected_cache = cache.clone()
    expected = run(twin, layer, projected, expected_cache, metadata, spec)
    out = run(paged, layer, projected, cache, metadata, spec)
    assert out.dtype == expected.dtype
    # Now and then a key lies between two FP8 values, and the last bit of its rotation decides.
    limit, cache_limit = LIMITS[layer.dtype], LIMITS[layer.dtype] / 4
    if layer.fp8 and layer.dtype != torch.float32:
        limit, cache_limit = 2 * limit, 2e-3
    elif (
        layer.fp8
        and (flips := (on_host(cache) - on_host(expected_cache)).nan_to_num().bool()).any()
    ):
        assert flips.sum() <= 2
        limit, cache_limit = 1e-3, 2e-3
    starts = metadata.query_start_loc.tolist()[: len(sequences) + 1]
    for start, end in itertools.pairwise(starts):
        assert distance(out[start:end], expected[start:end]) < limit
    assert not out[starts[-1] :].any()
    cache, expected_cache = on_host(cache), on_host(expected_cache)
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert distance(cache.nan_to_num(), expected_cache.nan_to_num()) < cache_limit
    assert not WORKSPACE.counters.any()


@pytest.mark.parametrize("name", LAYERS)
def test_a_mixed_step_matches_the_twin(name):
    assert_matches_twin(LAYERS[name], [(0, 9), (70, 1), (62, 3), (0, 1)], padding=2)


@pytest.mark.parametrize("name", LAYERS)
def test_a_decoding_step_matches_the_twin(name):
    sequences = [(0, 1), (31, 1), (64, 1), (300, 1)]
    assert_matches_twin(LAYERS[name], sequences, padding=1, decode_only=True)


@pytest.mark.parametrize(
    "name", ["qwen", *slow_to_interpret("gpt-oss", "interleaved"), *FP8_LAYERS]
)
def test_a_prompt_of_several_tiles_matches_the_twin(name):
    sequences = [(0, 700), (513, 257)] if ON_GPU else [(27, 70)]
    assert_matches_twin(LAYERS[name], sequences)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("every", [1, 500])
def test_scores_far_above_those_of_the_first_keys_do_not_overflow(dim, every):
    layer = Layer(16, 2, dim, 0, sinks=dim == 64)
    spec = make_spec(layer, 3000)
    projected, cache, metadata = make_step(layer, [(0, 2500), (5, 1), (2700, 300)], padding=1)
    projected[::every, : layer.heads] *= 64  # The scores of these tokens have a spread of 128.
    expected = run(twin, layer, projected, cache.clone(), metadata, spec)[:-1].float()
    out = run(paged, layer, projected, cache, metadata, spec)[:-1]
    errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < LIMITS[layer.dtype]
    assert not WORKSPACE.counters.any()


@pytest.mark.parametrize("name", ["qwen", *slow_to_interpret("cut-groups"), *FP8_LAYERS])
def test_long_sequences_are_split_and_merged(name, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(paged, "num_sms", lambda device: 20)
    sequences = [(9000, 1), (3, 1), (2047, 1)] if ON_GPU else [(900, 1), (3, 1), (150, 1)]
    assert_matches_twin(LAYERS[name], sequences, decode_only=True)


@pytest.mark.parametrize("name", slow_to_interpret("qwen" if ON_GPU else "one-kv-head"))
def test_a_sequence_of_over_64_splits_is_merged_in_three_levels(name, monkeypatch):
    monkeypatch.setattr(paged, "num_sms", lambda device: 132)
    length = 30000 if ON_GPU else 16 * 3 * 113
    assert_matches_twin(LAYERS[name], [(length, 1), (3, 1)], decode_only=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, FN], ids=["plain", "fp8"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_ragged_prompts_with_cut_groups_match_the_twin(dim, fp8):
    layer = Layer(9, 3, dim, 16, group=5, offset=3, sinks=True, window=300, page=4, fp8=fp8)
    sequences = [(0, 2500), (900, 2), (77, 1), (127, 130), *((n, n + 2) for n in range(0, 200, 9))]
    assert_matches_twin(layer, sequences, padding=5)


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "block"])
def test_a_verify_step_matches_the_twin(causal):
    layer = replace(LAYERS["gpt-oss"], heads=4, kv_heads=1)
    spec = make_spec(layer, 65)
    projected, cache, metadata = make_verify_step(layer, [62], 3, padding=1, causal=causal)
    expected = run(twin, layer, projected, cache.clone(), metadata, spec)
    out = run(paged, layer, projected, cache, metadata, spec)
    assert distance(out, expected) < LIMITS[layer.dtype]


def test_a_verify_step_does_not_read_the_cache_while_it_is_being_written(monkeypatch):
    monkeypatch.setattr(paged, "pdl_options", lambda device: {"PDL": True, "launch_pdl": True})
    layer, overlaps = LAYERS["qwen"], []
    with dry_run(lambda kernel, grid, args, kwargs: overlaps.append("launch_pdl" in kwargs)):
        run(paged, layer, *make_verify_step(layer, [5], 2), make_spec(layer, 7))
    assert overlaps == [True, False]


def test_a_split_window_counts_its_sink_once(monkeypatch):
    monkeypatch.setattr(paged, "num_sms", lambda device: 12)
    assert_matches_twin(replace(LAYERS["gpt-oss"], window=128), [(290, 1)], decode_only=True)


def test_a_step_of_padding_alone_gives_zeros_and_leaves_the_cache():
    layer = LAYERS["gpt-oss"]
    projected, cache, metadata = make_step(layer, [(5, 1)], padding=1)
    idle = replace(
        metadata, query_start_loc=ints([0] * 3), seq_lens=ints([0] * 2), slot_mapping=ints([-1] * 2)
    )
    before = cache.nan_to_num()
    for decode_only in (False, True):
        step = replace(idle, decode_only=decode_only)
        assert not run(paged, layer, projected, cache, step, make_spec(layer, 6)).any()
    assert torch.equal(cache.nan_to_num(), before)


@pytest.mark.parametrize("module", [paged, twin], ids=["triton", "twin"])
def test_a_rank_without_heads_gives_empty_rows(module):
    layer = Layer(0, 0, 16, 8, group=2)
    assert run(module, layer, *make_step(layer, [(2, 3)]), make_spec(layer, 5)).shape == (3, 0)


def rounded(x, scales):
    """x [T, heads, width], each as the nearest value that an E4M3 times its head's scale has."""
    values = torch.arange(127, dtype=torch.uint8).view(FN).double().to(x.device)
    nearest = torch.bucketize(x.abs() / scales[:, None], (values[1:] + values[:-1]) / 2)
    return x.sign() * values[nearest] * scales[:, None]


def by_definition(layer, projected, spec):
    """A whole prompt in float64, with no cache."""
    q, k, v = projected.double().split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
    count = len(q)

    def prepared(x, norm):
        if norm is not None:
            x = x * (x.square().mean(-1, keepdim=True) + spec.norm_eps).rsqrt() * norm
        x, pair = x.clone(), torch.arange(layer.pairs)
        a, b = (2 * pair, 2 * pair + 1) if layer.interleaved else (pair, pair + layer.pairs)
        if layer.pairs:
            rotation = torch.complex(*spec.rotary.table[:, :, None].double().unbind(1))
            rotated = torch.complex(x[..., a], x[..., b]) * rotation
            x[..., a], x[..., b] = rotated.real, rotated.imag
        return x

    q, k = prepared(q, spec.q_norm), prepared(k, spec.k_norm)
    if layer.value_norm:
        v = v * (v.square().mean(-1, keepdim=True) + spec.norm_eps).rsqrt()
    if layer.fp8:
        k, v = rounded(k, spec.cache_scales[0]), rounded(v, spec.cache_scales[1])
    owners = (torch.arange(layer.heads) + spec.head_offset) // spec.group_size
    k, v = k[:, owners], v[:, owners]
    age = (torch.arange(count)[:, None] - torch.arange(count)).to(DEVICE)
    probs = (torch.einsum("qhd,khd->hqk", q, k) * spec.scale).exp()
    probs *= (age >= 0) & (age < (layer.window or count))
    sinks = spec.sinks.exp()[:, None, None] if layer.sinks else 0
    return torch.einsum("hqk,khd->qhd", probs / (probs.sum(2, keepdim=True) + sinks), v)


@pytest.mark.parametrize("name", LAYERS)
def test_the_twin_follows_the_definition_however_a_prompt_is_cut(name, monkeypatch):
    monkeypatch.setattr(twin, "MAX_QUERIES", 7)
    layer = replace(LAYERS[name], dtype=torch.float32)
    spec = make_spec(layer, 60)
    projected, cache, whole = make_step(layer, [(0, 60)])
    parts = []
    for start, end in itertools.pairwise([0, 1, 44, 45, 60]):
        step = replace(
            whole,
            query_start_loc=ints([0, end - start]),
            seq_lens=ints([end]),
            positions=whole.positions[start:end],
            slot_mapping=whole.slot_mapping[start:end],
        )
        parts.append(run(twin, layer, projected[start:end], cache, step, spec).flatten(1))
    expected = by_definition(layer, projected, spec).flatten(1)
    assert distance(torch.cat(parts), expected) < (3e-3 if layer.fp8 else 1e-5)


@pytest.mark.parametrize("fp8", [FN, FNUZ], ids=["fn", "fnuz"])
@pytest.mark.parametrize("module", [paged, twin], ids=["triton", "twin"])
def test_fp8_rounds_to_nearest_even_saturates_and_is_read_back_exactly(module, fp8):
    layer = replace(LAYERS["qwen"], fp8=fp8)
    exact = torch.arange(127, dtype=torch.uint8).view(FN).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([464, 480, 1e4, torch.inf, 1e-7])
    values = torch.cat([exact, ties, ties * 0.99, ties * 1.01, beyond, torch.zeros(2)])
    values = torch.cat([values, -values]).view(-1, layer.dim).to(layer.dtype)
    expected = values.float().clamp(-448, 448).to(FN).float()
    # With a window of one, a token's result is its own value.
    spec = replace(make_spec(layer, 8), window=1, cache_scales=torch.ones(2, 1, device=DEVICE))
    for sequences in [(0, 8)], [(0, 1)] * 8:
        projected, cache, metadata = make_step(layer, sequences, decode_only=len(sequences) > 1)
        projected[:, -1] = values
        out = run(module, layer, projected, cache, metadata, spec)
        assert torch.equal(out[:, : layer.dim].float().cpu(), expected)
        slots = metadata.slot_mapping.cpu()
        stored = on_host(cache)[slots // layer.page, 1, 0, slots % layer.page]
        assert torch.equal(stored * (2 if fp8 == FNUZ else 1), expected)


@pytest.mark.parametrize("decode_only", [False, True])
def test_pages_past_two_billion_elements_are_reached(decode_only):
    layer = LAYERS["qwen"]
    spec = make_spec(layer, 40)
    projected, cache, metadata = make_step(layer, [(20, 1 if decode_only else 5)], 0, decode_only)
    expected = run(twin, layer, projected, cache.clone(), metadata, spec)
    first = 2**31 // cache.stride(0) + 1
    huge = cache.new_empty(first + len(cache), *cache.shape[1:])  # a CPU maps only what is touched
    huge[first:] = cache
    moved = replace(
        metadata,
        page_table=metadata.page_table + first,
        slot_mapping=metadata.slot_mapping + first * layer.page,
    )
    assert distance(run(paged, layer, projected, huge, moved, spec), expected) < LIMITS[layer.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("decode_only", [False, True])
def test_a_graph_follows_new_lengths_and_repeats_itself_exactly(decode_only):
    layer, new = LAYERS["qwen"], 1 if decode_only else 40
    spec = make_spec(layer, 6000)
    steps = [[(5000, 1), (10, new), (700, 1)], [(3, 1), (5001 - new, new), (4000, 1)]]
    captured, later = (make_step(layer, step, 2, decode_only) for step in steps)
    run(paged, layer, *captured, spec)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(paged, layer, *captured, spec)
    for old, fresh in zip(
        [*captured[:2], *vars(captured[2]).values()],
        [*later[:2], *vars(later[2]).values()],
        strict=True,
    ):
        if torch.is_tensor(old):
            old.copy_(fresh)
    graph.replay()
    first = out.clone()
    assert distance(first, run(twin, layer, *later, spec)) < LIMITS[layer.dtype]
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, first)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (LAYERS["qwen"], None),
        (LAYERS["no-rope"], None),
        (LAYERS["gpt-oss-fp8"], None),
        (LAYERS["gpt-oss"], None),
        (LAYERS["interleaved"], "head size is 80"),
        (replace(LAYERS["qwen"], dtype=torch.float32), "float32"),
    ],
)
def test_hopper_launches_the_gluon_prefill_unless_there_is_a_reason(layer, reason, monkeypatch):
    cache = CacheSpec(layer.kv_heads, layer.dim, window=layer.window, dtype=layer.fp8)
    reasons = paged.sm90_prefill_unsupported(cache, layer.dtype)
    assert [reason in clause for clause in reasons] == ([True] if reason else [])
    monkeypatch.setattr(paged, "nvidia_arch", lambda device: 90)
    for allowed in (True, False):
        modules = set()
        with dry_run(lambda kernel, *_, seen=modules: seen.add(kernel.fn.__module__)):
            step = make_step(layer, [(0, 5)])
            run(paged, layer, *step, make_spec(layer, 5), sm90_prefill=allowed)
        launched = any("sm90" in module for module in modules)
        assert launched == (allowed and KNOWN_GLUON and not reason)
