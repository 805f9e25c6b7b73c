"""Linear layers, MLPs and experts in plain torch.

With `round_activations`, each matrix first fake-quantizes its inputs as its scheme describes.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.reference.rounding import round_inputs
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

# Without 16-bit matrix instructions, torch's CPU matmul is slow for all but a few tokens, and
# converting the weight to float32 first is quicker.
UPCAST_FROM_TOKENS = 6


class Matrices:
    """One weight matrix, or one for each expert.

    The CPU dequantizes them once. A GPU dequantizes at each use, to save memory.
    """

    def __init__(
        self, weight: QuantWeight, bias: Tensor | None, dtype: torch.dtype, rounds: bool = False
    ) -> None:
        if weight.codes.dim() == 2:
            weight = weight.map(lambda tensor: tensor[None])
            bias = None if bias is None else bias[None]
        self.dtype = dtype
        self.biases = None if bias is None else bias.float()
        self.nbytes = weight.nbytes
        self.weights = [weight.expert(e) for e in range(len(weight.codes))]
        # Quantizing activations needs a weight's scheme, K and input scale, but none of its rows.
        rounds = rounds and weight.activation_bits < 16
        self.input_quant = weight.rows(slice(0)).map(Tensor.clone) if rounds else None
        self.global_scales: list[float] | None = None
        if weight.codes.is_cpu:
            # Without its global scale an FP4 value is exact in 16 bits, so that is applied last.
            if weight.global_scale is not None:
                self.global_scales = weight.global_scale.tolist()
            inner = (replace(matrix, global_scale=None) for matrix in self.weights)
            self.weights = [
                QuantWeight(Format.PLAIN, m.dequantize(dtype).contiguous()) for m in inner
            ]
            self.nbytes = sum(matrix.nbytes for matrix in self.weights)

    def __call__(self, x: Tensor, expert: int = 0) -> Tensor:
        """x [T, K] times the transposed matrix, as float32 [T, N]."""
        if self.input_quant is not None:
            x = round_inputs(x, self.input_quant.expert(expert))
        matrix = self.weights[expert].dequantize(x.dtype if self.input_quant else self.dtype)
        slow = x.is_cpu and len(x) >= UPCAST_FROM_TOKENS and not _cpu_has_fast_matmul(self.dtype)
        may_overflow = self.global_scales is not None and self.dtype == torch.float16
        if slow or may_overflow:
            y = F.linear(x.float(), matrix.float())
        else:
            y = F.linear(x, matrix).float()
        if self.global_scales:
            y *= self.global_scales[expert]
        return y if self.biases is None else y + self.biases[expert]

    def matvec_each(self, rows: Sequence[Tensor], experts: list[int]) -> Tensor:
        """Multiply each row by its own expert's matrix, in few calls, which are slow on a CPU."""
        pairs = zip(rows, experts, strict=True)
        if self.input_quant or not rows[0].is_cpu or self.dtype == torch.float16:
            return torch.cat([self(row[None], expert) for row, expert in pairs])
        y = torch.stack(
            [torch.mv(self.weights[expert].codes, row) for row, expert in pairs]
        ).float()
        if self.global_scales:
            y *= torch.tensor([[self.global_scales[expert]] for expert in experts])
        return y if self.biases is None else y + self.biases[experts]


class Linear:
    """Several linear layers on one input, with their outputs concatenated."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        round_activations: bool = False,
    ) -> None:
        self.parts = [
            Matrices(w, b, dtype, round_activations) for w, b in zip(weights, biases, strict=True)
        ]
        self.nbytes = sum(part.nbytes for part in self.parts)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)).to(x.dtype)


class MLP:
    def __init__(
        self, spec: FeedForward, dtype: torch.dtype, round_activations: bool = False
    ) -> None:
        matrices = functools.partial(Matrices, dtype=dtype, rounds=round_activations)
        self.gate = None if spec.gate is None else matrices(spec.gate, spec.gate_bias)
        self.up = matrices(spec.up, spec.up_bias)
        self.down = matrices(spec.down, spec.down_bias)
        self.activation = spec.activation
        self.nbytes = sum(part.nbytes for part in (self.gate, self.up, self.down) if part)

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward_expert(x, 0).to(x.dtype)

    def forward_expert(self, x: Tensor, expert: int) -> Tensor:
        gate = None if self.gate is None else self.gate(x, expert)
        return self.down(self.activation.apply(gate, self.up(x, expert)).to(x.dtype), expert)


class Experts:
    """The routed experts that this rank holds, run one at a time."""

    def __init__(
        self,
        spec: FeedForward,
        held: Sequence[int],
        dtype: torch.dtype,
        round_activations: bool = False,
    ) -> None:
        self.mlp = MLP(spec, dtype, round_activations)
        self.index = {expert: index for index, expert in enumerate(held)}
        self.nbytes = self.mlp.nbytes

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if len(x) == 1:
            return self._one_token(x, ids[0].tolist(), weights)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(self.index.keys() & set(ids.flatten().tolist())):
            tokens, choices = torch.where(ids == expert)
            y = self.mlp.forward_expert(x[tokens], self.index[expert])
            out.index_add_(0, tokens, y * weights[tokens, choices, None])
        return out.to(x.dtype)

    def _one_token(self, x: Tensor, ids: list[int], weights: Tensor) -> Tensor:
        choices = [choice for choice, expert in enumerate(ids) if expert in self.index]
        if not choices:
            return torch.zeros_like(x)
        mlp, rows, experts = self.mlp, [x[0]] * len(choices), [self.index[ids[p]] for p in choices]
        gate = None if mlp.gate is None else mlp.gate.matvec_each(rows, experts)
        inner = mlp.activation.apply(gate, mlp.up.matvec_each(rows, experts)).to(x.dtype)
        return (weights[:, choices] @ mlp.down.matvec_each(inner.unbind(), experts)).to(x.dtype)


@functools.cache
def _cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32
