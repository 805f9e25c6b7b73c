"""Linear layers, MLPs and experts on the `dequant` kernels. Their reference is reference/matmul.py.

`disabled` names kernels that a layer must neither launch nor compile: any of
"sm90_persistent_gemm", "sm90_gemv", "moe_gemv" and "dense_gemv". `grouped_gemm` takes everything.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.gemm.common import (
    CanJoin,
    bucket,
    concat_outputs,
    gate_up_projections,
    linear_projections,
)
from nibble.kernels.gemm.dequant import (
    dense_gemv,
    grouped_gemm,
    moe_gemv,
    sm90_gemv,
    sm90_persistent_gemm,
)
from nibble.kernels.gemm.dequant.heuristics import Problem, choose_tile
from nibble.kernels.gemm.dequant.layout import can_join, pack
from nibble.kernels.gemm.dequant.neighbours import neighbours
from nibble.kernels.gemm.dequant.tiles import AnyTile, GemvTile, PersistentTile, RegisterGemvTile
from nibble.kernels.gemm.packing import STRIP
from nibble.kernels.moe.permute import LocalExperts, Routes, sum_routes
from nibble.kernels.runtime.timed_tiles import timed_tile
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation, FeedForward, PendingNorm
from nibble.kernels.weight import Format, QuantWeight

# Up to this many tokens, an unquantized layer gains more from PDL than from the vendor's BLAS.
PLAIN_TRITON_TOKENS = 32
_GEMVS = GemvTile, RegisterGemvTile  # These need no sort, and sum a token's routes themselves.


class Gemm:
    """One GEMM launch: projections of one input side by side, or gate and up with an activation."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
        activation: Activation | None = None,
        num_experts: int = 1,
        down: bool = False,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        gated = activation is not None and len(weights) == 2
        self.weight = pack(weights, biases, dtype, gated)
        self.activation, self.num_experts, self.down = activation, num_experts, down
        self.workspace, self.nbytes = workspace, self.weight.nbytes
        self.dtype, self.device, self.disabled = dtype, self.weight.codes.device, disabled
        on_hopper = sm90_persistent_gemm.is_available(self.device)
        for tile, module in (PersistentTile, sm90_persistent_gemm), (RegisterGemvTile, sm90_gemv):
            if not on_hopper or any(module.unsupported(weight, dtype) for weight in weights):
                self.disabled |= {tile.kernel}
        self.can_fuse = False  # `Experts` sets this, once it has all of its GEMMs.
        self.forced_tile: AnyTile | None = None  # The tuner sets this.
        self._tiles: dict[tuple[int, int], tuple[AnyTile, str, Callable[[], list[AnyTile]]]] = {}

    @property
    def gemms(self) -> list["Gemm"]:
        """Every layer lists its GEMMs, for the tuner."""
        return [self]

    def problem(self, top_k: int) -> Problem:
        return Problem(
            self.weight.layout, self.num_experts, top_k, self.down, self.can_fuse, self.disabled
        )

    def tile(self, num_tokens: int, top_k: int = 1) -> AnyTile:
        """The tile for such a batch, which also decides the kernel."""
        if self.forced_tile:
            return self.forced_tile
        tokens = bucket(num_tokens)
        if (tokens, top_k) not in self._tiles:
            problem = self.problem(top_k)
            arguments = problem, tokens, self.device, self.dtype
            name, rivals = f"{problem.key}, {tokens} tokens", partial(neighbours, *arguments)
            self._tiles[tokens, top_k] = choose_tile(*arguments), name, rivals
        return timed_tile(*self._tiles[tokens, top_k])

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        return frozenset({self.tile(num_tokens, top_k).kernel})

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        tile = self.tile(len(x)) if routes is None else self.tile(*routes.topk_ids.shape)
        weight, activation, down = self.weight, self.activation, self.down
        if isinstance(tile, GemvTile):
            return moe_gemv.launch(x, weight, tile, activation, routes, down)
        if isinstance(tile, RegisterGemvTile):
            return sm90_gemv.launch(x, weight, tile, activation, routes, down)
        if isinstance(tile, PersistentTile):
            return sm90_persistent_gemm.launch(
                x, weight, tile, self.workspace, activation, routes, down
            )
        return grouped_gemm.launch(x, weight, tile, self.workspace, activation, routes, down)


