"""Builds and launches the kernel in cuda/, a fast path over `grouped_gemm`.

Sizes are arguments, not constants, so two builds serve every layer of a format and activation, at
every count of tokens.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nibble.kernels.gemm.dequant.layout import Form, Packed, power_of_two_groups
from nibble.kernels.gemm.dequant.tiles import PersistentTile
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import launch_kernel, num_sms, nvidia_arch
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation
from nibble.kernels.weight import Format, QuantWeight

BLOCK_N, BLOCK_K = 256, 64
# The most tokens in a tile, for the two builds: a warp's sums must fit its registers.
LOW, TALL = 96, 160
MAX_STAGES, MAX_EXPERTS = 16, 1024
MAX_UNSORTED = 640  # routes: one for each thread of the LOW build
_RING_AT = 22 << 10
_FORMATS = "nvfp4", "mxfp4", "int4", "int8", "fp8"
_ACTIVATIONS = "none", "silu", "clamped_swiglu", "relu2"
_SOURCES = (
    "shared",
    "items",
    "pair",
    "loads",
    "plan",
    "decode",
    "multiply",
    "store",
    "sm90_persistent_gemm",
)
# As in shared.cu
_PRODUCT, _ARGUMENTS = struct.Struct("384s 4Q 2I 7i 60x"), struct.Struct("1024s 5Q 7i f 56x")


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
        if weight.group_size:
            reasons.append(("checkpoint", "the FP8 weights have more than one scale per tensor"))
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


@dataclass(frozen=True)
class Build:
    """What one kernel is compiled for. Words are those of a strip in one step of K."""

    format: str
    scale_words: int
    zeros: bool
    biased: bool
    activation: str
    dtype: torch.dtype
    most: int  # LOW or TALL

    @property
    def code_words(self) -> int:
        return BLOCK_K * Format(self.format).bits // 2

    @property
    def unit(self) -> int:
        """Products come in widths of so many tokens. Each width adds to the time to compile."""
        return 8 if self.most == LOW else 16

    @property
    def tokens_at(self) -> int:
        weight_bytes = 16 * 4 * (self.code_words + self.scale_words + 8 * self.zeros)
        return -(-weight_bytes // 1024) * 1024

    @property
    def kernel(self) -> nvrtc.CudaKernel:
        return _kernel(self)


def build_for(
    form: Form, activation: Activation | None, dtype: torch.dtype, tile: PersistentTile
) -> Build:
    two_words = form.group_size == (16 if Format(form.format).is_fp4 else 32)
    scale_words = 16 if two_words else 8 if form.group_size else 0
    name, most = activation.name if activation else "none", LOW if tile.block_m <= LOW else TALL
    return Build(form.format, scale_words, form.zeros, form.biased, name, dtype, most)


def can_pair(forms: Sequence[Form], dtype: torch.dtype) -> bool:
    """Whether one launch can serve all of the experts' products, if their tiles are the same."""
    builds = {build_for(form, None, dtype, PersistentTile()) for form in forms}
    return len(forms) == 2 and len(builds) == 1 and forms[0].n == forms[1].k


def needs_sorting(ids: Tensor, tile: PersistentTile) -> bool:
    """A pair finds an expert's routes by itself if they are few, and fit one tile.

    They do if the tokens do, as a token picks an expert at most once.
    """
    return ids.numel() > MAX_UNSORTED or not len(ids) <= tile.block_m <= LOW


