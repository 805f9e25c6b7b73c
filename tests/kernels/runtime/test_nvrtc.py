import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from nibble.kernels.runtime import nvrtc
from tests.support import ON_GPU

pytestmark = pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
SOURCE = 'extern "C" __global__ void one(int* out) { *out = 1; }'


def test_machine_code_is_cached_and_a_damaged_file_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cubin = nvrtc.CudaKernel("one", SOURCE, 32).compile()
    assert cubin.startswith(b"\x7fELF")
    (file,) = tmp_path.glob("*/one.bin")
    file.write_bytes(file.read_bytes()[:-100])
    assert nvrtc.CudaKernel("one", SOURCE, 32).compile() == cubin
    monkeypatch.delattr(nvrtc.CudaKernel, "_build")
    assert nvrtc.CudaKernel("one", SOURCE, 32).compile() == cubin


def test_a_compilers_error_names_the_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match='identifier "missing" is undefined'):
        nvrtc.CudaKernel("one", SOURCE.replace("= 1", "= missing"), 32).compile()


def test_a_changed_header_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = '#include "value.cuh"\n' + SOURCE.replace("= 1", "= VALUE")
    kernels = (
        nvrtc.CudaKernel("one", source, 32, {"value.cuh": f"#define VALUE {n}"}) for n in "12"
    )
    assert len({kernel.compile() for kernel in kernels}) == 2


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ("int* out; int a, b;", None),
        ("int* out; int b, a;", r"Python expects offsetof\(Params, a\) == 8"),
        ("int* out; int a; short b;", r"Python expects sizeof\(Params::b\) == 4"),
        ("int* out; int a, b, c;", r"Python expects sizeof\(Params\) == 16"),
    ],
)
def test_a_struct_that_differs_from_pythons_does_not_compile(fields, fault, tmp_path, monkeypatch):
    class Params(ctypes.Structure):
        _fields_ = ("out", ctypes.c_void_p), ("a", ctypes.c_int), ("b", ctypes.c_int)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = f"struct Params {{ {fields} }};\n{nvrtc.layout_assertions(Params)}{SOURCE}"
    with pytest.raises(RuntimeError, match=fault) if fault else contextlib.nullcontext():
        assert nvrtc.CudaKernel("one", source, 32).compile()


# It runs in a process of its own, since a library's path is fixed when a process starts.
LAUNCH = """
import ctypes
from types import SimpleNamespace

import pytest
import torch

from nibble.kernels.runtime import nvrtc


class Params(ctypes.Structure):
    _fields_ = ("map", nvrtc.TensorMap), ("last", ctypes.c_uint64)


class Recorded(ctypes.Structure):
    _fields_ = (
        ("launch", ctypes.c_uint64 * 10),
        ("name", ctypes.c_char * 64),
        ("image", ctypes.c_char * 8),
        ("argument", Params),
    )


driver = ctypes.CDLL("libcuda.so.1")
recorded = Recorded.in_dll(driver, "recorded")
ctypes.c_size_t.in_dll(driver, "argument_bytes").value = ctypes.sizeof(Params)
kernel = nvrtc.CudaKernel("one", 'extern "C" __global__ void one() {}', 640)
for stream in (0, 0x7F00_1234_5678):
    torch.cuda.current_stream = lambda _: SimpleNamespace(device_index=0, cuda_stream=stream)
    kernel[(132,)](Params(nvrtc.tensor_map(1 << 40, 3000, 512, 16, 128), stream + 1), 4096, None)
    assert recorded.launch[:] == [132, 1, 1, 640, 1, 1, 4096, stream, 1, nvrtc.MAX_SHARED_BYTES]
    assert (recorded.name, recorded.image) == (b"one", b"\\x7fELF")
    assert recorded.argument.map.opaque[:8] == [1 << 40, 512, 3000, 2048, 128, 16, 1, 1]
    assert recorded.argument.last == stream + 1
with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed: CUDA_ERROR_INVALID_VALUE"):
    kernel[(132,)](Params(), nvrtc.MAX_SHARED_BYTES + 1, None)
"""


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the GPU tests launch through the real driver")
def test_a_launch_reaches_the_driver_as_cuda_h_declares_it(tmp_path):
    include = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    source = Path(__file__).with_name("driver_stand_in.c")
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{include}"
    subprocess.run(["gcc", *options, source, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", LAUNCH]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
