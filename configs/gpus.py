"""GPU profiles: what each architecture can do, and the cards that `--gpu` names."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

_DATA = json.loads(Path(__file__).with_suffix(".json").read_bytes())
CARDS: tuple[str, ...] = tuple(_DATA["cards"])
TYPICAL_GB_PER_S = 3000  # It is assumed for a card of an architecture that is not in the table.


class Vendor(StrEnum):
    """A GPU's maker. torch's device type cannot tell it, since that is `cuda` for AMD too."""

    NVIDIA = "nvidia"
    AMD = "amd"
    NONE = "none"


@dataclass(frozen=True)
class GpuArch:
    """A GPU architecture. One that is not in the table gets these defaults: portable kernels."""

    name: str  # sm_90, gfx950; or cpu, or interpreter for Triton's
    shared_kib: int = 64  # the shared memory that one thread block may use
    tensor_memory: bool = False  # whether its MMA is tcgen05, which accumulates in tensor memory
    fp8: bool = False  # whether it has FP8 tensor cores
    block_scaled: tuple[str, ...] = ()  # the formats of its block-scaled MMA instructions
    since_triton: str = "0"  # the first version of Triton known to emit those instructions
    converts_fp4: bool = False  # whether it has AMD's scaled conversion from FP4 to 16 bits

    @property
    def vendor(self) -> Vendor:
        if self.name.startswith("sm_"):
            return Vendor.NVIDIA
        return Vendor.AMD if self.name.startswith("gfx") else Vendor.NONE

    @property
    def wave_size(self) -> int:
        """The threads of a warp, which AMD calls a wave."""
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def known(self) -> bool:
        return self.name in _DATA["architectures"]


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: GpuArch
    memory_bytes: int = 0
    unified: bool = False  # that memory is shared with the host
    num_sms: int = 0  # These two are nominal, and known only for the cards of the table.
    gb_per_s: int = 0

    def __str__(self) -> str:
        return self.name if self.arch.vendor is Vendor.NONE else f"{self.name} ({self.arch.name})"


@dataclass(frozen=True)
class Image:
    """What a target of the Dockerfile carries."""

    triton: str
    aiter: str | None = None


def architecture(name: str) -> GpuArch:
    entry = _DATA["architectures"].get(name, {})
    return GpuArch(name, **entry | {"block_scaled": tuple(entry.get("block_scaled", ()))})


def card(name: str) -> Gpu:
    """The profile of one of `CARDS`."""
    entry = _DATA["cards"][name]
    memory_bytes = int(entry["gib"] * 2**30)
    arch, speed = architecture(entry["arch"]), (entry.get("sms", 0), entry.get("gb_per_s", 0))
    return Gpu(entry["name"], arch, memory_bytes, "unified" in entry, *speed)


def nominal_bandwidth(arch: str, num_sms: int) -> int:
    """The GB/s of the card that has this architecture and the nearest number of processors."""
    alike = [gpu for gpu in map(card, CARDS) if gpu.arch.name == arch]
    nearest = min(alike, key=lambda gpu: abs(gpu.num_sms - num_sms), default=None)
    return nearest.gb_per_s if nearest else TYPICAL_GB_PER_S


def image(name: str) -> Image:
    """The versions in the image for one of `CARDS`."""
    return Image(**_DATA["images"][_DATA["cards"][name]["image"]])
