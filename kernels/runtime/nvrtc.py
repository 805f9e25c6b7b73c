"""Compiles CUDA source for Hopper at run time, and launches it on torch's current stream.

torch's CUDA builds bring both NVRTC and `cuda.bindings`. Other builds lack them, so they are
imported only when needed. Compiled cubins are kept in Triton's cache.
"""

import ctypes
import functools
import hashlib
import importlib
import threading
from collections.abc import Callable, Mapping
from ctypes import c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

MAX_SHARED_BYTES = 227 << 10
_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17"]
_TENSOR_MAP_ALIGNMENT = 128  # The driver's manual asks for 64, and CUDA 13's cuda.h for 128.


class TensorMap(ctypes.Structure):
    """A TMA descriptor (CUtensorMap), as a field of a kernel's argument."""

    _fields_ = (("opaque", c_uint64 * 16),)


@functools.cache
def version() -> tuple[int, ...] | None:
    """NVRTC's version, or None if it is missing or unusable.

    It must support Hopper. One of a later major version than torch's may be too new for the driver.
    """
    try:
        from cuda.bindings import nvrtc

        found = tuple(_call(nvrtc.nvrtcVersion))
    except (ImportError, OSError, RuntimeError):
        return None
    newest = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else found[0]
    return found if (12, 3) <= found < (newest + 1,) else None


class CudaKernel:
    """The kernel `name` of `source`, whose one argument is a struct that is passed by value.

    `headers` maps the names that the source may include to their text. `carveout` is the
    percentage of an SM's shared memory to keep from its L1 cache, or 0 for the driver's choice.
    """

    def __init__(
        self,
        name: str,
        source: str,
        threads: int,
        headers: Mapping[str, str] | None = None,
        carveout: int = 0,
    ) -> None:
        self.name, self.source, self.threads = name, source, threads
        self.headers, self.carveout = dict(headers or {}), carveout
        self._lock = threading.Lock()
        self._cubin = b""
        self._functions: dict[int, Any] = {}  # by device index

    def compile(self) -> bytes:
        """Return the cubin, compiling it if need be. This is thread-safe, and needs no GPU."""
        with self._lock:
            self._cubin = self._cubin or self._cached()
        return self._cubin

    def __getitem__(
        self, grid: tuple[int]
    ) -> Callable[[ctypes.Structure, int, torch.device], None]:
        """The launcher for a grid, as a Triton kernel gives it."""
        return functools.partial(self._launch, *grid)

    def _launch(
        self, blocks: int, argument: ctypes.Structure, shared_bytes: int, device: torch.device
    ) -> None:
        stream = torch.cuda.current_stream(device)
        if stream.device_index not in self._functions:
            self._functions[stream.device_index] = self._load()
        config = _launch_config(blocks, self.threads, shared_bytes, stream.cuda_stream)
        arguments = (argument,), (None,)  # the values and their types; a struct needs no type
        function = self._functions[stream.device_index]
        _call(_driver().cuLaunchKernelEx, config, function, arguments, 0)

    def _load(self) -> Any:
        driver = _driver()
        (module,) = _call(driver.cuModuleLoadData, self.compile())
        (function,) = _call(driver.cuModuleGetFunction, module, self.name.encode())
        shared_size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(driver.cuFuncSetAttribute, function, shared_size, MAX_SHARED_BYTES)
        if self.carveout:
            share = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            _call(driver.cuFuncSetAttribute, function, share, self.carveout)
        return function

    def _cached(self) -> bytes:
        inputs = version(), _OPTIONS, self.source, self.headers
        cache = get_cache_manager(hashlib.sha256(repr(inputs).encode()).hexdigest())
        file = f"{self.name}.bin"
        # A checksum comes first, since the driver would read past the end of a truncated cubin.
        stored = Path(path).read_bytes() if (path := cache.get_file(file)) else b""
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
        cubin = self._build()
        cache.put(hashlib.sha256(cubin).digest() + cubin, file)
        return cubin

    def _build(self) -> bytes:
        from cuda.bindings import nvrtc

        source, file = self.source.encode(), f"{self.name}.cu".encode()
        names = [name.encode() for name in self.headers]
        headers = [text.encode() for text in self.headers.values()]
        (program,) = _call(nvrtc.nvrtcCreateProgram, source, file, len(names), headers, names)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0]:
                log = bytes(*_call(nvrtc.nvrtcGetProgramLogSize, program))
                _call(nvrtc.nvrtcGetProgramLog, program, log)
                raise RuntimeError(f"NVRTC {version()}: {log[:-1].decode(errors='replace')}")
            cubin = bytes(*_call(nvrtc.nvrtcGetCUBINSize, program))
            _call(nvrtc.nvrtcGetCUBIN, program, cubin)
            return cubin
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def layout_assertions(*structs: type[ctypes.Structure]) -> str:
    """Generate static_asserts that the CUDA structs of these names are laid out as in Python.

    A field whose name starts with an underscore is padding, and exists only in Python.
    """
    checks = []  # an expression, its name in the error, and its value
    for struct in structs:
        name = struct.__name__
        checks.append((f"sizeof({name})", f"sizeof({name})", ctypes.sizeof(struct)))
        for field in (field[0] for field in struct._fields_ if not field[0].startswith("_")):
            member, size = getattr(struct, field), f"sizeof({name}::{field})"
            # NVRTC has no <cstddef>. This is how its front end spells offsetof.
            offset = f"__INTADDR__(&(({name}*)0)->{field})"
            checks.append((offset, f"offsetof({name}, {field})", member.offset))
            checks.append((size, size, member.size))
    return "".join(
        f'static_assert({code} == {value}, "Python expects {label} == {value}");\n'
        for code, label, value in checks
    )


def tensor_map(pointer: int, rows: int, words: int, box_rows: int, box_words: int) -> TensorMap:
    """Encode the TMA descriptor of int32 [rows, words]. Loads past its edges give zeros.

    This one call bypasses `cuda.bindings`, whose wrapper has the driver write into a Python object.
    That is aligned to only 16 bytes.
    """
    driver = _driver()
    memory = ctypes.create_string_buffer(ctypes.sizeof(TensorMap) + _TENSOR_MAP_ALIGNMENT)
    aligned = TensorMap.from_buffer(memory, -ctypes.addressof(memory) % _TENSOR_MAP_ALIGNMENT)
    global_dim, global_strides = (c_uint64 * 2)(words, rows), (c_uint64 * 1)(4 * words)
    box_dim, element_strides = (c_uint32 * 2)(box_words, box_rows), (c_uint32 * 2)(1, 1)
    status = _libcuda().cuTensorMapEncodeTiled(
        ctypes.byref(aligned),
        int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_INT32),
        len(global_dim),
        c_void_p(pointer),
        *(global_dim, global_strides, box_dim, element_strides),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise RuntimeError(f"cuTensorMapEncodeTiled failed: {driver.CUresult(status).name}")
    return aligned


@functools.lru_cache(1024)
def _launch_config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """Make the CUlaunchConfig of a programmatic dependent launch (see launch.py)."""
    driver = _driver()
    pdl = driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [pdl], 1
    return config


@functools.cache
def _driver() -> ModuleType:
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> list[Any]:
    """Call a function of `cuda.bindings`, and return its outputs or raise its error."""
    status, *outputs = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return outputs