def launch(
    x: Tensor,
    weights: Sequence[Packed],
    routes: Routes | None,
    tile: PersistentTile,
    workspace: Workspace,
    activation: Activation | None,
    down: bool = False,
) -> Tensor:
    """As `grouped_gemm`. A second weight is the experts' `down`, and multiplies the first's output.

    Its own output is [parts * routes, n], for up to `tile.split_k` equal parts of K.
    """
    form, device = weights[0].form, x.device
    if x.stride(0) % 8 or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    num_tokens, top_k = (len(x), 1) if routes is None else routes.ids.shape
    build, processors = build_for(form, activation, x.dtype, tile), num_sms(device)
    height = -(-max(1, min(tile.block_m, num_tokens, TALL)) // build.unit) * build.unit
    if routes is None:
        height = _dense_height(num_tokens, height, build.unit, form.n, processors)
    stage_bytes = build.tokens_at + 2 * BLOCK_K * height
    fitting = (nvrtc.MAX_SHARED_BYTES - _RING_AT) // stage_bytes
    stages = max(2, min(tile.num_stages, MAX_STAGES, fitting))

    num_routes, products = num_tokens * top_k, []
    tensors = [x]  # all stay alive until the launch, so that none shares another's memory
    for weight, most_parts in zip(weights, (1, max(tile.split_k, 1)), strict=False):
        steps = weight.form.k // BLOCK_K
        parts = next(n for n in range(min(most_parts, steps), 0, -1) if steps % n == 0)
        tensors.append(x.new_empty(parts * num_routes, weight.form.n))
        products.append(_product(tensors[-2], tensors[-1], weight, build, tile.group_m, parts))
    lists: list[Tensor | None] = [None] * 4
    if routes is not None and routes.order is not None:
        lists[:2] = routes.order, routes.counts
    elif routes is not None:
        assert activation and not needs_sorting(routes.ids, tile), "these routes must be sorted"
        lists[2:] = routes.ids, routes.index
    argument = _ARGUMENTS.pack(
        b"".join(products),
        *map(_address, (*lists, workspace.counters)),
        *(len(weights) == 2, num_tokens, num_routes, len(weights[0].codes)),
        *(down or routes is None, height, stages),
        activation.limit if activation else 0.0,
    )
    launch_kernel(build.kernel, (processors,), argument, _RING_AT + stages * stage_bytes, device)
    return tensors[-1]


def _product(x: Tensor, out: Tensor, weight: Packed, build: Build, band: int, parts: int) -> bytes:
    form, routes_per_row = weight.form, max(len(out) // parts, 1) // max(len(x), 1)
    boxes = (weight.codes, build.code_words), (weight.scales, build.scale_words), (weight.zeros, 8)
    return _PRODUCT.pack(
        b"".join(_strips(tensor, words) for tensor, words in boxes if tensor is not None),
        *map(_address, (x, out, weight.outer, weight.bias)),
        *(-(-(1 << 31) // routes_per_row), x.stride(0) * 2),
        *(form.n, form.k // BLOCK_K // parts, form.strips, form.outer_period),
        max(form.group_size // BLOCK_K, 1).bit_length() - 1,
        *(min(max(band, 1), 1024), parts),
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(4096)
def _dense_height(num_tokens: int, most: int, unit: int, n: int, processors: int) -> int:
    """A lower tile is better where it saves a last round that would leave processors idle."""

    def cost(height: int) -> int:
        tiles = -(-num_tokens // height)
        rounds = -(-tiles * -(-n // BLOCK_N) // processors)
        return rounds * (max(-(-num_tokens // tiles), 32) + 24)  # decoding costs as 24 tokens do

    return min(range(most, 0, -unit), key=cost)


def _strips(tensor: Tensor, box_words: int) -> bytes:
    strips = tensor.shape[0] * tensor.shape[1]
    return nvrtc.tensor_map(tensor.data_ptr(), strips, tensor.nbytes // strips // 4, 16, box_words)


@functools.cache
def _kernel(build: Build) -> nvrtc.CudaKernel:
    strips = 1 if build.most == LOW else 2
    element = "bf16" if build.dtype == torch.bfloat16 else "f16"
    constants = {
        "FORMAT": build.format.upper(),
        "ACTIVATION": build.activation.upper(),
        "SCALE_WORDS": build.scale_words,
        "ZEROS": int(build.zeros),
        "BIASED": int(build.biased),
        "BFLOAT": int(element == "bf16"),
        "UNIT": build.unit,
        "STRIPS": strips,
        "MAX_HEIGHT": build.most,
        "MAX_STAGES": MAX_STAGES,
        "MAX_EXPERTS": MAX_EXPERTS,
        "MAX_UNSORTED": MAX_UNSORTED,
        "RING_AT": _RING_AT,
        "TOKENS_AT": build.tokens_at,
    }
    files = [Path(__file__).with_name("cuda") / f"{name}.cu" for name in _SOURCES]
    lines = [
        f"enum {{ {', '.join(map(str.upper, _FORMATS + _ACTIVATIONS))} }};",
        f'#define FLOAT "{element}"',
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        *(_wgmma(n, element) for n in range(build.unit, build.most + 1, build.unit)),
        *(f'#line 1 "{file.name}"\n{file.read_text()}' for file in files),
    ]
    return nvrtc.CudaKernel("sm90_persistent_gemm", "\n".join(lines), threads=128 + 512 // strips)


def _wgmma(n: int, element: str) -> str:
    """d += a [64, 16], from registers, times b [16, n]. The instruction names every register.

    `b` is the low word of a descriptor. The high word says: rows of 128 bytes, swizzled in eights.
    """
    *sums, a0, a1, a2, a3, b = (f"%{i}" for i in range(n // 2 + 5))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n // 2))
    return (
        "__device__ __forceinline__ "
        f"void wgmma(float (&d)[{n // 2}], unsigned (&a)[4], unsigned b) {{ asm volatile("
        f'"{{.reg .b64 b; mov.b64 b, {{{b}, 0x40000040}}; '
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{element}.{element} "
        f'{{{", ".join(sums)}}}, {{{a0}, {a1}, {a2}, {a3}}}, b, 1, 1, 1, 0;}}" : {outputs} : '
        '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b)); }'
    )
