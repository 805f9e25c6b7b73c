"""Launches Hopper's persistent, warp-specialized grouped GEMM, a fast path over `grouped_gemm`.

cuda/sm90_persistent_gemm.cu describes the kernel, and sm90_build.py compiles it.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nibble.kernels.gemm.dequant.cuda_build import BLOCK_K, FormatSpec
from nibble.kernels.gemm.dequant.layout import (
    PackedWeight,
    WeightLayout,
    is_mxfp8,
    power_of_two_groups,
)
from nibble.kernels.gemm.dequant.sm90_build import (
    BLOCK_N,
    LARGE_M,
    MAX_EXPERTS,
    MAX_STAGES,
    MAX_UNSORTED,
    SMALL_M,
    STAGES_OFFSET,
    kernel_for,
    variant_for,
)
from nibble.kernels.gemm.dequant.sm90_params import GemmParams, KernelParams
from nibble.kernels.gemm.dequant.tiles import PersistentTile
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import cdiv, launch_kernel, num_sms, nvidia_arch
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation
from nibble.kernels.weight import Format, QuantWeight


def is_available(device: torch.device) -> bool:
    """Whether the device is a Hopper GPU, and NVRTC is there to build the kernel."""
    return nvidia_arch(device) == 90 and bool(nvrtc.version())


def unsupported(weight: QuantWeight, dtype: torch.dtype) -> list[tuple[str, str]]:
    """Why the kernel cannot multiply activations of `dtype` by this weight, on any hardware.

    Each reason is a cause ("checkpoint", "shape" or "user") and a clause for the log. Only shapes
    and types are read, so the weight may be on the meta device.
    """
    if weight.format is Format.PLAIN:
        return [("checkpoint", "the weights are unquantized")]
    reasons = []
    dtypes = [torch.bfloat16] if weight.format.is_fp4 else [torch.bfloat16, torch.float16]
    if weight.format is Format.FP8:
        if is_mxfp8(weight):
            dtypes = [torch.bfloat16]
        elif weight.group_size:
            clause = "the FP8 weights have more than one scale per tensor, and are not MXFP8"
            reasons.append(("checkpoint", clause))
    elif not weight.format.is_fp4:
        if weight.group_index is not None:
            reasons.append(("checkpoint", "the weights use act-order"))
        elif power_of_two_groups(weight)[0] < 32:
            clause = f"the group size, {weight.group_size}, is not a multiple of 32"
            reasons.append(("checkpoint", clause))
        # Integers are scaled by a 16-bit multiplication, in the activations' type.
        if weight.scales is not None and weight.scales.dtype in dtypes:
            dtypes = [weight.scales.dtype]
        else:
            reasons.append(("checkpoint", "the scales are not 16-bit floats"))
    if dtype not in dtypes:
        clause = f"--dtype is {dtype}, and these weights need {' or '.join(map(str, dtypes))}"
        reasons.append(("user", clause.replace("torch.", "")))
    for name, size, multiple in ("K", weight.k, BLOCK_K), ("N", weight.n, 8):  # 16-byte stores
        if size == 0 or size % multiple:
            reasons.append(("shape", f"{name}={size} is not a positive multiple of {multiple}"))
    if weight.codes.dim() == 3 and len(weight.codes) > MAX_EXPERTS:
        clause = f"a rank has {len(weight.codes)} experts, and the limit is {MAX_EXPERTS}"
        reasons.append(("shape", clause))
    return reasons


def can_fuse(layouts: Sequence[WeightLayout], dtype: torch.dtype) -> bool:
    """Whether the experts' GEMMs are an up and a down projection that one launch can compute."""
    specs = {FormatSpec.of(layout, None, dtype) for layout in layouts}
    return len(layouts) == 2 and len(specs) == 1 and layouts[0].n == layouts[1].k


def needs_sorting(topk_ids: Tensor, tile: PersistentTile) -> bool:
    """Whether a fused launch needs `sort_routes` first.

    The kernel sorts a few routes itself, if each expert's fit one work tile. They do if the tokens
    do, since a token selects an expert at most once.
    """
    return topk_ids.numel() > MAX_UNSORTED or not len(topk_ids) <= tile.block_m <= SMALL_M


