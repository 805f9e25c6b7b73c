"""Every kernel that selection can pick, with its objections, its tolerance and its fallback.

    aiter -> native -> fp8 -> dequant -> reference     linear layers, MLPs and experts
    paged_attention -> reference                       and likewise for each other operation

A kernel's fast paths serve some batch sizes or some cards, on the same weights in memory. Their
fallback is the kernel that they belong to.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nibble.configs.gpus import Vendor
from nibble.kernels.dispatch import objections
from nibble.kernels.dispatch.machine import AITER_SWITCHES, Machine
from nibble.kernels.dispatch.problem import Layer, Options, Reason
from nibble.kernels.gemm import aiter
from nibble.kernels.gemm.dequant import layers as dequant_layers
from nibble.kernels.gemm.fp8 import layers as fp8_layers
from nibble.kernels.gemm.native import layers as native_layers
from nibble.kernels.weight import Format


@dataclass(frozen=True, eq=False)
class Kernel:
    """One implementation of an operation. For all but GEMMs, its functions get no layer."""

    name: str  # As the log and --disable-kernels spell it.
    fallback: "Kernel | None" = None  # The next one to try. Only the reference has none.
    fast_paths: tuple["Kernel", ...] = ()
    objections: Callable[[Any, Machine, Options], Iterable[Reason]] = lambda *_: ()
    # Whether it is a candidate at all. If not, nobody needs to be told why it does not run.
    applies: Callable[[Any, Machine, Options], bool] = lambda *_: True
    library: str = "Triton"
    off_switch: str | None = None  # The usual way to turn it off, if not --disable-kernels.
    # The self-check's limit, as a relative L2 distance. Correct bfloat16 stays below 0.01.
    tolerance: float = 0.03
    # For a GEMM: the module with its `Linear`, `MLP` and `Experts`.
    layers: ModuleType | None = None
    rounds_activations: bool = False
    # Whether it rounds them only in batches that are larger than its layers' `unrounded_tokens`.
    skips_small_batches: bool = False

    def chain(self) -> list["Kernel"]:
        """This kernel and its fallbacks, in order."""
        return [self, *self.fallback.chain()] if self.fallback else [self]


def _is_hopper(layer: Layer | None, machine: Machine, options: Options) -> bool:
    return machine.gpu.arch.name == "sm_90"


def _is_quantized(layer: Layer) -> bool:
    return any(scheme.format is not Format.PLAIN for scheme in layer.schemes)


def _has_plain(layer: Layer) -> bool:
    return any(scheme.format is Format.PLAIN for scheme in layer.schemes)


def _fp8_applies(layer: Layer, machine: Machine, options: Options) -> bool:
    """It is mentioned only for FP8 weights, or if it is asked for."""
    has_fp8 = any(scheme.format is Format.FP8 for scheme in layer.schemes)
    return has_fp8 or (layer.routed and options.wanted == "fp8")


def _aiter_applies(layer: Layer, machine: Machine, options: Options) -> bool:
    """Whether AITER is a candidate: for experts, and on NVIDIA cards only if it is asked for."""
    nvidia = machine.gpu.arch.vendor is Vendor.NVIDIA
    return layer.routed and (options.wanted == "aiter" or not nvidia)


REFERENCE = Kernel("reference", library="torch")

SM90_PERSISTENT_GEMM = Kernel(
    "sm90_persistent_gemm",
    objections=objections.against_sm90_gemm,
    applies=lambda layer, *rest: _is_hopper(layer, *rest) and _is_quantized(layer),
    library="NVRTC",
)
SM90_GEMV = Kernel(
    "sm90_gemv", objections=objections.against_sm90_gemv, applies=_is_hopper, library="NVRTC"
)
MOE_GEMV = Kernel("moe_gemv")
DENSE_GEMV = Kernel("dense_gemv", applies=lambda layer, *_: not layer.routed and _has_plain(layer))
DEQUANT = Kernel(
    "dequant",
    REFERENCE,
    (SM90_PERSISTENT_GEMM, SM90_GEMV, MOE_GEMV, DENSE_GEMV),
    objections.against_dequant,
    layers=dequant_layers,
)
# A small difference tips an activation to the next FP8 value, which shows if it is an outlier.
SM90_FP8_GEMM = Kernel(
    "sm90_fp8_gemm",
    objections=objections.against_sm90_fp8_gemm,
    applies=_is_hopper,
    library="NVRTC",
    tolerance=0.06,
)
FP8 = Kernel(
    "fp8",
    DEQUANT,
    (SM90_FP8_GEMM, *DEQUANT.fast_paths),  # Small batches run on `dequant`'s kernels.
    objections.against_fp8,
    _fp8_applies,
    tolerance=0.06,
    layers=fp8_layers,
    rounds_activations=True,
    skips_small_batches=True,
)
# Small differences tip a few 4-bit activations to the next value: about 0.03 at real sizes.
NATIVE = Kernel(
    "native",
    FP8,
    (Kernel("native_small_m", tolerance=0.12),),
    objections.against_native,
    tolerance=0.12,
    layers=native_layers,
    rounds_activations=True,
)
# AITER rounds activations by a rule of its own, or for few tokens not at all: about 0.21.
AITER = Kernel(
    "aiter",
    NATIVE,
    objections=objections.against_aiter,
    applies=_aiter_applies,
    library="AITER",
    off_switch=f"{AITER_SWITCHES[0]}=0",
    tolerance=0.3,
    layers=aiter,
    rounds_activations=True,
)
GEMMS = AITER.chain()  # The values of --moe-backend, in order of preference.


def _portable(name: str, *fast_paths: Kernel) -> Kernel:
    return Kernel(name, REFERENCE, fast_paths, objections.against_triton)


SM90_PREFILL_ATTENTION = Kernel(
    "sm90_prefill_attention", objections=objections.against_gluon, applies=_is_hopper
)
SM90_DECODE_ATTENTION = Kernel(
    "sm90_decode_attention",
    objections=objections.against_nvrtc,
    applies=_is_hopper,
    library="NVRTC",
)
ATTENTION = _portable("paged_attention", SM90_PREFILL_ATTENTION, SM90_DECODE_ATTENTION)
CACHE_ENTRIES = _portable("cache_entries")
INDEXER = _portable("indexer")
SPARSE_ATTENTION = _portable("sparse_attention")
RESIDUAL_STREAMS = _portable("residual_streams")
HOST_TABLE = _portable("host_table")
CONVOLUTION = _portable("causal_conv1d")
MAMBA = _portable("mamba")
DELTA_RULE = _portable("delta_rule")
GATED_NORM = _portable("gated_norm")
ROUTER = _portable("router")
FETCH_EXPERTS = _portable("fetch_experts")
FUSED_NORM = Kernel("fused_norm")
RMS_NORM = _portable("rms_norm", FUSED_NORM)
GATES = _portable("gates")
SHARDED_SAMPLING = Kernel("sharded_sampling")  # Without it, the ranks gather all logits.
SAMPLING = _portable("sampling", SHARDED_SAMPLING)
# These serve small batches of a large unquantized head. Without them it is a linear layer as any.
SCREENED_LM_HEAD = Kernel("screened_lm_head")
LM_HEAD = Kernel(
    "lm_head_gemv", Kernel("a linear layer"), (SCREENED_LM_HEAD,), objections.against_triton
)
# The first choice for each operation other than a GEMM, with the operation's name in the log.
OPERATIONS = {
    ATTENTION: "Attention",
    CACHE_ENTRIES: "Caching pooled entries and an indexer's keys",
    INDEXER: "The indexer",
    SPARSE_ATTENTION: "Sparse attention",
    RESIDUAL_STREAMS: "Mixing residual streams",
    HOST_TABLE: "Reading a table in host memory",
    CONVOLUTION: "The causal convolution",
    MAMBA: "Mamba-2",
    DELTA_RULE: "The delta rule",
    GATED_NORM: "The gated norm",
    ROUTER: "Routing",
    FETCH_EXPERTS: "Fetching experts from the host",
    RMS_NORM: "The RMS norm",
    GATES: "Gating",
    SAMPLING: "Sampling",
    LM_HEAD: "The LM head",
}

# The ranks choose this one together, in `engine/worker/startup/all_reduce.py`.
CUSTOM_ALL_REDUCE = Kernel("custom_all_reduce", Kernel("NCCL"), tolerance=0.01)

KERNELS = {
    kernel.name: kernel
    for first in (*GEMMS, *OPERATIONS, CUSTOM_ALL_REDUCE)
    for kernel in (first, *first.fast_paths)
}
