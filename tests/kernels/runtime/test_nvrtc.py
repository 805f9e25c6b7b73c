import pytest

from nibble.kernels.runtime import nvrtc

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