def launch(
    x: Tensor,
    weight: PackedWeight,
    tile: PersistentTile,
    workspace: Workspace,
    activation: Activation | None = None,
    routes: Routes | None = None,
    down: bool = False,
    fused_down: PackedWeight | None = None,
) -> Tensor:
    """Compute what `grouped_gemm.launch` does.

    With `fused_down`, the same launch multiplies that result by the experts' down projection. The
    output is then [k_splits * routes, N], for up to `tile.split_k` equal splits of K.
    """
    if x.stride(0) % 8 or x.data_ptr() % 16:  # cp.async copies aligned chunks of 16 bytes.
        x = x.clone(memory_format=torch.contiguous_format)
    plan, device = _plan(weight, fused_down, tile, activation, x.dtype), x.device
    num_rows, n, sms = x.shape[0], weight.layout.n, num_sms(device)
    num_tokens, top_k = (num_rows, 1) if routes is None else routes.topk_ids.shape
    num_routes = num_tokens * top_k

    params = KernelParams.from_buffer_copy(plan.params)
    params.num_tokens, params.num_routes = num_tokens, num_routes
    params.routes_ready, params.counters = down or routes is None, workspace.counters.data_ptr()
    params.block_m, params.num_stages, shared_bytes = _pipeline_sizes(
        tile, plan.m_unit, plan.x_offset, num_tokens, n if routes is None else None, sms
    )
    if routes is not None and routes.sorted_routes is not None:
        params.sorted_routes = routes.sorted_routes.data_ptr()
        params.expert_counts = _address(routes.expert_counts)
    elif routes is not None:
        assert activation and not needs_sorting(routes.topk_ids, tile), "these need sorting"
        params.topk_ids, params.expert_map = routes.topk_ids.data_ptr(), _address(routes.expert_map)

    # `first_out` stays referenced until the launch, so that the last output cannot take its memory.
    out = first_out = x.new_empty(num_routes, n)
    first = params.gemms[0]
    first.x, first.x_stride, first.out = x.data_ptr(), 2 * x.stride(0), first_out.data_ptr()
    first.route_to_row = cdiv(1 << 31, max(num_routes, 1) // max(num_rows, 1))
    if fused_down is not None:
        second = params.gemms[1]
        out = x.new_empty(second.k_splits * num_routes, second.n)
        second.x, second.x_stride, second.out = first_out.data_ptr(), 2 * n, out.data_ptr()
        second.route_to_row = 1 << 31
    launch_kernel(plan.kernel, (sms,), params, shared_bytes, device)
    return out


@dataclass(frozen=True)
class _Plan:
    """What all launches of one weight with one tile have in common."""

    kernel: nvrtc.CudaKernel
    params: KernelParams  # without the fields that depend on the batch
    m_unit: int
    x_offset: int


# Plans hold their weights' addresses. They are kept here, so that a copied layer gets its own.
_plans: WeakKeyDictionary[PackedWeight, dict[Hashable, _Plan]] = WeakKeyDictionary()


def _plan(
    weight: PackedWeight,
    fused_down: PackedWeight | None,
    tile: PersistentTile,
    activation: Activation | None,
    dtype: torch.dtype,
) -> _Plan:
    plans, key = _plans.setdefault(weight, {}), (fused_down, tile, activation, dtype)
    if plan := plans.get(key):
        return plan
    spec = FormatSpec.of(weight.layout, activation, dtype)
    params = KernelParams(
        fused=fused_down is not None,
        num_experts=len(weight.codes),
        swiglu_limit=activation.limit if activation else 0.0,
    )
    params.gemms[0] = _gemm_params(weight, spec, tile, max_k_splits=1)
    if fused_down is not None:
        params.gemms[1] = _gemm_params(fused_down, spec, tile, max(tile.split_k, 1))
    variant = variant_for(spec, tile)
    plans[key] = _Plan(kernel_for(variant), params, variant.m_unit, variant.x_offset)
    return plans[key]


def _gemm_params(
    weight: PackedWeight, spec: FormatSpec, tile: PersistentTile, max_k_splits: int
) -> GemmParams:
    layout, k_tiles = weight.layout, weight.layout.k // BLOCK_K
    k_splits = next(n for n in range(min(max_k_splits, k_tiles), 0, -1) if k_tiles % n == 0)
    return GemmParams(
        codes=tensor_map(weight.codes, spec.code_words),
        scales=tensor_map(weight.scales, spec.scale_words),
        zeros=tensor_map(weight.zeros, spec.zero_words),
        alpha=weight.alpha.data_ptr(),
        bias=_address(weight.bias),
        n=layout.n,
        k_tiles=k_tiles // k_splits,
        num_strips=layout.num_strips,
        alpha_period=layout.alpha_period,
        group_shift=max(layout.group_size // BLOCK_K, 1).bit_length() - 1,
        group_m=min(max(tile.group_m, 1), 1024),
        k_splits=k_splits,
    )


def tensor_map(tensor: Tensor | None, box_words: int) -> nvrtc.TensorMap:
    """Describe a packed tensor to TMA as [strips of all experts, words], in boxes of 16 strips."""
    if tensor is None or tensor.is_meta:  # A meta weight's launch is only compiled.
        return nvrtc.TensorMap()
    strips = tensor.shape[0] * tensor.shape[1]
    return nvrtc.tensor_map(tensor.data_ptr(), strips, tensor.nbytes // strips // 4, 16, box_words)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(4096)
def _pipeline_sizes(
    tile: PersistentTile, unit: int, x_offset: int, num_tokens: int, dense_n: int | None, sms: int
) -> tuple[int, int, int]:
    """A batch's block_m, number of stages and bytes of shared memory. Experts have no `dense_n`."""
    block_m = cdiv(max(1, min(tile.block_m, num_tokens, LARGE_M)), unit) * unit
    if dense_n is not None and num_tokens:
        block_m = dense_block_m(num_tokens, block_m, unit, dense_n, sms)
    stage_bytes = x_offset + 2 * BLOCK_K * block_m
    fitting = (nvrtc.MAX_SHARED_BYTES - STAGES_OFFSET) // stage_bytes
    num_stages = max(2, min(tile.num_stages, MAX_STAGES, fitting))
    return block_m, num_stages, STAGES_OFFSET + num_stages * stage_bytes


def dense_block_m(num_tokens: int, max_block_m: int, unit: int, n: int, sms: int) -> int:
    """Choose block_m against wave quantization: a smaller one may avoid a last, half-empty wave."""

    def cost(block_m: int) -> int:
        m_tiles = cdiv(num_tokens, block_m)
        waves = cdiv(m_tiles * cdiv(n, BLOCK_N), sms)
        return waves * (max(cdiv(num_tokens, m_tiles), 32) + 24)  # Unpacking costs as 24 tokens do.

    return min(range(max_block_m, 0, -unit), key=cost)
