"""Builds and launches Hopper's persistent W8A8 GEMM, a fast path over `fp8_grouped_gemm`.

cuda/sm90_fp8_gemm.cu describes the kernel. Sizes are its arguments, not constants, so one build
serves every layer of one kind at every batch size.
"""

import functools
from ctypes import Structure, c_ubyte, c_uint, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nibble.kernels.gemm.dequant import sm90_build
from nibble.kernels.gemm.dequant.cuda_build import FormatSpec, build_kernel, constants
from nibble.kernels.gemm.dequant.layout import PackedWeight
from nibble.kernels.gemm.dequant.sm90_params import GemmParams, KernelParams
from nibble.kernels.gemm.dequant.sm90_persistent_gemm import dense_block_m, tensor_map
from nibble.kernels.gemm.fp8.activations import MAX_BLOCK_K, InputLayout, Quantizer
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import cdiv, launch_kernel, num_sms
from nibble.kernels.runtime.workspace import NUM_COUNTERS, Workspace
from nibble.kernels.specs import Activation
from nibble.kernels.weight import QuantWeight

NAME = "sm90_fp8_gemm"
M_UNIT, MAX_BLOCK_M = 16, 112  # There is an MMA for each multiple of M_UNIT tokens.
GROUP_M = 16
STAGES_OFFSET = 23 << 10  # where the pipeline's stages begin in shared memory


class Fp8Params(Structure):
    """The kernel's argument. cuda/quantize_epilogue.cuh explains each field."""

    _fields_ = (
        ("base", KernelParams),
        ("out_scales", c_void_p),
        ("out_stride", c_uint),
        ("_padding", c_ubyte * 52),
    )


@dataclass(frozen=True)
class Variant:
    """What one build of the kernel is compiled for."""

    spec: FormatSpec  # Its `scale_words` are for the 128 columns of a stage.
    blocks: int  # of K in a stage, each with its own scales
    bf16_scales: bool
    out_block: int = 0  # the outputs that share a scale, or 0 if the output is not quantized

    @classmethod
    def of(cls, weight: PackedWeight, x_layout: InputLayout, dtype: torch.dtype) -> "Variant":
        """The variant for a GEMM without an activation."""
        blocks, layout = MAX_BLOCK_K // x_layout.block_k, weight.layout
        words = 0 if weight.scales is None else 4 * weight.scales.itemsize * blocks
        spec = FormatSpec(layout.format, words, False, layout.has_bias, "none", dtype)
        return cls(spec, blocks, layout.scale_dtype == "bfloat16")

    @property
    def x_offset(self) -> int:
        """Where the activations begin in a stage: after the weights and all scales, aligned."""
        before = sm90_build.BLOCK_N * MAX_BLOCK_K + 64 * self.spec.scale_words + 512 * self.blocks
        return cdiv(before, 1024) * 1024


def unsupported(weight: QuantWeight, dtype: torch.dtype) -> list[tuple[str, str]]:
    """Why the kernel cannot take a weight that `fp8` takes: a cause and a clause for each."""
    reasons = []
    if dtype.itemsize != 2:
        reasons.append(("user", "--dtype is float32"))
    if weight.n % 8:  # It stores 16 bytes at a time.
        reasons.append(("shape", f"N={weight.n} is not a multiple of 8"))
    if weight.codes.dim() == 3 and len(weight.codes) > sm90_build.MAX_EXPERTS:
        clause = (
            f"a rank has {len(weight.codes)} experts, and the limit is {sm90_build.MAX_EXPERTS}"
        )
        reasons.append(("shape", clause))
    return reasons


def launch(
    x: Tensor,
    x_layout: InputLayout,
    weight: PackedWeight,
    workspace: Workspace,
    dtype: torch.dtype,
    activation: Activation | None = None,
    routes: Routes | None = None,
    quantizer: Quantizer | None = None,
    fused_down: PackedWeight | None = None,
) -> Tensor:
    """Compute what `grouped_gemm.launch` does. The routes must be sorted before x is made.

    With `fused_down`, the same launch multiplies that quantized result by the down projection,
    which must have the same `Variant.of` as `weight`.
    """
    variant = Variant.of(weight, x_layout, dtype)
    if activation:
        spec = replace(variant.spec, activation=activation.name)
        variant = replace(
            variant, spec=spec, out_block=quantizer.layout.block_k if quantizer else 0
        )
    num_tokens, top_k = (len(x), 1) if routes is None else routes.topk_ids.shape
    num_routes, sms = num_tokens * top_k, num_sms(x.device)
    dense_rows = weight.layout.num_strips * 16 if routes is None else None

    params = Fp8Params()
    base = params.base
    base.num_tokens, base.num_routes, base.num_experts = num_tokens, num_routes, len(weight.codes)
    base.block_m, base.num_stages, shared_bytes = _pipeline_sizes(
        variant.x_offset, num_tokens, dense_rows, sms
    )
    base.counters = workspace.counters.data_ptr()
    base.swiglu_limit = activation.limit if activation else 0.0
    if routes is not None:
        base.sorted_routes = _address(routes.sorted_routes)
        base.expert_counts = _address(routes.expert_counts)
    # `first_out` stays referenced until the launch, so that the last output cannot take its memory.
    if quantizer:
        out = first_out = quantizer.empty(num_routes, x.device)
        params.out_scales, params.out_stride = _address(quantizer.static_scales), out.stride(0)
    else:
        out = first_out = x.new_empty(num_routes, weight.layout.n, dtype=dtype)
    base.gemms[0] = _gemm_params(weight, variant, x, first_out)
    if fused_down is not None:
        out = x.new_empty(num_routes, fused_down.layout.n, dtype=dtype)
        base.fused, base.gemms[1] = True, _gemm_params(fused_down, variant, first_out, out)
    launch_kernel(kernel_for(variant), (sms,), params, shared_bytes, x.device)
    return out


