"""The activations that the Triton GEMMs apply in their epilogue."""

import triton
import triton.language as tl


@triton.jit
def activate(
    y: tl.tensor, LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr, ARCH: tl.constexpr = 0
) -> tl.tensor:
    """Apply the activation to y [rows, tokens]. A gated weight's rows give half as many outputs."""
    if LAYOUT.gated:
        pairs = tl.permute(tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1])), (0, 2, 3, 1))
        gate, up = tl.split(pairs)
        if ACTIVATION.name == "clamped_swiglu":
            gate = tl.minimum(gate, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
            up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit) + 1
            product = gate * _sigmoid(gate, 1.702, ARCH) * up
        elif ACTIVATION.name == "limited_silu":
            gate *= _sigmoid(gate, 1.0, ARCH)
            gate = tl.minimum(gate, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
            product = gate * tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
        elif ACTIVATION.name == "clamped_silu":
            gate = tl.minimum(gate, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
            up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
            product = gate * _sigmoid(gate, 1.0, ARCH) * up
        elif ACTIVATION.name == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 x).
            cubic = gate + 0.044715 * gate * gate * gate
            product = gate * _sigmoid(cubic, 1.5957691216057308, ARCH) * up
        else:
            product = gate * _sigmoid(gate, 1.0, ARCH) * up
        out = tl.reshape(product, (y.shape[0] // 2, y.shape[1]))
    elif ACTIVATION is not None:
        positive = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
        out = positive * positive
    else:
        out = y
    return out


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:  # `tl.sigmoid` spends ten more instructions on subnormals.
        y = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=r,r",
            [x * (-1.4426950408889634 * SLOPE)],
            tl.float32,
            True,
            1,
        )
    else:
        y = tl.sigmoid(x * SLOPE)
    return y
