"""Which kernels a layer launches, what `kernels_for` says of that, and what `disabled` changes."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch

from nibble.kernels.gemm.dequant import layers
from nibble.kernels.gemm.dequant.sm90_persistent_gemm import unsupported
from nibble.kernels.gemm.dequant.tiles import PersistentTile
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import dry_run
from nibble.kernels.specs import FeedForward
from tests.kernels.weights import random_weight
from tests.support import DEVICE, WORKSPACE

BF16, F16 = torch.bfloat16, torch.float16
OPTIONAL = ["sm90_persistent_gemm", "sm90_gemv", "moe_gemv", "dense_gemv"]
ALL = {*OPTIONAL, "grouped_gemm"}


def weight(kind, *shape, dtype=BF16):
    return random_weight(kind, *shape, dtype=dtype, device="meta")


def feed_forward(*experts):
    """With 128 experts it is a layer of Qwen3-30B-A3B, which has tuned tiles."""
    shapes = (768, 2048), (768, 2048), (2048, 768)
    return FeedForward(*(weight("nvfp4", *experts, *shape) for shape in shapes))


def launched(layer, *inputs):
    kernels = []
    with dry_run(lambda kernel, *_: kernels.append(kernel)):
        layer(*inputs)
    return {k.name if isinstance(k, nvrtc.CudaKernel) else k.fn.__name__ for k in kernels} & ALL


def test_a_layer_launches_the_kernels_that_it_names_and_never_a_disabled_one(as_on_an_h100):
    mixed = [weight("plain", 32, 2048), weight("nvfp4", 5120, 2048), weight("plain", 7, 2048)]
    dense, stacked = feed_forward(), feed_forward(128)
    for disabled in map(frozenset, [[], *itertools.combinations(OPTIONAL, 1), OPTIONAL]):
        linear = layers.Linear(mixed, [None] * 3, BF16, WORKSPACE, disabled=disabled)
        mlp = layers.MLP(dense, BF16, WORKSPACE, disabled=disabled)
        experts = layers.Experts(stacked, range(128), 128, BF16, WORKSPACE, disabled=disabled)
        seen = set()
        for tokens in (1, 4, 8, 9, 33, 4096):
            x = torch.empty(tokens, 2048, dtype=BF16, device="meta")
            routes = (x.new_empty(tokens, 8, dtype=t) for t in (torch.int32, torch.float32))
            for layer, inputs, top_k in (linear, [x], 1), (mlp, [x], 1), (experts, [x, *routes], 8):
                assert launched(layer, *inputs) == layer.kernels_for(tokens, top_k)
                seen |= layer.kernels_for(tokens, top_k)
        assert seen == ALL - disabled


def test_a_large_unquantized_batch_launches_no_kernel_of_ours():
    linear = layers.Linear([weight("plain", 256, 64)], [None], BF16, WORKSPACE)
    assert linear.kernels_for(32) == {"grouped_gemm"}
    assert linear.kernels_for(33) == frozenset()


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "cause", "clause"),
    [
        ("nvfp4", (5120, 2048), BF16, None, None),
        ("int8-channel", (5120, 2048), BF16, None, None),
        ("fp8-tensor", (5120, 2048), F16, None, None),
        ("plain", (5120, 2048), BF16, "checkpoint", "unquantized"),
        ("fp8-block", (5120, 2048), BF16, "checkpoint", "more than one scale"),
        ("int4-act-order", (5120, 2048), BF16, "checkpoint", "act-order"),
        ("mxfp4", (5120, 2048), F16, "user", "--dtype is float16, and these weights need bfloat16"),
        ("int4", (5120, 2048), F16, "user", "need bfloat16"),
        ("fp8-tensor", (5120, 2048), torch.float32, "user", "need bfloat16 or float16"),
        ("nvfp4", (5120, 720), BF16, "shape", "K=720"),
        ("nvfp4", (5124, 2048), BF16, "shape", "N=5124"),
    ],
)
def test_the_persistent_gemm_runs_unless_it_gives_a_reason(
    kind, shape, dtype, cause, clause, as_on_an_h100
):
    matrix = weight(kind, *shape)
    reasons = unsupported(matrix, dtype)
    assert [found for found, _ in reasons] == ([cause] if cause else [])
    assert all(clause in found for _, found in reasons)
    kernels = layers.Linear([matrix], [None], dtype, WORKSPACE).kernels_for(4096)
    assert ("sm90_persistent_gemm" in kernels) == (not reasons)


def test_every_reason_against_the_persistent_gemm_is_given():
    odd = weight("int4-group-48", 1025, 8, 192)
    assert unsupported(odd, BF16) == [
        ("checkpoint", "the group size, 48, is not a multiple of 32"),
        ("checkpoint", "the scales are not 16-bit floats"),
        ("shape", "a rank has 1025 experts, and the limit is 1024"),
    ]
    assert not unsupported(replace(weight("int4", 1024, 8, 192), group_size=96), BF16)


def test_a_copied_layer_launches_on_its_own_weights(as_on_an_h100, monkeypatch):
    """The tuner copies layers, and the launcher keeps their addresses between calls."""
    monkeypatch.setattr(nvrtc, "tensor_map", lambda pointer, *_: nvrtc.TensorMap((pointer,)))
    gemm = layers.Gemm([random_weight("nvfp4", 16, 64)], [None], BF16, WORKSPACE)
    gemm.forced_tile = PersistentTile()

    def codes_address(gemm):
        launches = []
        with dry_run(lambda kernel, grid, args, kwargs: launches.append(args[0])):
            gemm(torch.empty(3, 64, dtype=BF16, device=DEVICE))
        return launches[0].gemms[0].codes.opaque[0]

    assert codes_address(gemm) == gemm.weight.codes.data_ptr()
    copied = copy.deepcopy(gemm)
    assert codes_address(copied) == copied.weight.codes.data_ptr() != codes_address(gemm)
