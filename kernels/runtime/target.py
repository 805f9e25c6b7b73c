"""The *target*: the card whose kernels, layouts and tile rules run.

It is the GPU in the machine, unless --kernel-target lets a Hopper GPU stand in for another card.
Whatever a kernel needs in order to be correct on the real GPU follows `hardware` instead.
"""

import functools
from dataclasses import dataclass, replace

import torch

from nibble.configs import gpus
from nibble.configs.gpus import GpuArch, Vendor

HOPPER = "sm_90"

_stand_in_for: str | None = None


@dataclass(frozen=True)
class Target:
    """The profile of a card, from which the rules derive their tiles."""

    arch: GpuArch
    num_sms: int  # streaming multiprocessors, or compute units on AMD
    gb_per_s: int  # the memory's nominal bandwidth

    @classmethod
    def of(cls, card: str) -> "Target":
        """The profile of one of `gpus.CARDS`."""
        gpu = gpus.card(card)
        return cls(gpu.arch, gpu.num_sms, gpu.gb_per_s)

    @functools.cached_property
    def nvidia_arch(self) -> int:
        """The compute capability, such as 90 for Hopper. It is 0 on any but NVIDIA's cards."""
        return int(self.arch.name[3:]) if self.arch.vendor is Vendor.NVIDIA else 0

    @property
    def shared_bytes(self) -> int:
        return self.arch.shared_kib * 1024

    @property
    def has_async_mma(self) -> bool:
        """Whether its MMA is WGMMA or tcgen05, rather than mma.sync or AMD's MFMA."""
        return self.arch.name == HOPPER or self.arch.tensor_memory

    @property
    def unsorted_routes_per_expert(self) -> float:
        """Up to this mean, a few tokens' routes skip the sort, and each reads its own expert.

        On Thor and Spark, reading one expert twice takes longer than the sort's launches.
        """
        return 0.5 if self.gb_per_s >= 500 else 0.125


@functools.cache
def hardware(device: torch.device) -> Target:
    """The profile of the GPU that is really there."""
    if device.type != "cuda":  # Four SMs let the interpreter exercise split-K and split-KV.
        return Target(gpus.architecture("interpreter"), 4, gpus.TYPICAL_GB_PER_S)
    card = torch.cuda.get_device_properties(device)
    name, sms = arch_name(device), card.multi_processor_count
    return Target(gpus.architecture(name), sms, gpus.nominal_bandwidth(name, sms))


@functools.cache
def target(device: torch.device) -> Target:
    """The profile that the rules follow. A stand-in keeps its own processors and bandwidth."""
    real = hardware(device)
    return replace(real, arch=borrowed_arch(_stand_in_for)) if _stand_in_for else real


def stand_in_for(card: str | None) -> None:
    """Give this process the kernels of one of `gpus.CARDS`, or with None its own.

    Call it before any layer is built, since the layout of the weights depends on it.
    """
    global _stand_in_for
    _stand_in_for = card
    target.cache_clear()


def stands_in_for() -> str | None:
    """The card that --kernel-target has named, if any."""
    return _stand_in_for


def borrowed_arch(card: str) -> GpuArch:
    """A card's architecture, less the FP4 tensor cores that a Hopper GPU lacks."""
    return replace(gpus.card(card).arch, block_scaled=())


def arch_name(device: torch.device) -> str:
    """The name of a GPU's real architecture, such as sm_90 or gfx942."""
    card = torch.cuda.get_device_properties(device)
    # AMD's name has features appended, as in gfx942:sramecc+:xnack-
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


def device_name(device: torch.device) -> str:
    """The name under which a GPU's timings are cached. A stand-in's are kept apart from its own."""
    name = torch.cuda.get_device_name(device)
    return f"{name} as {gpus.card(_stand_in_for).arch.name}" if _stand_in_for else name
