"""Linear layers, MLPs and experts in W8A8. Their reference is reference/matmul.py, with rounding.

Each is a `dequant` layer, and shares its one copy of the weights. A small batch is bound by reading
them, so it runs on `dequant`'s kernels with unrounded activations, and saves the launch that would
quantize those. `disabled` may name "sm90_fp8_gemm" and any of `dequant`'s fast paths.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nibble.kernels.gemm.common import concat_outputs, gate_up_projections, linear_projections
from nibble.kernels.gemm.dequant import layers as dequant
from nibble.kernels.gemm.dequant import layout, sm90_persistent_gemm
from nibble.kernels.gemm.dequant.tiles import PersistentTile
from nibble.kernels.gemm.fp8 import grouped_gemm, sm90_gemm
from nibble.kernels.gemm.fp8.activations import Quantizer
from nibble.kernels.moe.permute import Routes, sum_routes
from nibble.kernels.runtime.launch import cdiv, next_power_of_2
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight, Scheme

W8A8 = Scheme(Format.FP8, 8)


def dense_w8a16_tokens(num_outputs: int) -> int:
    """The largest batch in which a dense GEMM stays W8A16.

    W8A8 has no split-K, so it needs enough outputs to fill the GPU. On an H100 it won from 128
    tokens for 5120 x 2048, and from 512 for 2048 x 4096.
    """
    return max(64, (1 << 19) // next_power_of_2(num_outputs))


def experts_w8a16_tokens(num_experts: int, top_k: int, replaces_triton: bool) -> int:
    """The largest batch in which experts stay W8A16.

    Where Hopper's persistent kernel `replaces_triton`, it reads the weights faster, and wins once
    there are too many routes for a GEMV. Otherwise W8A8 gains only when the MMAs take the time.
    """
    tokens_per_route = next_power_of_2(cdiv(num_experts, top_k))
    return max(8, tokens_per_route // 2) if replaces_triton else 32 * tokens_per_route


def can_join(a: QuantWeight, b: QuantWeight) -> bool:
    """Whether one GEMM can multiply by both weights, which must share their quantized input."""
    if not layout.can_join(a, b) or a.scheme != b.scheme:
        return False
    if a.input_scale is None or b.input_scale is None:
        return a.input_scale is b.input_scale
    return a.input_scale.is_meta or a.input_scale.equal(b.input_scale)


class Gemm:
    """The W8A8 launch on the packed weights of a `dequant` GEMM, which were made from `sources`."""

    def __init__(self, w8a16: dequant.Gemm, sources: Sequence[QuantWeight]) -> None:
        self.w8a16, self.weight, self.dtype = w8a16, w8a16.weight, w8a16.dtype
        self.quantizer = Quantizer.of(sources[0], self.weight.layout.k_run)
        if self.quantizer.layout.fnuz:  # E4M3FNUZ would read -0 as NaN.
            codes = self.weight.codes.view(torch.uint8)
            codes.masked_fill_(codes == 0x80, 0)
        self.persistent = (
            sm90_gemm.NAME not in w8a16.disabled
            and sm90_persistent_gemm.is_available(w8a16.device)
            and not any(sm90_gemm.unsupported(source, self.dtype) for source in sources)
        )
        self.kernel = sm90_gemm.NAME if self.persistent else grouped_gemm.NAME

    def __call__(
        self, x: Tensor, routes: Routes | None = None, quantizer: Quantizer | None = None
    ) -> Tensor:
        """Multiply quantized rows. With `quantizer`, the epilogue quantizes the result."""
        w8a16, layout, weight = self.w8a16, self.quantizer.layout, self.weight
        outputs = self.dtype, w8a16.activation, routes, quantizer
        if self.persistent:
            return sm90_gemm.launch(x, layout, weight, w8a16.workspace, *outputs)
        num_tokens, top_k = routes.topk_ids.shape if routes else (len(x), 1)
        num_routes = next_power_of_2(num_tokens) * top_k  # as in a batch of the self-check
        wide = quantizer is not None and weight.layout.gated
        tile = grouped_gemm.choose_tile(num_routes / w8a16.num_experts, wide, x.device)
        return grouped_gemm.launch(x, layout, weight, tile, *outputs)


class Linear(dequant.Linear):
    """Several projections of one input, side by side. Those that are not W8A8 run on `dequant`."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(weights, biases, dtype, workspace, disabled, can_join)
        groups = zip(self.parts, linear_projections(weights, biases, can_join), strict=True)
        self.w8a8 = {
            part: Gemm(part.gemms[0], joined)
            for part, (joined, _) in groups
            if joined[0].scheme == W8A8
        }
        narrowest = min(gemm.weight.layout.n for gemm in self.w8a8.values())
        self._w8a16_tokens = dense_w8a16_tokens(narrowest)

    def unrounded_tokens(self, top_k: int = 1) -> int:
        """The largest batch that stays W8A16. It is a power of two, as the self-check's are."""
        return self._w8a16_tokens

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        if num_tokens <= self._w8a16_tokens:
            return super().kernels_for(num_tokens)
        others = (part.kernels_for(num_tokens) for part in self.parts if part not in self.w8a8)
        return frozenset(gemm.kernel for gemm in self.w8a8.values()).union(*others)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) <= self._w8a16_tokens:
            return super().__call__(x)
        pairs = ((part, self.w8a8.get(part)) for part in self.parts)
        return concat_outputs(
            [gemm(gemm.quantizer(x)) if gemm else part(x) for part, gemm in pairs]
        )


