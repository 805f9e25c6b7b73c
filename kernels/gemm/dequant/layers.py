"""Linear layers, MLPs and experts on the Triton kernels. Their twins are in reference/matmul.py.

`disabled` names kernels that a layer must neither launch nor compile: any of
"sm90_persistent_gemm", "moe_gemv" and "dense_gemv". `grouped_gemm` takes everything.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.gemm.dequant import dense_gemv, sm90_persistent_gemm
from nibble.kernels.gemm.dequant.heuristics import Problem, bucket, choose_tile
from nibble.kernels.gemm.dequant.launchers import multiply
from nibble.kernels.gemm.dequant.layout import STRIP, can_join, pack
from nibble.kernels.gemm.dequant.tiles import AnyTile, GemvTile, PersistentTile
from nibble.kernels.moe.permute import Routes, sort_routes, sum_routes
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight

# Up to here a 16-bit layer gains more from dependent launch than from the vendor's library.
PLAIN_TRITON_TOKENS = 32


class Product:
    """One launch: joinable weights side by side, or a gate and its up with their activation."""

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
        supported = not any(sm90_persistent_gemm.unsupported(w, dtype) for w in weights)
        if not (supported and sm90_persistent_gemm.is_available(self.device)):
            self.disabled |= {PersistentTile.kernel}
        self.can_pair = False  # `Experts` knows, once it has all of its products
        self.forced_tile: AnyTile | None = None  # while tuning
        self._tiles: dict[tuple[int, int], AnyTile] = {}

    @property
    def products(self) -> list["Product"]:
        return [self]

    def problem(self, top_k: int) -> Problem:
        return Problem(
            self.weight.form, self.num_experts, top_k, self.down, self.can_pair, self.disabled
        )

    def tile(self, num_tokens: int, top_k: int = 1) -> AnyTile:
        key = bucket(num_tokens), top_k
        if key not in self._tiles:
            self._tiles[key] = choose_tile(self.problem(top_k), key[0], self.device, self.dtype)
        return self.forced_tile or self._tiles[key]

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        return frozenset({self.tile(num_tokens, top_k).kernel})

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        tile = self.tile(len(x)) if routes is None else self.tile(*routes.ids.shape)
        return multiply(x, self.weight, tile, self.workspace, self.activation, routes, self.down)


class PlainProduct:
    """A 16-bit dense layer. It copies a lone matrix in no case, so a tied one stays shared."""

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
        self.products: list[Product] = []
        if len(self.matrix) % STRIP == 0:
            self.products = [
                Product(
                    [QuantWeight(Format.PLAIN, self.matrix)],
                    [self.bias],
                    dtype,
                    workspace,
                    disabled=disabled,
                )
            ]

    def _uses_gemv(self, num_tokens: int) -> bool:
        return dense_gemv.NAME not in self.disabled and dense_gemv.takes(num_tokens, self.matrix)

    def _uses_product(self, num_tokens: int) -> bool:
        return bool(self.products) and num_tokens <= PLAIN_TRITON_TOKENS

    def kernels_for(self, num_tokens: int) -> frozenset[str]:
        if self._uses_gemv(num_tokens):
            return frozenset({dense_gemv.NAME})
        if self._uses_product(num_tokens):
            return self.products[0].kernels_for(num_tokens)
        return frozenset()

    def __call__(self, x: Tensor) -> Tensor:
        if self._uses_gemv(len(x)):
            return dense_gemv.multiply(x, self.matrix, self.bias)
        if self._uses_product(len(x)):
            return self.products[0](x)
        return F.linear(x, self.matrix, self.bias)


class Linear:
    def __init__(
        self,
        weights: Sequence[QuantWeight],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        runs: list[tuple[list[QuantWeight], list[Tensor | None]]] = []
        for weight, bias in zip(weights, biases, strict=True):
            if not runs or not can_join(runs[-1][0][0], weight):
                runs.append(([], []))
            runs[-1][0].append(weight)
            runs[-1][1].append(bias)
        self.runs = [
            (PlainProduct if run[0][0].format is Format.PLAIN else Product)(
                *run, dtype, workspace, disabled=disabled
            )
            for run in runs
        ]
        self.products = [product for run in self.runs for product in run.products]
        self.nbytes = sum(run.nbytes for run in self.runs)

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset().union(*(run.kernels_for(num_tokens) for run in self.runs))

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [run(x) for run in self.runs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class Inner:
    """activation(gate(x), up(x)): one launch, unless gate and up cannot share one."""

    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        num_experts: int,
        disabled: frozenset[str],
    ) -> None:
        self.activation = spec.activation
        if spec.gate is None:
            launches = [([spec.up], [spec.up_bias])]
        elif can_join(spec.gate, spec.up):
            launches = [([spec.gate, spec.up], [spec.gate_bias, spec.up_bias])]
        else:
            launches = [([spec.gate], [spec.gate_bias]), ([spec.up], [spec.up_bias])]
        fused = spec.activation if len(launches) == 1 else None
        self.products = [
            Product(*launch, dtype, workspace, fused, num_experts, disabled=disabled)
            for launch in launches
        ]
        self.nbytes = sum(product.nbytes for product in self.products)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        if len(self.products) == 1:
            return self.products[0](x, routes)
        gate, up = (product(x, routes).float() for product in self.products)
        return self.activation.apply(gate, up).to(x.dtype)


class MLP:
    def __init__(
        self,
        spec: FeedForward,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        self.inner = Inner(spec, dtype, workspace, 1, disabled)
        self.down = Linear([spec.down], [spec.down_bias], dtype, workspace, disabled)
        self.products = [*self.inner.products, *self.down.products]
        self.nbytes = self.inner.nbytes + self.down.nbytes

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        inner = (product.kernels_for(num_tokens) for product in self.inner.products)
        return self.down.kernels_for(num_tokens).union(*inner)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.inner(x))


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
        self.inner = Inner(spec, dtype, workspace, num_experts, disabled)
        self.down = Product(
            [spec.down],
            [spec.down_bias],
            dtype,
            workspace,
            None,
            num_experts,
            down=True,
            disabled=disabled,
        )
        self.products = [*self.inner.products, self.down]
        self.nbytes = self.inner.nbytes + self.down.nbytes
        can_pair = sm90_persistent_gemm.can_pair(
            [product.weight.form for product in self.products], dtype
        )
        for product in self.products:
            product.can_pair = can_pair
        device = spec.down.codes.device
        self.held = torch.tensor(held, dtype=torch.int32, device=device)
        self.index: Tensor | None = None
        if list(held) != list(range(num_experts)):
            places = {expert: place for place, expert in enumerate(held)}
            self.index = self.held.new_tensor([places.get(e, -1) for e in range(num_experts)])

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset(product.tile(num_tokens, top_k).kernel for product in self.products)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes = Routes(ids.contiguous(), weights.contiguous(), self.index)
        tiles = [product.tile(*ids.shape) for product in self.products]
        up, tile = self.products[0], tiles[0]
        if self.down.can_pair and isinstance(tile, PersistentTile) and tile == tiles[1]:
            if sm90_persistent_gemm.needs_sorting(ids, tile):
                routes.order, routes.counts = sort_routes(routes.ids, self.held)
            y = sm90_persistent_gemm.launch(
                x, [up.weight, self.down.weight], routes, tile, up.workspace, up.activation
            )
        else:
            if not all(isinstance(tile, GemvTile) for tile in tiles):
                routes.order, routes.counts = sort_routes(routes.ids, self.held)
            y = self.down(self.inner(x, routes), routes)
        if isinstance(tiles[-1], GemvTile):
            return y
        return sum_routes(y, routes.ids, routes.weights, self.index)
