import pytest
import torch

from nibble.kernels.dispatch.backend import Backend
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


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("num_branches", [1, 2])
@pytest.mark.parametrize("triton", [True, False], ids=["triton", "twin"])
def test_sandwich_norms_follow_the_definition(triton, num_branches, dtype):
    def normed(x, weight):
        return x.double() * (x.double().square().mean(1, keepdim=True) + 0.5).rsqrt() * weight

    backend, limit = Backend(DEVICE, dtype, triton=triton), 2 * LIMITS[dtype]
    x, stream, *branches = (3 * torch.randn(2 + num_branches, 3, 88)).to(DEVICE, dtype)
    weights, scale = torch.randn(4, 88).to(DEVICE, dtype), torch.tensor([0.3], device=DEVICE)
    added = stream + normed(x, weights[3])
    inputs = backend.sandwich_inputs(x, weights[3], stream, weights[:3], 0.5)
    assert distance(inputs, normed(added, weights[:3, None])) < limit
    total = sum(map(normed, branches, weights[1:])) if num_branches == 2 else branches[0]
    out = backend.sandwich_output(branches, weights[:3], stream, scale, 0.5)
    assert distance(out, 0.3 * normed(total, weights[0])) < limit
    assert distance(stream, 0.3 * added) < limit