class FeedForwardGemms:
    """The W8A8 launches of an MLP or of experts, on the GEMMs of its `dequant` layer."""

    def __init__(self, spec: FeedForward, gemms: Sequence[dequant.Gemm]) -> None:
        sources = [*(weights for weights, _ in gate_up_projections(spec, can_join)), [spec.down]]
        *self.gate_up, self.down = (Gemm(*pair) for pair in zip(gemms, sources, strict=True))
        self.activation: Activation = spec.activation
        self.kernels = frozenset(gemm.kernel for gemm in (*self.gate_up, self.down))
        self.in_epilogue = len(self.gate_up) == 1 and self.down.quantizer.fits_epilogue
        variants = {
            sm90_gemm.Variant.of(gemm.weight, gemm.quantizer.layout, gemm.dtype)
            for gemm in (*self.gate_up, self.down)
        }
        self.one_launch = (
            self.in_epilogue and self.kernels == {sm90_gemm.NAME} and len(variants) == 1
        )

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        """Compute a row for each token, or for each of the sorted routes."""
        up, down = self.gate_up[0], self.down
        if self.one_launch and routes is not None:
            inputs = up.quantizer(x, routes), up.quantizer.layout, up.weight, up.w8a16.workspace
            return sm90_gemm.launch(
                *inputs, up.dtype, self.activation, routes, down.quantizer, fused_down=down.weight
            )
        if self.in_epilogue:
            return down(up(up.quantizer(x, routes), routes, down.quantizer), routes)
        inner, *second = (gemm(gemm.quantizer(x, routes), routes) for gemm in self.gate_up)
        if second:
            inner = self.activation.apply(inner.float(), second[0].float()).to(x.dtype)
        return down(down.quantizer(inner, routes), routes)


class MLP(dequant.MLP):
    """A dense feed-forward block."""

    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(spec, dtype, workspace, disabled, can_join)
        self.w8a8 = FeedForwardGemms(spec, self.gemms)
        up_rows = spec.up.n * (1 if spec.gate is None else 2)
        self._w8a16_tokens = dense_w8a16_tokens(min(up_rows, spec.down.n))

    def unrounded_tokens(self, top_k: int = 1) -> int:
        """The largest batch that stays W8A16. It is a power of two, as the self-check's are."""
        return self._w8a16_tokens

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        is_small = num_tokens <= self._w8a16_tokens
        return super().kernels_for(num_tokens) if is_small else self.w8a8.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) if len(x) <= self._w8a16_tokens else self.w8a8(x)


class Experts(dequant.Experts):
    """A rank's routed experts. `local_experts` has the global id of each of the stacked weights."""

    def __init__(
        self,
        spec: FeedForward,
        local_experts: Sequence[int],
        num_experts: int,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(spec, local_experts, num_experts, dtype, workspace, disabled, can_join)
        self.w8a8 = FeedForwardGemms(spec, self.gemms)
        on_triton = PersistentTile.kernel in self.down.disabled
        self._replaces_triton = on_triton and self.w8a8.kernels == {sm90_gemm.NAME}

    def map_stacks(self, function: Callable[[Tensor], Tensor]) -> None:
        super().map_stacks(function)
        for gemm in (*self.w8a8.gate_up, self.w8a8.down):
            gemm.weight = gemm.w8a16.weight

    def unrounded_tokens(self, top_k: int = 1) -> int:
        """The largest batch that stays W8A16. It is a power of two, as the self-check's are."""
        return experts_w8a16_tokens(self.down.num_experts, top_k, self._replaces_triton)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        is_small = num_tokens <= self.unrounded_tokens(top_k)
        return super().kernels_for(num_tokens, top_k) if is_small else self.w8a8.kernels

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if len(x) <= self.unrounded_tokens(topk_ids.shape[1]):
            return super().__call__(x, topk_ids, topk_weights)
        routes = self.local.routes(topk_ids, topk_weights, sort=True)
        return sum_routes(self.w8a8(x, routes), routes)
