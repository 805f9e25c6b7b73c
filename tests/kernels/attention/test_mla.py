"""Multi-head latent attention: the kernels and their twin against its definition in float64."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from nibble.kernels.attention.mla import launcher, tiles
from nibble.kernels.reference import mla as twin
from nibble.kernels.runtime.launch import KNOWN_GLUON, dry_run
from nibble.kernels.specs import MLA, Rotary
from tests.kernels.attention.test_attention import FN, FNUZ, Layer, make_step, slow_to_interpret
from tests.support import DEVICE, HALF_DTYPES, ON_GPU, WORKSPACE, distance

LIMITS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Sizes:
    heads: int
    rank: int
    nope: int
    rope: int
    value: int
    rotary: bool = True
    interleaved: bool = False
    page: int = 16
    dtype: torch.dtype = HALF_DTYPES[0]
    fp8: torch.dtype | None = None


KIMI = Sizes(8, 512, 128, 64, 128, interleaved=True)
SMALL = Sizes(2, 32, 16, 8, 16, interleaved=True)
SIZES = {
    "small": SMALL,
    "odd": Sizes(3, 40, 12, 6, 20, page=4, dtype=torch.float32),
    "fp8": replace(SMALL, fp8=FN, rotary=False),
}
if ON_GPU:
    SIZES |= {
        "kimi": KIMI,
        "kimi-fp8": replace(KIMI, fp8=FNUZ, page=1),
        "kimi-float16": replace(KIMI, heads=11, dtype=torch.float16, page=256),
        "deepseek": replace(KIMI, heads=128),
        "glm": Sizes(20, 512, 192, 64, 256),
    }
BOTH = pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "twin"])


class Case:
    """A step of sequences that are (cached, new) tokens. Slots that must not be read hold NaN."""

    def __init__(self, sizes, sequences, padding=0, decode_only=False):
        self.sizes, self.sequences = sizes, sequences
        width, dtype = sizes.rank + sizes.rope, sizes.dtype
        layer = Layer(0, 1, width, 0, latent=True, page=sizes.page, dtype=dtype, fp8=sizes.fp8)
        projected, self.cache, self.metadata = make_step(layer, sequences, padding, decode_only)
        self.kv = 3 * projected[:, 0]
        head = sizes.nope + sizes.rope
        wider = torch.randn(len(projected), sizes.heads + 8, head).to(DEVICE, dtype)
        wider[len(projected) - padding :] = torch.nan
        self.q = wider[:, : sizes.heads]
        angles = 6 * torch.rand(max(map(sum, sequences)), sizes.rope // 2, device=DEVICE)
        rotary = Rotary(torch.stack([angles.cos(), angles.sin()], 1), sizes.interleaved)
        kv_up = torch.randn(sizes.heads, sizes.nope + sizes.value, sizes.rank) / sizes.rank**0.5
        self.spec = MLA(
            scale=1.5 * head**-0.5,
            kv_up=kv_up.to(DEVICE, dtype),
            nope_dim=sizes.nope,
            kv_norm=(1 + 0.3 * torch.randn(sizes.rank)).to(DEVICE, dtype),
            norm_eps=0.5,
            rotary=rotary if sizes.rotary else None,
            cache_scales=torch.full((2, 1), 0.07, device=DEVICE) if sizes.fp8 else None,
        )

    def run(self, kernels=True, **keywords):
        arguments = self.q, self.kv, self.cache, self.metadata, self.spec
        if kernels:
            return launcher.attend_latent(*arguments, WORKSPACE, **keywords)
        return twin.attend_latent(*arguments)

    def rotated(self, x, positions):
        if not self.sizes.rotary:
            return x
        pair, x = torch.arange(self.sizes.rope // 2), x.clone()
        a, b = (2 * pair, 2 * pair + 1) if self.sizes.interleaved else (pair, pair + len(pair))
        rotation = torch.complex(*self.spec.rotary.table[positions, :, None].double().unbind(1))
        result = torch.complex(x[..., a], x[..., b]) * rotation
        x[..., a], x[..., b] = result.real, result.imag
        return x

    def check(self, out):
        """The cache must hold the new latents, and `out` be expanded attention to the cache."""
        sizes, spec, metadata = self.sizes, self.spec, self.metadata
        cache = self.cache.cpu().float().to(DEVICE)[:, 0, 0].double()
        cache *= {None: 1, FN: 0.07, FNUZ: 0.14}[sizes.fp8]
        assert out.dtype == sizes.dtype
        assert int(cache[..., 0].isfinite().sum()) == sum(map(sum, self.sequences))
        starts = metadata.query_start_loc.tolist()
        for seq, (cached, new) in enumerate(self.sequences):
            own, keys = slice(starts[seq], starts[seq + 1]), torch.arange(cached + new).to(DEVICE)
            pages = metadata.page_table[metadata.rows[seq], keys // sizes.page]
            stored = cache[pages, keys % sizes.page]
            latent, k_pe = self.kv[own].double().tensor_split([sizes.rank], 1)
            latent = F.rms_norm(latent, [sizes.rank], spec.kv_norm.double(), spec.norm_eps)
            written = torch.cat([latent, self.rotated(k_pe[:, None], keys[cached:])[:, 0]], 1)
            assert distance(stored[cached:], written) < (0.04 if sizes.fp8 else LIMITS[out.dtype])
            q_nope, q_pe = self.q[own].double().tensor_split([sizes.nope], 2)
            q_pe, heads = self.rotated(q_pe, keys[cached:]), []
            for head, kv_up in enumerate(spec.kv_up.double()):
                k_nope, values = (stored[:, : sizes.rank] @ kv_up.T).tensor_split([sizes.nope], 1)
                scores = q_nope[:, head] @ k_nope.T + q_pe[:, head] @ stored[:, sizes.rank :].T
                scores.masked_fill_(keys > keys[cached:, None], -torch.inf)
                heads.append((scores * spec.scale).softmax(1) @ values)
            # Every token is compared by itself, so that one wrong row of a long prompt shows.
            expected = torch.cat(heads, 1)
            errors = (out[own] - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < 2 * LIMITS[out.dtype], (seq, int(errors.argmax()))
        assert not out[starts[-1] :].any()
        assert not WORKSPACE.counters.any()


@pytest.fixture
def limits(monkeypatch):
    """Changes the plan's limits, so that small steps have several chunks and splits."""

    def change(**changes):
        def choose(*arguments):
            return replace(tiles.choose_tiles(*arguments), **changes)

        monkeypatch.setattr(launcher, "choose_tiles", choose)

    return change


