"""Compiles kernels for a GPU that is not there, through their real launchers.

    def launches():
        rms_norm(torch.empty(4, 2048, device="meta"), torch.empty(2048, device="meta"), 1e-6)

    for kernel in compile_launches(launches, "sm_90"):
        print(kernel, kernel.sass.count("LDG.E.128"))

`compile_launches` works in a subprocess, since the tests' own process runs the interpreter. A
script without TRITON_INTERPRET can use `with compiling("sm_90") as kernels:` in place.

For a card whose image has its own version of Triton (gfx950, sm_121), `compile_launches` installs
and uses that version. Reading `sass` takes about as long as compiling, so prefer `asm`.
"""

import atexit
import contextlib
import functools
import inspect
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from packaging.version import Version
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from nibble.configs import gpus
from nibble.kernels.gemm.dequant import heuristics
from nibble.kernels.gemm.native import launchers
from nibble.kernels.runtime import launch, nvrtc
from nibble.kernels.runtime import target as targets
from tests.support import ROOT

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_110", "sm_120", "sm_121", "gfx942", "gfx950"]
# Each card's own instruction for a product of 16-bit matrices.
MMA = {
    **dict.fromkeys(["sm_80", "sm_120", "sm_121"], r"mma\.sync\S+m16n8k16"),
    "sm_90": r"wgmma\.mma|HGMMA",
    **dict.fromkeys(["sm_100", "sm_110"], r"tcgen05\.mma"),
    "gfx942": r"v_mfma_f32_(16x16x16|32x32x8)_b?f16",
    "gfx950": r"v_mfma_f32_(16x16x32|32x32x16)_b?f16",
}
_TUNED_TILES = heuristics.tuned_tiles  # Tests replace it.


