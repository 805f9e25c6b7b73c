"""`RoundedWeights`, which quantizes a draft's dense matrices as they are loaded."""

import math
from typing import Any

from nibble.engine.checkpoint.weights import Weights
from nibble.kernels.gemm.quantize import GROUP_SIZES, quantize
from nibble.kernels.weight import Format, QuantWeight


class RoundedWeights:
    """Implements `Weights` on top of `source`, whose own format on load covers the experts.

    A matrix stays as it is if it is already quantized, or if its rows do not fill whole groups.
    """

    def __init__(self, source: Weights, format: Format) -> None:
        self._source, self._format, self._group_size = source, format, GROUP_SIZES[format]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        weight = self._source.linear(module, n, k, rows, columns)
        if weight.format is not Format.PLAIN or weight.k % self._group_size:
            return weight
        return quantize(weight.codes, self._format, self._group_size)

    def group_size(self, name: str) -> int:
        return math.lcm(self._source.group_size(name), self._group_size)
