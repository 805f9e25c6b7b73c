"""MXFP4 experts on AMD's AITER library, for gfx950. Written against its release 0.1.20.post1.

It is given gated SiLU experts without biases. AITER doubles an activation group's scale from a
mantissa of 1.5, where the checkpoints do from 1.75, and some of its kernels for few tokens do not
round at all. So it is as accurate as the reference, and yet further from it than `native` is.
"""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.runtime.launch import in_dry_run
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

# The scale shuffle works in tiles of 8 scales, and would itself pad with uninitialized bytes.
UNIT = 256


def version() -> str:
    """Imports nothing, so it also answers for an AITER that fails to load."""
    try:
        return importlib.metadata.version("amd-aiter")
    except importlib.metadata.PackageNotFoundError:  # a source tree on the path
        return str(getattr(sys.modules.get("aiter"), "__version__", "of unknown version"))


class Experts:
    def __init__(
        self,
        spec: FeedForward,
        held: Sequence[int],
        num_experts: int,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        del workspace, disabled  # AITER allocates its scratch memory and picks its kernels itself.
        biases = spec.gate_bias, spec.up_bias, spec.down_bias
        if (
            spec.gate is None
            or spec.activation.name != "silu"
            or any(b is not None for b in biases)
        ):
            raise ValueError("AITER takes only gated SiLU experts without biases")
        device = spec.up.codes.device
        self.hidden, self.dtype = spec.up.k, dtype
        # AITER finds an expert's weights by counting the held experts before it.
        order = sorted(range(len(held)), key=held.__getitem__)
        first, second = _stack([spec.gate, spec.up], order), _stack([spec.down], order)
        self.nbytes = sum(tensor.nbytes for tensor in (*first, *second))
        self.mask: Tensor | None = None
        if len(held) < num_experts:  # with one more expert, which no rank holds
            mask = [expert in held for expert in range(num_experts + 1)]
            self.mask = torch.tensor(mask, dtype=torch.int32, device=device)
        if device.type != "meta":  # bytes can be counted without the library
            self.library = load()
            self.w1, self.w1_scale = self._shuffle(*first)
            self.w2, self.w2_scale = self._shuffle(*second)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({"aiter"})

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if in_dry_run():  # AITER would really launch, and follow ids that were never written.
            return torch.empty_like(x)
        if self.hidden % UNIT:
            x = F.pad(x, (0, -self.hidden % UNIT))
        if self.mask is not None:  # its tuned kernels are looked up as if the last pick were idle
            ids, weights = F.pad(ids, (0, 1), value=len(self.mask) - 1), F.pad(weights, (0, 1))
        out: Tensor = self.library.fused_moe(
            x.contiguous(),
            self.w1,
            self.w2,
            weights.contiguous(),
            ids.contiguous(),
            expert_mask=self.mask,
            activation=self.library.aiter.ActivationType.Silu,
            quant_type=self.library.aiter.QuantType.per_1x32,
            doweight_stage1=False,
            w1_scale=self.w1_scale,
            w2_scale=self.w2_scale,
            dtype=self.dtype,
        )
        return out[:, : self.hidden].contiguous()

    def _shuffle(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        shuffled = self.library.shuffle_weight(codes.view(torch.float4_e2m1fn_x2), layout=(16, 16))
        # This mark picks the kernels for shuffled weights, and any view or copy would lose it.
        shuffled.is_shuffled = True
        return shuffled, self.library.e8m0_shuffle(scales.flatten(0, 1)).view(torch.float8_e8m0fnu)


def _stack(parts: Sequence[QuantWeight], order: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Codes and scales of the parts, one below the other, each padded with zeros both ways."""
    n, k = (-(-size // UNIT) * UNIT for size in (parts[0].n, parts[0].k))
    codes = parts[0].codes.new_zeros(len(order), len(parts), n, k // 2)
    scales = codes.new_zeros(len(order), len(parts), n, k // 32)
    for place, part in enumerate(parts):
        assert part.scales is not None
        codes[:, place, : part.n, : part.k // 2] = part.codes[list(order)]
        scales[:, place, : part.n, : part.k // 32] = part.scales[list(order)]
    return codes.flatten(1, 2), scales.flatten(1, 2)


def load() -> SimpleNamespace:
    """Imported late, since that loads AITER's compiled code, and may first build it."""
    return SimpleNamespace(
        aiter=importlib.import_module("aiter"),
        fused_moe=importlib.import_module("aiter.fused_moe").fused_moe,
        shuffle_weight=importlib.import_module("aiter.ops.shuffle").shuffle_weight,
        e8m0_shuffle=importlib.import_module("aiter.utility.fp4_utils").e8m0_shuffle,
    )
