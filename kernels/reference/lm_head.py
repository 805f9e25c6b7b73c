"""The LM head in plain torch. It computes every logit, so it is the twin of screening too."""

from torch import Tensor


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """The twin of `nibble.kernels.lm_head.gemv.multiply`."""
    return (x.float() @ weight.float().T).to(x.dtype)
