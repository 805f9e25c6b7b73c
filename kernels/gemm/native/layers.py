"""Linear layers, MLPs and experts in W4A4. Their twins are reference/matmul.py's, rounding.

A layer's weights are all NVFP4 or all MXFP4. Each expert and projection keeps its own scales.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.kernels.gemm.native.launchers import are_few, multiply, multiply_few
from nibble.kernels.gemm.native.layout import Packed, Rounded, pack, round_alike
from nibble.kernels.gemm.native.rounding import round_rows
from nibble.kernels.moe.permute import Routes, sort_routes, sum_routes
from nibble.kernels.reference.matmul import activate
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import QuantWeight


class Product:
    """Weights that share one rounded input, and so one launch."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        workspace: Workspace,
        gated: bool = False,
    ) -> None:
        self.weight, self.workspace = pack(weights, biases, gated), workspace
        scales = self.weight.input_scale
        self.one_input_scale = scales.is_meta or bool((scales == scales[0]).all())

    def _round(self, x: Tensor, routes: Routes | None) -> Rounded:
        """Each row once, unless it is a token whose experts differ in their input scales."""
        row, scales = self.weight.form.row, self.weight.input_scale
        if routes is None or self.one_input_scale:
            return round_rows(x, row, scales)
        return round_rows(x, row, scales, routes.ids.view(len(x), -1), routes.index)

    def __call__(
        self,
        x: Tensor | Rounded,
        dtype: torch.dtype,
        routes: Routes | None = None,
        *,
        activation: Activation | None = None,
        then: Packed | None = None,
        summed: bool = False,
    ) -> tuple[Tensor, ...]:
        """See `multiply_few`. Routes are left unsorted if they are few."""
        num_rows = len(x if isinstance(x, Tensor) else x.codes)
        if routes.order is None if routes else are_few(num_rows):
            return multiply_few(
                x,
                self.weight,
                dtype,
                self.workspace,
                routes,
                activation=activation,
                then=then,
                summed=summed,
            )
        # In the product, each block of 128 rows and each of a token's experts would round again.
        rounded = self._round(x, routes) if isinstance(x, Tensor) else x
        out = multiply(
            rounded, self.weight, dtype, self.workspace, routes, activation=activation, then=then
        )
        if routes and summed:
            return (sum_routes(out[0], routes.ids, routes.weights, routes.index),)
        return out


class Linear:
    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
    ) -> None:
        if all(round_alike(weights[0], weight) for weight in weights[1:]):
            self.launches = [Product(weights, biases, workspace)]
        else:
            self.launches = [
                Product([w], [b], workspace) for w, b in zip(weights, biases, strict=True)
            ]
        self.dtype = dtype
        self.nbytes = sum(product.weight.nbytes for product in self.launches)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [product(x, self.dtype)[0] for product in self.launches]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class MLP:
    """The first product ends by rounding its outputs for the second, which reads them as FP4."""

    def __init__(self, spec: FeedForward, dtype: torch.dtype, workspace: Workspace) -> None:
        if spec.gate is None:
            self.inner = [Product([spec.up], [spec.up_bias], workspace)]
        elif round_alike(spec.gate, spec.up):
            self.inner = [
                Product([spec.gate, spec.up], [spec.gate_bias, spec.up_bias], workspace, gated=True)
            ]
        else:
            self.inner = [
                Product([spec.gate], [spec.gate_bias], workspace),
                Product([spec.up], [spec.up_bias], workspace),
            ]
        self.down = Product([spec.down], [spec.down_bias], workspace)
        self.activation, self.dtype = spec.activation, dtype
        self.nbytes = sum(product.weight.nbytes for product in (*self.inner, self.down))

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        return self.down(self._inner(x, routes), self.dtype, routes, summed=True)[0]

    def _inner(self, x: Tensor, routes: Routes | None) -> Tensor | Rounded:
        if len(self.inner) == 2:
            gate, up = (product(x, torch.float32, routes)[0] for product in self.inner)
            return activate(gate, up, self.activation).to(self.dtype)
        first, then = self.inner[0], self.down.weight
        return Rounded(*first(x, self.dtype, routes, activation=self.activation, then=then))


class Experts:
    def __init__(
        self,
        spec: FeedForward,
        held: Sequence[int],
        num_experts: int,
        dtype: torch.dtype,
        workspace: Workspace,
    ) -> None:
        self.mlp = MLP(spec, dtype, workspace)
        self.nbytes, self.num_experts = self.mlp.nbytes, num_experts
        self.held = torch.tensor(held, dtype=torch.int32, device=spec.down.codes.device)
        self.index: Tensor | None = None
        if list(held) != list(range(num_experts)):
            places = {expert: place for place, expert in enumerate(held)}
            self.index = self.held.new_tensor([places.get(e, -1) for e in range(num_experts)])

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes = Routes(ids.contiguous(), weights.contiguous(), self.index)
        if not are_few(len(x), ids.shape[1], self.num_experts):
            routes.order, routes.counts = sort_routes(routes.ids, self.held)
        return self.mlp(x, routes)
