"""Linear layers, MLPs and experts in W4A4. Their reference is reference/matmul.py, with rounding.

A layer's weights are all NVFP4 or all MXFP4. Each expert and projection keeps its own scales.
With "native_small_m" in `disabled`, the main GEMM serves small batches too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nibble.kernels.gemm.common import concat_outputs, gate_up_projections
from nibble.kernels.gemm.native.launchers import is_small_m, launch, launch_small_m
from nibble.kernels.gemm.native.layout import Fp4Activations, PackedWeight, pack, same_input_scale
from nibble.kernels.gemm.native.quantize_activations import quantize_rows
from nibble.kernels.moe.permute import LocalExperts, Routes, sum_routes
from nibble.kernels.runtime.target import target
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import QuantWeight

GEMM, SMALL_M_GEMM = "native", "native_small_m"  # the kernels' names


def _kernel_for(
    disabled: frozenset[str],
    num_tokens: int,
    top_k: int = 1,
    num_experts: int = 1,
    most_routes: float = 0.5,
) -> str:
    small = SMALL_M_GEMM not in disabled and is_small_m(num_tokens, top_k, num_experts, most_routes)
    return SMALL_M_GEMM if small else GEMM


class Gemm:
    """One GEMM launch, for weights that share a quantized input."""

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
        self.uniform_input_scale = scales.is_meta or bool((scales == scales[0]).all())

    def _quantize(self, x: Tensor, routes: Routes | None) -> Fp4Activations:
        """Quantize each row once, or once for each route if the experts' input scales differ."""
        row, scales = self.weight.layout.row, self.weight.input_scale
        if routes is None or self.uniform_input_scale:
            return quantize_rows(x, row, scales)
        return quantize_rows(x, row, scales, routes.topk_ids.view(len(x), -1), routes.expert_map)

    def __call__(
        self,
        x: Tensor | Fp4Activations,
        dtype: torch.dtype,
        routes: Routes | None = None,
        *,
        activation: Activation | None = None,
        next_weight: PackedWeight | None = None,
        summed: bool = False,
    ) -> tuple[Tensor, ...]:
        """Launch the kernel that suits the batch. Unsorted routes go to the small-M kernel."""
        if routes is None:
            num_tokens = len(x if isinstance(x, Tensor) else x.codes)
            small_m = _kernel_for(self.disabled, num_tokens) == SMALL_M_GEMM
        else:
            small_m = routes.sorted_routes is None
        if small_m:
            return launch_small_m(
                x,
                self.weight,
                dtype,
                self.workspace,
                routes,
                activation=activation,
                next_weight=next_weight,
                summed=summed,
            )
        # Inside the GEMM, the quantization would repeat for each tile of N and each expert.
        quantized = self._quantize(x, routes) if isinstance(x, Tensor) else x
        out = launch(
            quantized,
            self.weight,
            dtype,
            self.workspace,
            routes,
            activation=activation,
            next_weight=next_weight,
        )
        if routes and summed:
            return (sum_routes(out[0], routes),)
        return out


class Linear:
    """Several projections of one input, side by side. With one input scale they share a GEMM."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        if all(same_input_scale(weights[0], weight) for weight in weights[1:]):
            self.gemms = [Gemm(weights, biases, workspace, disabled)]
        else:
            self.gemms = [
                Gemm([w], [b], workspace, disabled) for w, b in zip(weights, biases, strict=True)
            ]
        self.dtype, self.disabled = dtype, disabled
        self.nbytes = sum(gemm.weight.nbytes for gemm in self.gemms)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({_kernel_for(self.disabled, num_tokens)})

    def __call__(self, x: Tensor) -> Tensor:
        return concat_outputs([gemm(x, self.dtype)[0] for gemm in self.gemms])


class MLP:
    """A feed-forward block. The gate/up GEMM's epilogue quantizes its output for the down GEMM."""

    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        self.gate_up = [
            Gemm(weights, biases, workspace, disabled, gated=len(weights) == 2)
            for weights, biases in gate_up_projections(spec, same_input_scale)
        ]
        self.down = Gemm([spec.down], [spec.down_bias], workspace, disabled)
        self.activation, self.dtype, self.disabled = spec.activation, dtype, disabled
        self.nbytes = sum(gemm.weight.nbytes for gemm in (*self.gate_up, self.down))

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({_kernel_for(self.disabled, num_tokens)})

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        return self.down(self._activations(x, routes), self.dtype, routes, summed=True)[0]

    def _activations(self, x: Tensor, routes: Routes | None) -> Tensor | Fp4Activations:
        if len(self.gate_up) == 2:
            gate, up = (gemm(x, torch.float32, routes)[0] for gemm in self.gate_up)
            return self.activation.apply(gate, up).to(self.dtype)
        first, next_weight = self.gate_up[0], self.down.weight
        return Fp4Activations(
            *first(x, self.dtype, routes, activation=self.activation, next_weight=next_weight)
        )


class Experts:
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
        self.mlp = MLP(spec, dtype, workspace, disabled)
        self.nbytes, self.num_experts = self.mlp.nbytes, num_experts
        self.local = LocalExperts(local_experts, num_experts, spec.down.codes.device)
        self._most_routes = target(spec.down.codes.device).unsorted_routes_per_expert

    def map_stacks(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each large tensor [E, ...], before the first call, to offload the experts."""
        for gemm in (*self.mlp.gate_up, self.mlp.down):
            codes, scales = function(gemm.weight.codes), function(gemm.weight.scales)
            gemm.weight = replace(gemm.weight, codes=codes, scales=scales)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset(
            {_kernel_for(self.mlp.disabled, num_tokens, top_k, self.num_experts, self._most_routes)}
        )

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        sort = GEMM in self.kernels_for(*topk_ids.shape)
        return self.mlp(x, self.local.routes(topk_ids, topk_weights, sort))
