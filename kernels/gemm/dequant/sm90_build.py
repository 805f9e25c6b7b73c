"""The compiled variants of `sm90_persistent_gemm`.

Sizes are kernel arguments, not constants, so two variants serve every layer of one format and
activation, at every batch size.
"""

import functools
from dataclasses import dataclass

from nibble.kernels.gemm.dequant.cuda_build import FormatSpec, build_kernel, constants
from nibble.kernels.gemm.dequant.sm90_params import GemmParams, KernelParams
from nibble.kernels.gemm.dequant.tiles import PersistentTile
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.runtime.workspace import NUM_COUNTERS

BLOCK_N = 256
# The two variants' largest tiles of M. A consumer warp's accumulators must fit its registers.
SMALL_M, LARGE_M = 96, 160
MAX_STAGES, MAX_EXPERTS = 16, 1024
MAX_UNSORTED = 640  # routes that the kernel can sort: one for each thread of the SMALL_M variant
STAGES_OFFSET = 22 << 10  # where the pipeline's stages begin in shared memory


@dataclass(frozen=True)
class Variant:
    """What one build of the kernel is compiled for."""

    spec: FormatSpec
    max_block_m: int  # SMALL_M or LARGE_M

    @property
    def m_unit(self) -> int:
        """The step, in tokens, between the compiled MMA widths. Each width adds compile time."""
        return 8 if self.max_block_m == SMALL_M else 16

    @property
    def x_offset(self) -> int:
        """Where the activations begin in a stage: after 16 strips, aligned for the swizzle."""
        words = self.spec.code_words + self.spec.scale_words + self.spec.zero_words
        return cdiv(16 * 4 * words, 1024) * 1024


def variant_for(spec: FormatSpec, tile: PersistentTile) -> Variant:
    return Variant(spec, SMALL_M if tile.block_m <= SMALL_M else LARGE_M)


@functools.cache
def kernel_for(variant: Variant) -> nvrtc.CudaKernel:
    """The variant's kernel, which is compiled when it is first needed."""
    strips_per_warp = 1 if variant.max_block_m == SMALL_M else 2
    widths = range(variant.m_unit, variant.max_block_m + 1, variant.m_unit)
    generated = {
        "config.cuh": constants(
            M_UNIT=variant.m_unit,
            STRIPS_PER_WARP=strips_per_warp,
            MAX_BLOCK_M=variant.max_block_m,
            MAX_STAGES=MAX_STAGES,
            MAX_EXPERTS=MAX_EXPERTS,
            MAX_UNSORTED=MAX_UNSORTED,
            NUM_COUNTERS=NUM_COUNTERS,
            STAGES_OFFSET=STAGES_OFFSET,
            X_OFFSET=variant.x_offset,
        ),
        "wgmma.cuh": "\n".join(_wgmma(n, variant.spec.ptx_type) for n in widths),
        "check_params.cuh": nvrtc.layout_assertions(GemmParams, KernelParams),
    }
    threads = 128 + 512 // strips_per_warp
    return build_kernel(PersistentTile.kernel, variant.spec, threads, generated)


def _wgmma(n: int, element: str) -> str:
    """Generate the WGMMA wrapper for one N, since the instruction names every register.

    It computes d += a [64, 16], from registers, times b [16, n]. `b` is the low word of a shared
    memory descriptor. The high word selects the 128-byte swizzle, with 1024 bytes between 8 rows.
    """
    *acc, a0, a1, a2, a3, b = (f"%{i}" for i in range(n // 2 + 5))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n // 2))
    return (
        "__device__ __forceinline__ "
        f"void wgmma(float (&d)[{n // 2}], unsigned (&a)[4], unsigned b) {{ asm volatile("
        f'"{{.reg .b64 b; mov.b64 b, {{{b}, 0x40000040}}; '
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{element}.{element} "
        f'{{{", ".join(acc)}}}, {{{a0}, {a1}, {a2}, {a3}}}, b, 1, 1, 1, 0;}}" : {outputs} : '
        '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b)); }'
    )
