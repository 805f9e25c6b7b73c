"""Descriptions of the ways to mix several residual streams, for the kernels and their twins.

Streams are [T, N, hidden]. Before each block, a *mixer* adds the output of the block before to
them, and reduces them to the next block's normed input.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class HyperConnection:
    """A manifold-constrained hyper-connection (mHC), as in DeepSeek-V4.

    Logits are (rms_norm(all streams) @ weight.T) * scale + base: N for `pre`, N for `post`, and
    N * N for `comb`. The block's input is the RMS norm of the sum of (sigmoid(pre) + eps) * stream.
    After the block, stream j becomes 2 * sigmoid(post[j]) * output + the sum of comb[i, j] * stream
    i, where comb is softmax + eps, made nearly doubly stochastic by Sinkhorn's iteration.

    The mixer after the last block has only the logits for `pre`.
    """

    weight: Tensor  # float32 [logits, N * hidden]
    scale: Tensor  # float32 [logits]
    base: Tensor  # float32 [logits]
    norm: Tensor  # [hidden]
    norm_eps: float
    eps: float
    sinkhorn_iterations: int


@dataclass(frozen=True)
class GatedResidual:
    """A gated residual, as in Qwen3.8-Flash-Next.

    Each stream has its own RMS norm. A linear layer maps them all to `rank` channels and N logits.
    The block's input is the mean over the normed streams, each channel gated by
    sigmoid(silu(those channels / N) @ up.T). After the block, stream j gains
    2 * sigmoid(logit j / N) * output.
    """

    norm: Tensor  # [N, hidden]
    up: Tensor  # [N * hidden, rank]
    norm_eps: float
