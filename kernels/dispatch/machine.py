"""The card and the libraries that kernels are chosen for: those present, or those of a profile."""

import importlib.util
import os
import sys
from dataclasses import dataclass, replace

import psutil
import torch
import triton

from nibble.configs import gpus
from nibble.configs.gpus import Gpu
from nibble.kernels.gemm import aiter
from nibble.kernels.runtime import nvrtc, target

AITER_ARCH = "gfx950"
AITER_SWITCHES = ("VLLM_ROCM_USE_AITER", "VLLM_ROCM_USE_AITER_MOE")


@dataclass(frozen=True)
class Machine:
    """A card, and the versions of the libraries that its kernels are built on."""

    gpu: Gpu
    triton: str
    aiter: str | None = None  # It is None if importing AITER raised an ImportError.
    aiter_error: str | None = None  # AITER is installed, and importing it raised this.
    nvrtc: str | None = None  # It is looked for on Hopper alone, where it builds a GEMM.

    def library(self, name: str) -> str:
        """A `Kernel.library` with its version, for a report."""
        versions = {"AITER": self.aiter, "NVRTC": self.nvrtc, "Triton": self.triton}
        return f"{name} {versions.get(name, torch.__version__)}"


def profile(card: str) -> Machine:
    """Describe one of `gpus.CARDS`, with the libraries of our image for it."""
    image = gpus.image(card)
    gpu = detect_gpu(torch.device("cpu")) if card == "cpu" else gpus.card(card)
    return Machine(
        gpu, image.triton, image.aiter, nvrtc="of torch" if gpu.arch.name == "sm_90" else None
    )


def detect(device: torch.device, import_aiter: bool = True) -> Machine:
    """Describe this machine. Importing AITER may compile its code, so a caller can decline that."""
    machine = Machine(detect_gpu(device), triton.__version__)
    if device.type == "cuda" and (card := target.stands_in_for()):
        return standing_in(machine, card)
    if machine.gpu.arch.name == "sm_90":
        version = ".".join(map(str, nvrtc.version() or ()))
        return replace(machine, nvrtc=version or None)
    if machine.gpu.arch.name != AITER_ARCH:
        return machine
    if not import_aiter:
        found = sys.modules.get("aiter") or importlib.util.find_spec("aiter")
        return replace(machine, aiter="(not loaded)" if found else None)
    try:
        aiter.load()
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "aiter"
        return machine if absent else replace(machine, aiter_error=describe_error(error))
    except Exception as error:
        return replace(machine, aiter=aiter.version(), aiter_error=describe_error(error))
    return replace(machine, aiter=aiter.version())


def standing_in(machine: Machine, card: str) -> Machine:
    """Describe a Hopper machine that runs another card's kernels."""
    name = f"{machine.gpu.name} as {gpus.card(card).name}"
    return Machine(replace(machine.gpu, name=name, arch=target.borrowed_arch(card)), machine.triton)


def detect_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return replace(gpus.card("cpu"), memory_bytes=psutil.virtual_memory().total)
    card, arch = torch.cuda.get_device_properties(device), target.arch_name(device)
    return Gpu(card.name, gpus.architecture(arch), card.total_memory, bool(card.is_integrated))


def aiter_switches() -> tuple[str, ...]:
    """The settings in the environment that turn AITER off, read as vLLM reads them."""
    values = {name: os.environ.get(name, "").strip() for name in AITER_SWITCHES}
    return tuple(f"{k}={v}" for k, v in values.items() if v.lower() not in ("", "1", "true"))


def describe_error(error: BaseException) -> str:
    """Shorten an error to one line. It keeps the end, where Triton's errors have their cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    text = " ".join(lines)
    if len(text) > 300:
        text = f"{text[:150]} ... {text[-150:]}"
    return f"{type(error).__name__}: {text}"
