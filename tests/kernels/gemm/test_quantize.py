import pytest
import torch

from nibble.kernels.gemm import quantize as module
from nibble.kernels.gemm.quantize import GROUP_SIZES, quantize
from nibble.kernels.weight import E2M1_VALUES, Format
from tests.support import DEVICE, distance

# Relative errors on normal values, a little above what each format's grid allows.
ERRORS = {Format.NVFP4: 0.1, Format.MXFP4: 0.12, Format.INT4: 0.1, Format.INT8: 0.008}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", GROUP_SIZES)
def test_each_expert_is_rounded_at_its_own_scale(format, dtype):
    sizes = torch.tensor([0.003, 1, 300], device=DEVICE)[:, None, None]
    matrix = (torch.randn(3, 40, 256, device=DEVICE) * sizes).to(dtype)
    before, weight = matrix.clone(), quantize(matrix, format)
    assert torch.equal(matrix, before)
    assert weight.nbytes < matrix.numel() * (format.bits + 1.1) / 8
    for got, expected in zip(weight.dequantize(), matrix, strict=True):
        assert distance(got, expected) < ERRORS[format]


@pytest.mark.parametrize("format", [Format.NVFP4, Format.MXFP4])
def test_fp4_picks_the_nearest_value_on_its_grid(format):
    matrix = torch.randn(16, 64, device=DEVICE)
    weight = quantize(matrix, format)
    ones = weight.map(lambda codes: torch.full_like(codes, 0x22), ["codes"]).dequantize()
    grid = ones[..., None] * torch.tensor(E2M1_VALUES, device=DEVICE)
    nearest = (grid - matrix[..., None]).abs().amin(-1)
    torch.testing.assert_close((weight.dequantize() - matrix).abs(), nearest)


def test_fp4_ties_go_to_the_even_code():
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6] * 4], device=DEVICE)
    assert quantize(ties, Format.MXFP4).dequantize()[0, :8].tolist() == [0, 1, 1, 2, 2, 4, -4, 6]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("format", GROUP_SIZES)
def test_zeros_stay_zero(format, dtype):
    matrix = torch.zeros(2, 4, 64, dtype=dtype, device=DEVICE)
    matrix[1, 0, 0] = 3
    assert torch.equal(quantize(matrix, format).dequantize() != 0, matrix != 0)


@pytest.mark.parametrize("format", GROUP_SIZES)
def test_chunks_and_strides_do_not_change_the_result(format, monkeypatch):
    matrix = torch.randn(2, 96, 7, device=DEVICE).mT
    whole = quantize(matrix.contiguous(), format).dequantize()
    assert torch.equal(quantize(matrix[0], format).dequantize(), whole[0])
    monkeypatch.setattr(module, "_CPU_CHUNK", 300)
    monkeypatch.setattr(module, "_GPU_CHUNK", 300)
    assert torch.equal(quantize(matrix, format).dequantize(), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("format", GROUP_SIZES)
def test_a_gpu_and_the_cpu_give_the_same_weight(format):
    matrix = torch.randn(2, 64, 256)
    on_gpu = quantize(matrix.to(DEVICE), format).to("cpu")
    assert torch.equal(on_gpu.dequantize(), quantize(matrix, format).dequantize())


def test_integers_take_any_width_and_fp4_whole_blocks():
    matrix = torch.randn(4, 100, device=DEVICE)
    assert distance(quantize(matrix, Format.INT8).dequantize(), matrix) < ERRORS[Format.INT8]
    with pytest.raises(ValueError, match="multiple of 16"):
        quantize(matrix, Format.NVFP4)
