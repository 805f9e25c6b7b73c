"""Reads the K and V scales of an FP8 KV cache, under each exporter's tensor names."""

import torch
from torch import Tensor

from nibble.engine.checkpoint.weights import Weights
from nibble.engine.errors import CheckpointError
from nibble.kernels.dispatch.backend import Backend

# Names within an attention module, with `k` or `v` filled in. The first one present is used.
_NAMES = (
    "{0}_proj.{0}_scale",  # ModelOpt
    "{0}_scale",  # compressed-tensors
    "{0}_proj.output_scale",  # Quark
    "attn.{0}_scale",  # vLLM's own
    "kv_scale",  # one for both, in early FP8 checkpoints
)
# The kernels multiply by a scale and by its inverse, in float32.
_SMALLEST, _LARGEST = 1e-20, 1e20


class CacheScales:
    """Reads the scales layer by layer, and counts the found and the unusable ones for the log."""

    def __init__(self, weights: Weights, backend: Backend) -> None:
        self.weights, self.backend = weights, backend
        self.num_found = 0
        self.unusable: list[str] = []  # zero, negative or not finite, as calibration can leave them

    def for_heads(self, module: str, num_heads: int, held: slice) -> Tensor | None:
        """Return `Attention.cache_scales` for the KV heads that this rank holds."""
        if not self.backend.cache_dtype:
            return None
        keys, values = (self._read(module, part) for part in "kv")
        for scales in keys, values:
            if len(scales) not in (1, num_heads):
                raise CheckpointError(
                    f"{module} has {len(scales)} scales for its FP8 cache, but {num_heads} KV "
                    "heads. Leave out --kv-cache-dtype to serve it with a 16-bit cache"
                )
        both = [scales.expand(num_heads)[held] for scales in (keys, values)]
        return torch.stack(both).to(self.backend.device)

    def for_latent(self, module: str) -> Tensor | None:
        """Return MLA's scale: the K scale, as in vLLM, and the largest if there is one per head."""
        if not self.backend.cache_dtype:
            return None
        return self._read(module, "k").max().repeat(2, 1).to(self.backend.device)

    def _read(self, module: str, part: str) -> Tensor:
        for name in (f"{module}.{pattern.format(part)}" for pattern in _NAMES):
            if (scales := self.weights.optional(name)) is not None and len(scales):
                usable = (scales >= _SMALLEST) & (scales <= _LARGEST)
                self.num_found += 1
                if not usable.all():
                    self.unusable.append(name)
                return scales.where(usable, 1.0)
        return torch.ones(1)
