"""Compiles CUDA source for Hopper at run time, and launches it on torch's stream.

torch's CUDA builds bring both NVRTC and `cuda.bindings`. Machine code is kept in Triton's cache.
"""

import ctypes
import functools
import hashlib
import struct
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

MAX_SHARED_BYTES = 227 << 10
_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17"]
# From cuda.h: enumerators, CUlaunchConfig, and the CUlaunchAttribute that allows dependent launch
_INT32, _FETCH_256_BYTES, _MAX_DYNAMIC_SHARED_SIZE = 3, 3, 8
_CONFIG = struct.Struct("7I 2P I 4x")
_DEPENDENT = (ctypes.c_uint64 * 9)(6, 1)


@functools.cache
def version() -> tuple[int, ...] | None:
    """NVRTC's, if it knows Hopper. One that is newer than torch's may outrun the driver."""
    try:
        from cuda.bindings import nvrtc

        found = tuple(_checked(nvrtc.nvrtcVersion()))
    except (ImportError, OSError, RuntimeError):
        return None
    newest = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else found[0]
    return found if (12, 3) <= found < (newest + 1,) else None


class CudaKernel:
    """The function `name` of `source`. Its one argument is a struct, passed by value."""

    def __init__(self, name: str, source: str, threads: int) -> None:
        self.name, self.source, self.threads = name, source, threads
        self._lock = threading.Lock()
        self._cubin = b""
        self._functions: dict[int, c_void_p] = {}

    def compile(self) -> bytes:
        """The machine code. Any thread may ask for it, and no GPU is needed."""
        with self._lock:
            self._cubin = self._cubin or self._cached()
        return self._cubin

    def __getitem__(self, grid: tuple[int]) -> Callable[[bytes, int, torch.device], None]:
        """The launcher for a grid, as a Triton kernel gives it."""
        return functools.partial(self._run, *grid)

    def _run(self, programs: int, argument: bytes, shared_bytes: int, device: torch.device) -> None:
        """A dependent launch: see launch.py."""
        stream = torch.cuda.current_stream(device)
        if stream.device_index not in self._functions:
            self._functions[stream.device_index] = self._load()
        sizes = programs, 1, 1, self.threads, 1, 1, shared_bytes
        config = _CONFIG.pack(*sizes, stream.cuda_stream, ctypes.addressof(_DEPENDENT), 1)
        arguments = byref(ctypes.c_char_p(argument))
        _call("cuLaunchKernelEx", config, self._functions[stream.device_index], arguments, None)

    def _load(self) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), self.compile())
        _call("cuModuleGetFunction", byref(function), module, self.name.encode())
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, MAX_SHARED_BYTES)
        return function

    def _cached(self) -> bytes:
        key = hashlib.sha256(repr((version(), _OPTIONS, self.source)).encode()).hexdigest()
        cache, file = get_cache_manager(key), f"{self.name}.bin"
        # The driver is not told the code's length, and would read past the end of a damaged file.
        kept = Path(path).read_bytes() if (path := cache.get_file(file)) else b""
        if kept[:32] == hashlib.sha256(kept[32:]).digest():
            return kept[32:]
        cubin = self._build()
        cache.put(hashlib.sha256(cubin).digest() + cubin, file)
        return cubin

    def _build(self) -> bytes:
        from cuda.bindings import nvrtc

        name = f"{self.name}.cu".encode()
        (program,) = _checked(nvrtc.nvrtcCreateProgram(self.source.encode(), name, 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0]:
                log = bytes(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                _checked(nvrtc.nvrtcGetProgramLog(program, log))
                raise RuntimeError(f"NVRTC {version()}: {log[:-1].decode(errors='replace')}")
            cubin = bytes(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
            return cubin
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.lru_cache(4096)
def tensor_map(pointer: int, rows: int, words: int, box_rows: int, box_words: int) -> bytes:
    """Describes int32 [rows, words] to the copy engine, which fills with zeros past its edges."""
    memory = ctypes.create_string_buffer(128 + 63)
    aligned = c_void_p(-(-ctypes.addressof(memory) // 64) * 64)
    _call(
        "cuTensorMapEncodeTiled",
        *(aligned, _INT32, 2, c_void_p(pointer)),
        *(struct.pack("2Q", words, rows), struct.pack("Q", 4 * words)),
        *(struct.pack("2I", box_words, box_rows), struct.pack("2I", 1, 1)),
        *(0, 0, _FETCH_256_BYTES, 0),  # no interleaving, no swizzle, and no NaN for filling
    )
    return ctypes.string_at(aligned, 128)


@functools.cache
def _driver() -> ctypes.CDLL:
    """Not through `cuda.bindings`, whose tensor maps lack the alignment that the driver wants."""
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise RuntimeError(f"CUDA error in {function}: {(text.value or b'%d' % code).decode()}")


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC error: {result[0].name}")
    return result[1:]
