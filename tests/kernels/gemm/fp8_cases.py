"""W8A8 layers of every kind, and their comparison with the reference."""

from dataclasses import replace

import torch

from nibble.kernels.gemm.fp8 import layers
from nibble.kernels.reference import matmul as reference
from nibble.kernels.specs import Activation, FeedForward
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, WORKSPACE, distance

DTYPE = HALF_DTYPES[0]
# The columns that share a weight's scale, that scale's type, and whether the input scale is static.
KINDS = {
    "block": (128, torch.float32, False),
    "block-bf16": (128, torch.bfloat16, False),
    "block-64": (64, torch.float32, False),
    "block-32": (32, torch.float16, False),
    "mxfp8": (32, torch.bfloat16, False),
    "channel": (1 << 20, torch.bfloat16, False),
    "channel-static": (1 << 20, torch.float32, True),
    "tensor": (0, None, False),
    "tensor-static": (0, None, True),
}
# Leaving the rounding out costs 0.026 in one GEMM, and about 0.045 in a feed-forward block, where a
# sum in another order now and then tips an inner activation over to the next code.
ONE_GEMM, TWO_GEMMS = 0.004, 0.015


def randn(*shape, dtype=DTYPE, device=DEVICE):
    return torch.randn(shape, device=device).to(dtype)


def tokens(count, k, dtype=DTYPE, device=DEVICE):
    """Random tokens whose size varies along K and between tokens, so that their scales differ."""
    sizes = torch.rand(count, -(-k // 32), device=device).repeat_interleave(32, 1)[:, :k] + 0.25
    return (torch.randn(count, k, device=device) * sizes).to(dtype)


def input_scales(*lead, device=DEVICE):
    """Static scales. The smaller ones saturate the largest activations."""
    return (torch.rand(lead, device=device) + 0.5) / 128


def w8a8(kind, *shape, input_scale=None, device=DEVICE):
    group_size, scale_dtype, static = KINDS[kind]
    *lead, n, k = shape
    weight = random_weight("fp8-tensor", *shape, device=device)
    if group_size:
        scales = torch.rand(*lead, n, -(-k // group_size), device=device) + 0.5
        scales = (scales / (64 * k**0.5)).to(scale_dtype)
        weight = replace(weight, scales=scales, group_size=group_size, global_scale=None)
    if static and input_scale is None:
        input_scale = input_scales(*lead, device=device)
    return replace(weight, activation_bits=8, input_scale=input_scale if static else None)


def feed_forward(kind, *lead, hidden, width, activation="silu", biases=False, device=DEVICE):
    scale = input_scales(*lead, device=device)
    gate, up = (w8a8(kind, *lead, width, hidden, input_scale=scale, device=device) for _ in "gu")
    return FeedForward(
        None if activation == "relu2" else gate,
        up,
        w8a8(kind, *lead, hidden, width, device=device),
        Activation(activation, 1.5),
        *(randn(*lead, n, device=device) / 4 for n in (width, width, hidden) if biases),
    )


def random_routes(num_tokens, num_experts, top_k, device=DEVICE):
    ids = torch.rand(num_tokens, num_experts, device=device).topk(top_k).indices.int()
    return ids, torch.rand(num_tokens, top_k, device=device)


def linear_error(weights, biases, num_tokens, dtype=DTYPE, disabled=frozenset()):
    x = tokens(num_tokens, weights[0].k, dtype)
    layer = layers.Linear(weights, biases, dtype, WORKSPACE, disabled)
    return distance(layer(x), reference.Linear(weights, biases, dtype, True)(x))


def mlp_error(spec, num_tokens, dtype=DTYPE, disabled=frozenset()):
    x = tokens(num_tokens, spec.up.k, dtype)
    layer = layers.MLP(spec, dtype, WORKSPACE, disabled)
    return distance(layer(x), reference.MLP(spec, dtype, True)(x))


def experts_error(spec, num_tokens, top_k, local, num_experts, dtype=DTYPE, disabled=frozenset()):
    inputs = tokens(num_tokens, spec.up.k, dtype), *random_routes(num_tokens, num_experts, top_k)
    layer = layers.Experts(spec, local, num_experts, dtype, WORKSPACE, disabled)
    return distance(layer(*inputs), reference.Experts(spec, local, dtype, True)(*inputs))
