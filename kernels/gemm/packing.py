"""The steps of weight packing that `dequant` and `native` share.

A strip is 16 rows of a weight: the rows of one warp's MMA. In a gated weight, a strip has 8 rows of
gate and then the same 8 rows of up, so that one thread accumulates both.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.weight import Format, QuantWeight

STRIP = 16


def with_expert_dim(
    weights: Sequence[QuantWeight], biases: Sequence[Tensor | None]
) -> tuple[Sequence[QuantWeight], Sequence[Tensor | None]]:
    """Give a dense layer's weights and biases a leading dimension, as if it were one expert."""
    if weights[0].codes.dim() == 3:
        return weights, biases
    return (
        [weight.map(lambda tensor: tensor[None]) for weight in weights],
        [None if bias is None else bias[None] for bias in biases],
    )


def join_rows(tensors: Sequence[Tensor], gated: bool) -> Tensor:
    """Concatenate tensors [E, rows, ...], or interleave them if `gated`, into whole strips."""
    if gated:
        halves = [
            pad_to(tensor, 1, STRIP // 2).unflatten(1, (-1, STRIP // 2)) for tensor in tensors
        ]
        return torch.stack(halves, dim=2).flatten(1, 3)
    return pad_to(tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=1), 1, STRIP)


def join_alphas(weights: Sequence[QuantWeight], alphas: Sequence[Tensor], gated: bool) -> Tensor:
    """Join each weight's epilogue scale [E] into [E, period]. Row r has column r % period."""
    if len(weights) == 1:
        return alphas[0][:, None].contiguous()
    pairs = zip(weights, alphas, strict=True)
    rows = [alpha[:, None].expand(-1, STRIP // 2 if gated else w.n) for w, alpha in pairs]
    return join_rows(rows, gated).contiguous()


def join_biases(
    weights: Sequence[QuantWeight], biases: Sequence[Tensor | None], gated: bool
) -> Tensor | None:
    """Join the biases into float32 [E, rows], with zeros for a weight that has none."""
    if all(bias is None for bias in biases):
        return None
    rows = [
        w.codes.new_zeros(w.codes.shape[:2], dtype=torch.float32) if bias is None else bias.float()
        for w, bias in zip(weights, biases, strict=True)
    ]
    return join_rows(rows, gated).contiguous()


def pad_to(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Pad a dimension with zeros, up to a multiple."""
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing)) if missing else tensor


def codes_for_positive_scales(weight: QuantWeight) -> Tensor:
    """The codes as bytes. An NVFP4 scale that is negative or zero is folded into its codes."""
    codes = weight.codes.view(torch.uint8)
    if weight.format is not Format.NVFP4 or weight.scales is None:
        return codes
    scales = weight.scales.view(torch.uint8)[..., None]
    blocks = codes.unflatten(-1, (-1, 8)) ^ ((scales >> 7) * 0x88)
    return blocks.mul_((scales & 127) != 0).flatten(-2)