@dataclass(frozen=True, repr=False)
class Compiled:
    name: str
    gpu: str
    grid: tuple[int, ...]
    num_warps: int
    shared_bytes: int
    asm: dict[str, str]  # ttir, ttgir, llir, and ptx or amdgcn
    cubin: bytes | None
    tools: dict[str, str]  # the paths of those that came with its Triton

    @functools.cached_property
    def sass(self):
        """The machine code; on AMD, the amdgcn text."""
        return self.asm.get("amdgcn") or self._read_cubin("nvdisasm", "-c")

    @property
    def registers(self):
        return int(re.search(r"(?:REG|\.vgpr_count):\s*(\d+)", self._usage)[1])

    @property
    def spilled_bytes(self):
        return int(re.search(r"(?:STACK|\.private_segment_fixed_size):\s*(\d+)", self._usage)[1])

    @functools.cached_property
    def _usage(self):
        return self.asm.get("amdgcn") or self._read_cubin("cuobjdump", "-res-usage")

    def _read_cubin(self, tool, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            command = [self.tools[tool], option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def has(self, instruction):
        return bool(re.search(instruction, self.asm.get("ptx") or self.sass))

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
def compiling(gpu, processors=None):
    """Inside, a launch is specialized and compiled as on `gpu`, and added to the list, unrun."""
    nvidia = gpu.startswith("sm_")
    target = GPUTarget("cuda", int(gpu[3:]), 32) if nvidia else GPUTarget("hip", gpu, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu,  # the key of the JIT's own cache
        get_current_stream=lambda device: 0,
    )
    kernels = []

    def compile_only(kernel, grid, args, kwargs):
        if isinstance(kernel, nvrtc.CudaKernel):
            sizes = grid, kernel.threads // 32, args[1]
            kernels.append(Compiled(kernel.name, gpu, *sizes, {}, kernel.compile(), _tools()))
        else:
            kernels.append(_describe(kernel.warmup(*args, grid=grid, **kwargs), gpu, grid))

    profile = targets.Target.of(card_of(gpu))
    profile = replace(profile, num_sms=processors or profile.num_sms)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        launch.dry_run(compile_only),
        pretending(profile),
    ):
        yield kernels


@contextlib.contextmanager
def pretending(profile):
    """Inside, every device has this profile. Only a dry run may launch kernels."""

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith("nibble.") and vars(module).get("hardware") is old:
                module.hardware = new
        _forget_choices()

    real, fake = targets.hardware, lambda device: profile
    swap(real, fake)
    try:
        yield
    finally:
        swap(fake, real)


@contextlib.contextmanager
def standing_in(card):
    """Inside, the GPU runs this card's kernels, as with --kernel-target."""
    targets.stand_in_for(card)
    _forget_choices()
    try:
        yield
    finally:
        targets.stand_in_for(None)
        _forget_choices()


def _forget_choices():
    """A process has one target, so choices are cached by the device alone."""
    for cached in targets.target, heuristics.choose_tile, _TUNED_TILES, launchers.choose_tile:
        cached.cache_clear()


def card_of(gpu):
    """The first card of an architecture."""
    return next(card for card in gpus.CARDS if gpus.card(card).arch.name == gpu)


def _describe(kernel, gpu, grid):
    asm = {stage: text for stage, text in kernel.asm.items() if isinstance(text, str)}
    meta, cubin = kernel.metadata, kernel.asm.get("cubin")
    return Compiled(
        kernel.name, gpu, tuple(grid), meta.num_warps, meta.shared, asm, cubin, _tools()
    )


def _tools():
    return {name: getattr(triton.knobs.nvidia, name).path for name in ("cuobjdump", "nvdisasm")}


def compile_launches(function, gpu, *args):
    """The kernels that a module-level `function(*args)` launches, in order, compiled for `gpu`."""
    folders = _other_triton(gpu), os.environ.get("PYTHONPATH")
    compiler = _compiler(os.pathsep.join(filter(None, folders)))
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        path = os.path.abspath(inspect.getfile(function))
        exchange.write_bytes(pickle.dumps((path, function.__name__, gpu, args)))
        try:
            print(exchange, file=compiler.stdin, flush=True)
            status = compiler.stdout.readline().strip()
        except BaseException:  # such as a timeout; the next call would get this one's answer
            _compiler.cache_clear()
            raise
        assert status, "the compiler's process has died"
        output = exchange.with_name("output").read_text(errors="replace")
        assert status == "0", f"compiling for {gpu} ended with status {status}:\n{output}"
        print(output, end="")
        return pickle.loads(exchange.read_bytes())


def _other_triton(gpu):
    """The folder of the Triton in the card's image, or None if the installed one stands for it."""
    version = gpus.image(card_of(gpu)).triton
    new_enough = Version(triton.__version__) >= Version(gpus.architecture(gpu).since_triton)
    if new_enough and version in (triton.__version__, gpus.image("h100").triton):
        return None
    folder = ROOT / "build" / f"triton-{version}"
    folder.parent.mkdir(exist_ok=True)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
            command += ["--no-cache", "--no-deps", "--target", f"{unfinished}/triton"]
            subprocess.run([*command, f"triton=={version}"], check=True)
            with contextlib.suppress(OSError):  # another worker was quicker
                Path(unfinished, "triton").rename(folder)
    return str(folder)


@functools.cache
def _compiler(python_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    # A process that has opened a GPU must not fork.
    environment |= {"PYTHONPATH": python_path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", "from tests.kernels.offline import _serve; _serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)
    atexit.register(process.communicate)
    return process


def _serve():
    """Pays once for the slow imports, and forks for each request so that none sees another's."""
    triton_key()
    torch.randn(1, device="meta") + 1
    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(_answer(Path(line.strip())))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _answer(exchange):
    with exchange.with_name("output").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    try:
        path, name, gpu, args = pickle.loads(exchange.read_bytes())
        with compiling(gpu) as kernels:
            runpy.run_path(path)[name](*args)
        exchange.write_bytes(pickle.dumps(kernels))
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0