@BOTH
@pytest.mark.parametrize("name", SIZES)
def test_a_decoding_step_follows_the_definition(name, kernels):
    case = Case(SIZES[name], [(0, 1), (31, 1), (64, 1), (300, 1)], padding=1, decode_only=True)
    case.check(case.run(kernels))


@BOTH
@pytest.mark.parametrize("name", ["odd", *slow_to_interpret(*sorted(set(SIZES) - {"odd"}))])
def test_a_step_with_both_forms_follows_the_definition(name, kernels):
    case = Case(SIZES[name], [(40, 1), (0, 9), (70, 65), (62, 11), (0, 1)], padding=2)
    case.check(case.run(kernels))


@pytest.mark.parametrize("name", slow_to_interpret(*SIZES if ON_GPU else ["small"]))
@pytest.mark.parametrize("sm90_prefill", [True, False] if ON_GPU else [False])
def test_expansion_continues_over_chunks_and_splits(name, sm90_prefill, limits):
    limits(chunk_tiles=2, min_split_tiles=1, min_expanded_len=16, work_tiles_per_sm=5)
    case = Case(SIZES[name], [(0, 20), (5, 1), (200, 190), (250, 17)], padding=3)
    case.check(case.run(sm90_prefill=sm90_prefill))


@pytest.mark.parametrize("name", slow_to_interpret("odd"))
def test_sequences_that_do_not_fit_the_chunks_are_absorbed(name, limits):
    limits(chunk_tiles=1, min_expanded_len=4)
    case = Case(SIZES[name], [(129, 4)] * 4)  # There are 6 chunks for their 8 tiles.
    case.check(case.run())


@pytest.mark.parametrize("name", slow_to_interpret("kimi" if ON_GPU else "small"))
def test_many_splits_and_many_tokens_are_merged(name, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(launcher, "num_sms", lambda device: 24)
    long = [(30000, 1), (9000, 3)] if ON_GPU else [(500, 1), (100, 3)]
    case = Case(SIZES[name], [*[(2, 5)] * 3, *long, (0, 2)])
    case.check(case.run())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_sequence_that_has_gone_wrong_spoils_no_other():
    case = Case(SMALL, [(20, 1), (30, 1), (5, 1)], decode_only=True)
    expected = case.run()
    case.kv[1] = torch.nan
    out = case.run()
    assert out[1].isnan().all()
    assert torch.equal(out[::2], expected[::2])


@BOTH
def test_a_rank_without_heads_gives_empty_rows(kernels):
    assert Case(replace(SMALL, heads=0), [(2, 3)]).run(kernels).shape == (3, 0)


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [(KIMI, None), (SMALL, "(16, 8, 16)"), (replace(KIMI, dtype=torch.float32), "float32")],
)
def test_hopper_launches_the_gluon_prefill_unless_there_is_a_reason(sizes, reason, monkeypatch):
    case = Case(sizes, [(0, 64)])
    reasons = launcher.sm90_prefill_unsupported(case.spec, case.q.shape[2], sizes.dtype)
    assert [reason in clause for clause in reasons] == ([True] if reason else [])
    monkeypatch.setattr(launcher, "nvidia_arch", lambda device: 90)
    for allowed in (True, False):
        modules = set()
        with dry_run(lambda kernel, *_, seen=modules: seen.add(kernel.fn.__module__)):
            case.run(sm90_prefill=allowed)
        launched = any("sm90" in module for module in modules)
        assert launched == (allowed and KNOWN_GLUON and not reason)


@pytest.mark.gpu
def test_a_graph_follows_new_lengths_and_repeats_itself_exactly(limits):
    limits(chunk_tiles=32)
    steps = [[(9000, 1), (10, 700), (700, 3)], [(3, 300), (8601, 400), (4000, 4)]]
    captured, later = (Case(KIMI, step, padding=2) for step in steps)
    later.spec = captured.spec
    captured.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = captured.run()
    for old, fresh in itertools.chain(
        zip(vars(captured).values(), vars(later).values(), strict=True),
        zip(vars(captured.metadata).values(), vars(later.metadata).values(), strict=True),
    ):
        if torch.is_tensor(old):
            old.copy_(fresh)
    graph.replay()
    first, later.cache = out.clone(), captured.cache
    later.check(first)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, first)
