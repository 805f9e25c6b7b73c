from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibble.engine.distributed.sharding import (
    split,
    split_channels,
    split_experts,
    split_heads,
    to_slice,
)
from nibble.kernels.weight import Format, QuantWeight

sizes = st.integers(1, 17)
alignments = st.sampled_from([1, 2, 8, 16, 32])


def covers_once(ranges, total):
    return list(chain(*ranges)) == list(range(total))


def cut_at(ranges, alignment):
    return all(part.start % alignment == 0 for part in ranges if part)


def random_weight(kind, k):
    codes = torch.randint(256, (3, k // 2), dtype=torch.uint8)
    if kind == "nvfp4":
        scales = torch.rand(3, k // 16).to(torch.float8_e4m3fn)
        return QuantWeight(Format.NVFP4, codes, scales, 16, global_scale=torch.tensor(0.3))
    if kind == "mxfp4":
        scales = torch.randint(120, 130, (3, k // 32), dtype=torch.uint8)
        return QuantWeight(Format.MXFP4, codes, scales, 32)
    groups = -(-k // 128)
    zeros = torch.randint(16, (3, groups), dtype=torch.uint8)
    index = (torch.randperm(k) // 128).int() if kind == "act-order" else None
    return QuantWeight(Format.INT4, codes, torch.rand(3, groups), 128, zeros, group_index=index)


@given(st.integers(0, 3000), sizes, alignments)
def test_a_split_covers_everything_once_and_evenly(total, size, alignment):
    plan = split(total, size, alignment)
    assert len(plan) == size and covers_once(plan, total) and cut_at(plan, alignment)
    assert max(map(len, plan)) == len(plan[0]) < total / size + alignment


@given(st.integers(1, 5000), sizes, alignments, st.sampled_from([0, 1, 16, 32, 48, 128, 10_000]))
def test_channels_are_covered_once_and_need_no_padding(width, size, alignment, group):
    plan = split_channels(width, size, alignment, group)
    assert len(plan) == size and covers_once(plan, width) and cut_at(plan, 32)
    assert max(map(len, plan)) < 1.04 * (width / size + 32)


@given(st.sampled_from(["nvfp4", "mxfp4", "int4", "act-order"]), st.integers(1, 40), sizes)
def test_shards_rebuild_the_weight_exactly(kind, blocks, size):
    weight = random_weight(kind, blocks * (16 if kind == "nvfp4" else 32))
    alignment = weight.group_size if weight.format.is_fp4 else 2
    plan = split_channels(weight.k, size, alignment, weight.group_size)
    shards = [weight.columns(part.start, part.stop).dequantize() for part in plan if part]
    assert torch.equal(torch.cat(shards, dim=1), weight.dequantize())


@given(
    st.integers(1, 9), st.integers(1, 12), st.sampled_from([8, 16, 24, 64, 80]), sizes, alignments
)
def test_each_query_head_is_held_once_and_beside_its_kv_head(kv_heads, group, dim, size, alignment):
    plan = split_heads(kv_heads * group, kv_heads, dim, size, alignment)
    assert len(plan) == size and covers_once((shard.queries for shard in plan), kv_heads * group)
    assert plan[0].queries
    for shard in plan:
        assert set(shard.kv) == {query // group for query in shard.queries}
        assert not shard.queries or to_slice(shard.queries, dim).start % alignment == 0


@given(st.integers(1, 20), st.integers(1, 200), sizes, st.booleans(), alignments)
def test_each_channel_of_each_expert_is_held_once(count, width, size, by_expert, alignment):
    held = torch.zeros(count, width)
    for shard in split_experts(count, width, size, by_expert, alignment):
        held[to_slice(shard.experts), to_slice(shard.channels)] += 1
    assert held.eq(1).all()


@pytest.mark.parametrize(
    ("width", "size", "alignment", "group", "lengths"),
    [
        (768, 2, 16, 16, [384, 384]),
        (768, 8, 16, 16, [96] * 8),
        (768, 4, 8, 128, [192] * 4),  # whole groups would make the largest shard a third larger
        (768, 7, 8, 128, [128] * 6 + [0]),  # finer cuts would repeat scales and gain nothing
        (2880, 4, 32, 32, [736, 736, 704, 704]),
        (2880, 8, 32, 32, [384] * 7 + [192]),
        (2048, 3, 8, 32, [704, 704, 640]),
    ],
)
def test_shards_are_well_aligned_where_that_costs_little(width, size, alignment, group, lengths):
    assert [len(part) for part in split_channels(width, size, alignment, group)] == lengths


@pytest.mark.parametrize("size", range(1, 17))
@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 4), (64, 8), (96, 8)])
def test_no_rank_caches_more_kv_heads_than_it_must(heads, kv_heads, size):
    plan = split_heads(heads, kv_heads, 128, size, 16)
    assert max(len(shard.kv) for shard in plan) == -(-kv_heads // size)
