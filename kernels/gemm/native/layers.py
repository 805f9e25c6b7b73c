"""Linear layers, MLPs and experts in W4A4. Their twins are reference/matmul.py's, rounding.

A layer's weights are all NVFP4 or all MXFP4. Each expert and projection keeps its own scales.
With "native_small_m" in `disabled`, the main GEMM serves small batches too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.kernels.gemm.native.launchers import are_few, multiply, multiply_few
from nibble.kernels.gemm.native.layout import Packed, Rounded, pack, round_alike
from nibble.kernels.gemm.native.rounding import round_rows
from nibble.kernels.moe.permute import Routes, sort_routes, sum_routes
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import QuantWeight

GEMM, SMALL_M_GEMM = "native", "native_small_m"  # the kernels' names


def _kernel_for(
    disabled: frozenset[str], num_tokens: int, top_k: int = 1, num_experts: int = 1
) -> str:
    small = SMALL_M_GEMM not in disabled and are_few(num_tokens, top_k, num_experts)
    return SMALL_M_GEMM if small else GEMM


class Product:
    """Weights that share one rounded input, and so one launch."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        workspace: Workspace,
        disabled: frozenset[str],
        gated: bool = False,
    ) -> None:
        self.weight, self.workspace = pack(weights, biases, gated), workspace
        self.disabled = disabled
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
        if routes is None:
            num_tokens = len(x if isinstance(x, Tensor) else x.codes)
            small_m = _kernel_for(self.disabled, num_tokens) == SMALL_M_GEMM
        else:
            small_m = routes.order is None
        if small_m:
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
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        if all(round_alike(weights[0], weight) for weight in weights[1:]):
            self.launches = [Product(weights, biases, workspace, disabled)]
        else:
            self.launches = [
                Product([w], [b], workspace, disabled) for w, b in zip(weights, biases, strict=True)
            ]
        self.dtype, self.disabled = dtype, disabled
        self.nbytes = sum(product.weight.nbytes for product in self.launches)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({_kernel_for(self.disabled, num_tokens)})

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [product(x, self.dtype)[0] for product in self.launches]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class MLP:
    """The first product ends by rounding its outputs for the second, which reads them as FP4."""

    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        if spec.gate is None:
            self.inner = [Product([spec.up], [spec.up_bias], workspace, disabled)]
        elif round_alike(spec.gate, spec.up):
            self.inner = [
                Product(
                    [spec.gate, spec.up],
                    [spec.gate_bias, spec.up_bias],
                    workspace,
                    disabled,
                    gated=True,
                )
            ]
        else:
            self.inner = [
                Product([spec.gate], [spec.gate_bias], workspace, disabled),
                Product([spec.up], [spec.up_bias], workspace, disabled),
            ]
        self.down = Product([spec.down], [spec.down_bias], workspace, disabled)
        self.activation, self.dtype, self.disabled = spec.activation, dtype, disabled
        self.nbytes = sum(product.weight.nbytes for product in (*self.inner, self.down))

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({_kernel_for(self.disabled, num_tokens)})

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        return self.down(self._inner(x, routes), self.dtype, routes, summed=True)[0]

    def _inner(self, x: Tensor, routes: Routes | None) -> Tensor | Rounded:
        if len(self.inner) == 2:
            gate, up = (product(x, torch.float32, routes)[0] for product in self.inner)
            return self.activation.apply(gate, up).to(self.dtype)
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
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        self.mlp = MLP(spec, dtype, workspace, disabled)
        self.nbytes, self.num_experts = self.mlp.nbytes, num_experts
        self.held = torch.tensor(held, dtype=torch.int32, device=spec.down.codes.device)
        self.index: Tensor | None = None
        if list(held) != list(range(num_experts)):
            places = {expert: place for place, expert in enumerate(held)}
            self.index = self.held.new_tensor([places.get(e, -1) for e in range(num_experts)])

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({_kernel_for(self.mlp.disabled, num_tokens, top_k, self.num_experts)})

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes = Routes(ids.contiguous(), weights.contiguous(), self.index)
        if GEMM in self.kernels_for(*ids.shape):
            routes.order, routes.counts = sort_routes(routes.ids, self.held)
        return self.mlp(x, routes)
