import pytest
import torch

from nibble.kernels.dispatch.backend import Backend
from tests.support import DEVICE, HALF_DTYPES, distance

LIMITS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}


@pytest.fixture(params=[True, False], ids=["triton", "twin"])
def backend(request):
    return Backend(DEVICE, torch.float32, triton=request.param)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("width", [30, 1280])
def test_a_gate_may_be_part_of_a_wider_projection(backend, width, dtype):
    x = torch.randn(4, width).to(DEVICE, dtype)
    gate = (3 * torch.randn(4, 2 * width)).to(DEVICE, dtype)[:, width:]
    out = backend.output_gate(x, gate)
    assert out.dtype == dtype
    assert distance(out, x.double() * gate.double().sigmoid()) < LIMITS[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("width", [24, 2048])
def test_the_shared_expert_is_added_by_its_gate(backend, width, dtype):
    routed, shared, x = torch.randn(3, 5, width).to(DEVICE, dtype)
    weight = (torch.randn(width) * width**-0.5).to(DEVICE, dtype)
    exact = routed.double() + (x.double() @ weight.double()).sigmoid()[:, None] * shared.double()
    out = backend.add_shared(routed, shared, x, weight)
    assert out.dtype == dtype
    assert distance(out, exact) < LIMITS[dtype]
    assert distance(backend.add_shared(routed, shared, x, None), routed + shared) < LIMITS[dtype]


def test_a_rank_without_heads_gates_nothing(backend):
    x = torch.empty(4, 0, device=DEVICE)
    assert backend.output_gate(x, x).shape == (4, 0)


@pytest.mark.parametrize("softplus", [False, True])
def test_one_gate_may_serve_a_whole_head(backend, softplus):
    x, gate = torch.randn(4, 11, 96).to(DEVICE), 4 * torch.randn(4, 20).to(DEVICE)[:, :11]
    gate[0, :2] = torch.tensor([200, -200])
    factors = torch.nn.functional.softplus(gate) if softplus else gate.sigmoid()
    out = backend.output_gate(x.flatten(1), gate, softplus)
    assert distance(out[1:], (x * factors[..., None]).flatten(1)[1:]) < 1e-6
    assert distance(out[0], (x * factors[..., None]).flatten(1)[0]) < 1e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_the_soft_cap_keeps_the_order_of_all_logits_and_hides_no_overflow(backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).sort().values.to(DEVICE)
    out, usual = backend.soft_cap(every[None], 30.0)[0], every.float().abs() < 1e30
    assert (out[usual].diff() >= 0).all()
    exact = 30 * (every[usual].double() / 30).tanh()
    torch.testing.assert_close(out[usual].double(), exact, rtol=LIMITS[dtype], atol=1e-7)
    torch.testing.assert_close(out[~usual], every[~usual], rtol=0, atol=0, equal_nan=True)
