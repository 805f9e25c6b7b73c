"""Linear layers, MLPs and experts in W4A4. Their twins are reference/matmul.py's, rounding.

A layer's weights are all NVFP4 or all MXFP4. Each expert and projection keeps its own scales.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.kernels.dequant.launchers import Routes
from nibble.kernels.dequant.routes import sort_routes, sum_routes
from nibble.kernels.native.launchers import multiply
from nibble.kernels.native.layout import Rounded, pack, round_alike
from nibble.kernels.native.rounding import round_rows
from nibble.kernels.reference.matmul import activate
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight


class Product:
    """Weights that share one rounded input, and so one launch."""

    def __init__(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None], gated: bool = False
    ) -> None:
        self.weight = pack(weights, biases, gated)
        scales = self.weight.input_scale
        self.one_input_scale = scales.is_meta or bool((scales == scales[0]).all())

    def round(self, x: Tensor, routes: Routes | None = None) -> Rounded:
        """Each row once, unless it is a token whose experts differ in their input scales."""
        row, scales = self.weight.form.row, self.weight.input_scale
        if routes is None or self.one_input_scale:
            return round_rows(x, row, scales)
        return round_rows(x, row, scales, routes.ids.view(len(x), -1), routes.index)

    def __call__(self, x: Tensor, dtype: torch.dtype, routes: Routes | None = None) -> Tensor:
        return multiply(self.round(x, routes), self.weight, dtype, routes)[0]


class Linear:
    def __init__(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None], dtype: torch.dtype
    ) -> None:
        if all(round_alike(weights[0], weight) for weight in weights[1:]):
            self.launches = [Product(weights, biases)]
        else:
            self.launches = [Product([w], [b]) for w, b in zip(weights, biases, strict=True)]
        self.dtype = dtype
        self.nbytes = sum(product.weight.nbytes for product in self.launches)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [product(x, self.dtype) for product in self.launches]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class MLP:
    """The first product ends by rounding its outputs for the second, which reads them as FP4."""

    def __init__(self, spec: FeedForward, dtype: torch.dtype) -> None:
        if spec.gate is None:
            self.inner = [Product([spec.up], [spec.up_bias])]
        elif round_alike(spec.gate, spec.up):
            self.inner = [Product([spec.gate, spec.up], [spec.gate_bias, spec.up_bias], gated=True)]
        else:
            self.inner = [
                Product([spec.gate], [spec.gate_bias]),
                Product([spec.up], [spec.up_bias]),
            ]
        self.down = Product([spec.down], [spec.down_bias])
        self.activation, self.dtype = spec.activation, dtype
        self.nbytes = sum(product.weight.nbytes for product in (*self.inner, self.down))

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        return multiply(self._inner(x, routes), self.down.weight, self.dtype, routes)[0]

    def _inner(self, x: Tensor, routes: Routes | None) -> Rounded:
        if len(self.inner) == 2:
            gate, up = (product(x, torch.float32, routes) for product in self.inner)
            return self.down.round(activate(gate, up, self.activation).to(self.dtype), routes)
        first, then = self.inner[0], self.down.weight
        rounded = first.round(x, routes)
        return Rounded(
            *multiply(
                rounded, first.weight, self.dtype, routes, activation=self.activation, then=then
            )
        )


class Experts:
    def __init__(
        self, spec: FeedForward, held: Sequence[int], num_experts: int, dtype: torch.dtype
    ) -> None:
        self.mlp = MLP(spec, dtype)
        self.nbytes = self.mlp.nbytes
        self.held = torch.tensor(held, dtype=torch.int32, device=spec.down.codes.device)
        self.index: Tensor | None = None
        if list(held) != list(range(num_experts)):
            places = {expert: place for place, expert in enumerate(held)}
            self.index = self.held.new_tensor([places.get(e, -1) for e in range(num_experts)])

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids, weights = ids.contiguous(), weights.contiguous()
        routes = Routes(ids, weights, self.index, *sort_routes(ids, self.held))
        return sum_routes(self.mlp(x, routes), ids, weights, self.index)
