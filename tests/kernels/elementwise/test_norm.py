import pytest
import torch

from nibble.kernels.elementwise import norm
from nibble.kernels.reference import norm as twin
from tests.support import DEVICE, HALF_DTYPES, distance

LIMITS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("width", [24, 2880])
@pytest.mark.parametrize("rms_norm", [norm.rms_norm, twin.rms_norm], ids=["triton", "twin"])
def test_norm_of_strided_rows_follows_the_definition(rms_norm, width, dtype):
    x = (300 * torch.randn(3, width + 8)).to(DEVICE, dtype)[:, :width]  # squares pass float16's end
    weight = torch.randn(width).to(DEVICE, dtype)
    exact = x.double() * (x.double().square().mean(1, keepdim=True) + 1e4).rsqrt() * weight
    out = rms_norm(x, weight, 1e4)
    assert out.dtype == dtype
    assert distance(out, exact) < LIMITS[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("rms_norm", [norm.rms_norm, twin.rms_norm], ids=["triton", "twin"])
def test_the_residual_is_updated_in_place_and_then_normed(rms_norm, dtype):
    x, residual = torch.randn(2, 5, 96).to(DEVICE, dtype)
    weight = torch.randn(96).to(DEVICE, dtype)
    exact = residual.double() + 0.22 * x.double()
    out = rms_norm(x, weight, 1e-6, residual, 0.22)
    assert distance(residual, exact) < LIMITS[dtype]
    assert distance(out, twin.rms_norm(residual, weight, 1e-6)) < LIMITS[dtype]


def test_no_tokens_give_no_rows():
    x = torch.empty(0, 16, device=DEVICE)
    assert norm.rms_norm(x, torch.ones(16, device=DEVICE), 1e-6).shape == (0, 16)
