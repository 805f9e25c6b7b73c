"""A GEMV for a few tokens and an unquantized matrix of few rows, such as a delta net's gates.

It has one program for each output, which loads its weights before the PDL wait. The GEMMs' strips
of 16 rows would give only a handful of programs, which load their weights after that wait.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel, next_power_of_2, pdl_options, pdl_wait

NAME = "dense_gemv"
MAX_N, MAX_TOKENS, MAX_K = 128, 8, 16384


@triton.jit
def dense_gemv(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: int,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (n, t) computes out[t, n] = x[t] @ matrix[n] + bias[n], summed in float32.

    x [T, K], rows may be strided; matrix [N, K] and out [T, N], contiguous; bias [N] or None
    """
    row, token = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    weights = tl.load(matrix + row * K + columns, columns < K, 0.0)
    offset = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    pdl_wait(PDL)
    values = tl.load(x + token * x_stride + columns, columns < K, 0.0)
    total = tl.sum(values.to(tl.float32) * weights.to(tl.float32))
    tl.store(out + token * tl.num_programs(0) + row, total + offset)


def suits(num_tokens: int, matrix: Tensor) -> bool:
    """Whether the batch and the matrix are small enough for this kernel."""
    n, k = matrix.shape
    return 0 < num_tokens <= MAX_TOKENS and n <= MAX_N and k <= MAX_K


def launch(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    (n, k), out = matrix.shape, x.new_empty(len(x), len(matrix))
    block = next_power_of_2(k)
    num_warps = max(block // 1024, 1)
    launch_kernel(
        dense_gemv,
        (n, len(x)),
        x,
        matrix,
        bias,
        out,
        x.stride(0),
        k,
        block,
        num_warps=num_warps,
        **pdl_options(x.device),
    )
    return out
