"""Compiles kernels for a GPU that is not there, through their real launchers.

    def launches():
        rms_norm(torch.empty(4, 2048, device="meta"), torch.empty(2048, device="meta"), 1e-6)

    for kernel in compile_launches(launches, "sm_90"):
        print(kernel, kernel.sass.count("LDG.E.128"))

`compile_launches` works in a subprocess, since the tests' own process runs the interpreter. A
script without TRITON_INTERPRET can use `with compiling("sm_90") as kernels:` in place.
"""

import contextlib
import inspect
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nibble.configs import gpus
from nibble.kernels import launch


@dataclass(frozen=True, repr=False)
class Compiled:
    name: str
    gpu: str
    grid: tuple[int, ...]
    num_warps: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    asm: dict[str, str]  # ttir, ttgir, llir, and ptx or amdgcn
    sass: str  # the machine code; on AMD, the amdgcn text

    @property
    def fits(self):
        return self.shared_bytes <= gpus.architecture(self.gpu).shared_kib * 1024

    def __repr__(self):
        return (
            f"{self.name}{list(self.grid)} on {self.gpu}: {self.num_warps} warps, "
            f"{self.registers} registers, {self.spilled_bytes} B spilled, "
            f"{self.shared_bytes / 1024:.1f} KiB shared"
        )


@contextlib.contextmanager
def compiling(gpu, processors=132):
    """Inside, a launch is specialized and compiled as on `gpu`, and added to the list, unrun."""
    nvidia = gpu.startswith("sm_")
    target = GPUTarget("cuda", int(gpu[3:]), 32) if nvidia else GPUTarget("hip", gpu, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu,  # the key of the JIT's own cache
        get_current_stream=lambda device: 0,
    )
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if callable(grid):
            grid = grid(dict(zip(self.arg_names, args, strict=False)) | kwargs)
        kernels.append(_describe(kernel, gpu, grid))
        return kernel

    answers = {"nvidia_arch": target.arch if nvidia else 0, "num_processors": processors}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        for name, answer in answers.items():
            stack.enter_context(_answering(name, answer))
        yield kernels


@contextlib.contextmanager
def _answering(name, answer):
    """Replaces a function of `launch` in every module that has imported it, or does meanwhile."""

    def swap(old, new):
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("nibble.") and vars(module).get(name) is old:
                setattr(module, name, new)

    real, fake = getattr(launch, name), lambda device: answer
    swap(real, fake)
    try:
        yield
    finally:
        swap(fake, real)


def _describe(kernel, gpu, grid):
    asm = {stage: text for stage, text in kernel.asm.items() if isinstance(text, str)}
    if "amdgcn" in asm:
        usage = sass = asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            tools = triton.knobs.nvidia
            usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name])
            command = [tools.nvdisasm.path, "-c", cubin.name]
            sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage, patterns = usage.decode(), (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    meta = kernel.metadata
    return Compiled(
        kernel.name, gpu, tuple(grid), meta.num_warps, meta.shared, registers, spilled, asm, sass
    )


def compile_launches(function, gpu, *args):
    """The kernels that a module-level `function(*args)` launches, in order, compiled for `gpu`."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        path = os.path.abspath(inspect.getfile(function))
        exchange.write_bytes(pickle.dumps((path, function.__name__, gpu, args)))
        subprocess.run(
            [sys.executable, "-c", "from tests.kernels.offline import _serve; _serve()", exchange],
            cwd=Path(__file__).resolve().parents[2],
            env=environment,
            check=True,
        )
        return pickle.loads(exchange.read_bytes())


def _serve():
    exchange = Path(sys.argv[1])
    path, name, gpu, args = pickle.loads(exchange.read_bytes())
    with compiling(gpu) as kernels:
        runpy.run_path(path)[name](*args)
    exchange.write_bytes(pickle.dumps(kernels))