@functools.cache
def kernel_for(variant: Variant) -> nvrtc.CudaKernel:
    """The variant's kernel, which is compiled when it is first needed."""
    widths = range(M_UNIT, MAX_BLOCK_M + 1, M_UNIT)
    generated = {
        "config.cuh": constants(
            M_UNIT=M_UNIT,
            STRIPS_PER_WARP=2,
            MAX_BLOCK_M=MAX_BLOCK_M,
            MAX_STAGES=sm90_build.MAX_STAGES,
            MAX_EXPERTS=sm90_build.MAX_EXPERTS,
            MAX_UNSORTED=1,
            NUM_COUNTERS=NUM_COUNTERS,
            STAGES_OFFSET=STAGES_OFFSET,
            X_OFFSET=variant.x_offset,
            BLOCKS=variant.blocks,
            BF16_SCALES=int(variant.bf16_scales),
            OUT_BLOCK=variant.out_block,
        ),
        "wgmma.cuh": "\n".join(_wgmma(n, adds) for n in widths for adds in (False, True)),
        "check_params.cuh": nvrtc.layout_assertions(GemmParams, KernelParams),
        "check_fp8_params.cuh": nvrtc.layout_assertions(Fp8Params),
    }
    return build_kernel(NAME, variant.spec, 384, generated, Path(__file__).with_name("cuda"))


_weight_params: WeakKeyDictionary[PackedWeight, GemmParams] = WeakKeyDictionary()


def _gemm_params(weight: PackedWeight, variant: Variant, x: Tensor, out: Tensor) -> GemmParams:
    """One GEMM's part of the argument. What depends on the weight alone is made once."""
    if (params := _weight_params.get(weight)) is None:
        layout = weight.layout
        params = _weight_params[weight] = GemmParams(
            codes=tensor_map(weight.codes, 256),
            scales=tensor_map(weight.scales, variant.spec.scale_words),
            alpha=weight.alpha.data_ptr(),
            bias=_address(weight.bias),
            n=layout.n,
            k_tiles=cdiv(layout.k, MAX_BLOCK_K),
            num_strips=layout.num_strips,
            alpha_period=layout.alpha_period,
            group_shift=max(layout.group_size // MAX_BLOCK_K, 1).bit_length() - 1,
            group_m=GROUP_M,
            k_splits=1,
        )
    params = GemmParams.from_buffer_copy(params)
    params.x, params.x_stride, params.out = x.data_ptr(), x.stride(0), out.data_ptr()
    params.route_to_row = cdiv(1 << 31, max(len(out), 1) // max(len(x), 1))
    return params


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(4096)
def _pipeline_sizes(
    x_offset: int, num_tokens: int, dense_rows: int | None, sms: int
) -> tuple[int, int, int]:
    """A batch's block_m, number of stages and bytes of shared memory."""
    block_m = min(cdiv(max(num_tokens, 1), M_UNIT) * M_UNIT, MAX_BLOCK_M)
    if dense_rows is not None and num_tokens:
        block_m = dense_block_m(num_tokens, block_m, M_UNIT, dense_rows, sms)
    stage_bytes = x_offset + MAX_BLOCK_K * block_m
    num_stages = (nvrtc.MAX_SHARED_BYTES - STAGES_OFFSET) // stage_bytes
    return block_m, num_stages, STAGES_OFFSET + num_stages * stage_bytes


def _wgmma(n: int, adds: bool) -> str:
    """Generate the WGMMA wrapper for one N, since the instruction names every register.

    It multiplies a [64, 32], from registers, by b [32, n], and `adds` that to d or overwrites d.
    `b` is the low word of a shared memory descriptor. The high word selects the 128-byte swizzle.
    """
    *acc, a0, a1, a2, a3, b = (f"%{i}" for i in range(n // 2 + 5))
    outputs = ", ".join(f'"{"+" if adds else "="}f"(d[{i}])' for i in range(n // 2))
    return (
        f"__device__ __forceinline__ void {'wgmma' if adds else 'wgmma_overwrite'}"
        f"(float (&d)[{n // 2}], unsigned (&a)[4], unsigned b) {{ asm volatile("
        f'"{{.reg .b64 b; mov.b64 b, {{{b}, 0x40000040}}; '
        f"wgmma.mma_async.sync.aligned.m64n{n}k32.f32.e4m3.e4m3 "
        f'{{{", ".join(acc)}}}, {{{a0}, {a1}, {a2}, {a3}}}, b, {int(adds)}, 1, 1;}}" : {outputs} : '
        '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b)); }'
    )