class PlainGemm:
    """Unquantized dense projections. A single matrix is not copied, so a tied one stays shared."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        matrices = [weight.codes.to(dtype) for weight in weights]
        self.matrix = (matrices[0] if len(matrices) == 1 else torch.cat(matrices)).contiguous()
        self.bias: Tensor | None = None
        if any(bias is not None for bias in biases):
            pairs = zip(matrices, biases, strict=True)
            self.bias = torch.cat(
                [m.new_zeros(len(m)) if b is None else b.to(dtype) for m, b in pairs]
            )
        self.nbytes, self.disabled = self.matrix.nbytes, disabled
        self.gemms: list[Gemm] = []
        if len(self.matrix) % STRIP == 0:  # Otherwise packing would pad, and so copy, the matrix.
            weight = QuantWeight(Format.PLAIN, self.matrix)
            self.gemms = [Gemm([weight], [self.bias], dtype, workspace, disabled=disabled)]

    def _uses_dense_gemv(self, num_tokens: int) -> bool:
        return dense_gemv.NAME not in self.disabled and dense_gemv.suits(num_tokens, self.matrix)

    def _uses_gemm(self, num_tokens: int) -> bool:
        return bool(self.gemms) and num_tokens <= PLAIN_TRITON_TOKENS

    def kernels_for(self, num_tokens: int) -> frozenset[str]:
        if self._uses_dense_gemv(num_tokens):
            return frozenset({dense_gemv.NAME})
        if self._uses_gemm(num_tokens):
            return self.gemms[0].kernels_for(num_tokens)
        return frozenset()

    def __call__(self, x: Tensor) -> Tensor:
        if self._uses_dense_gemv(len(x)):
            return dense_gemv.launch(x, self.matrix, self.bias)
        if self._uses_gemm(len(x)):
            return self.gemms[0](x)
        return F.linear(x, self.matrix, self.bias)


class Linear:
    """Several projections of one input, side by side. Neighbours of one kind share a GEMM."""

    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
        can_join: CanJoin = can_join,
    ) -> None:
        self.parts: list[Gemm | PlainGemm] = []
        for joined, joined_biases in linear_projections(weights, biases, can_join):
            kind = PlainGemm if joined[0].format is Format.PLAIN else Gemm
            self.parts.append(kind(joined, joined_biases, dtype, workspace, disabled=disabled))
        self.gemms = [gemm for part in self.parts for gemm in part.gemms]
        self.nbytes = sum(part.nbytes for part in self.parts)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset().union(*(part.kernels_for(num_tokens) for part in self.parts))

    def __call__(self, x: Tensor) -> Tensor:
        return concat_outputs([part(x) for part in self.parts])

    def fuses_norm(self, num_tokens: int) -> bool:
        """Whether `after_norm` takes such a batch.

        The kernel applies the norm's weight before its factor, which float16 might not survive.
        """
        is_one_gemv = self.kernels_for(num_tokens) == {RegisterGemvTile.kernel}
        return is_one_gemv and len(self.parts) == 1 and self.gemms[0].dtype == torch.bfloat16

    def after_norm(self, norm: PendingNorm) -> Tensor:
        """Evaluate a norm, and multiply its result, in one launch."""
        (gemm,) = self.gemms
        tile = gemm.tile(len(norm.x))
        assert isinstance(tile, RegisterGemvTile)
        return sm90_gemv.launch(norm, gemm.weight, tile)


class GateUp:
    """activation(gate(x), up(x)). It is one GEMM, unless gate and up differ in kind."""

    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        num_experts: int,
        disabled: frozenset[str],
        can_join: CanJoin,
    ) -> None:
        self.activation = spec.activation
        groups = gate_up_projections(spec, can_join)
        in_epilogue = spec.activation if len(groups) == 1 else None
        self.gemms = [
            Gemm(*group, dtype, workspace, in_epilogue, num_experts, disabled=disabled)
            for group in groups
        ]
        self.nbytes = sum(gemm.nbytes for gemm in self.gemms)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        if len(self.gemms) == 1:
            return self.gemms[0](x, routes)
        gate, up = (gemm(x, routes).float() for gemm in self.gemms)
        return self.activation.apply(gate, up).to(x.dtype)


class MLP:
    """A dense feed-forward block: down(activation(gate(x), up(x)))."""

    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
        can_join: CanJoin = can_join,
    ) -> None:
        self.gate_up = GateUp(spec, dtype, workspace, 1, disabled, can_join)
        self.down = Linear([spec.down], [spec.down_bias], dtype, workspace, disabled)
        self.gemms = [*self.gate_up.gemms, *self.down.gemms]
        self.nbytes = self.gate_up.nbytes + self.down.nbytes

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        gate_up = (gemm.kernels_for(num_tokens) for gemm in self.gate_up.gemms)
        return self.down.kernels_for(num_tokens).union(*gate_up)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x))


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
        can_join: CanJoin = can_join,
    ) -> None:
        self.gate_up = GateUp(spec, dtype, workspace, num_experts, disabled, can_join)
        self.down = Gemm(
            [spec.down], [spec.down_bias], dtype, workspace, None, num_experts, True, disabled
        )
        self.gemms = [*self.gate_up.gemms, self.down]
        self.nbytes = self.gate_up.nbytes + self.down.nbytes
        self.local = LocalExperts(local_experts, num_experts, self.down.device)
        can_fuse = sm90_persistent_gemm.can_fuse([gemm.weight.layout for gemm in self.gemms], dtype)
        for gemm in self.gemms:
            gemm.can_fuse = can_fuse

    def map_stacks(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each large tensor [E, ...], before the first call, to offload the experts."""
        for gemm in self.gemms:
            stacks = {name: getattr(gemm.weight, name) for name in ("codes", "scales", "zeros")}
            mapped: dict[str, Any] = {n: function(t) for n, t in stacks.items() if t is not None}
            gemm.weight = replace(gemm.weight, **mapped)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset(gemm.tile(num_tokens, top_k).kernel for gemm in self.gemms)

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        tiles = [gemm.tile(*topk_ids.shape) for gemm in self.gemms]
        up, tile = self.gemms[0], tiles[0]
        if self.down.can_fuse and isinstance(tile, PersistentTile) and tile == tiles[1]:
            sort = sm90_persistent_gemm.needs_sorting(topk_ids, tile)
            routes = self.local.routes(topk_ids, topk_weights, sort)
            y = sm90_persistent_gemm.launch(
                x, up.weight, tile, up.workspace, up.activation, routes, fused_down=self.down.weight
            )
        else:
            sort = not all(isinstance(tile, _GEMVS) for tile in tiles)
            routes = self.local.routes(topk_ids, topk_weights, sort)
            y = self.down(self.gate_up(x, routes), routes)
        return y if isinstance(tiles[-1], _GEMVS) else sum_routes(y, routes)  # A GEMV has summed.
