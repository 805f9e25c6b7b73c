"""The operations on several residual streams, each on its Triton kernel or on its torch twin."""

from torch import Tensor

from nibble.kernels.dispatch import registry
from nibble.kernels.elementwise import gated_residual, host_table, hyper_connections
from nibble.kernels.reference import streams as reference
from nibble.kernels.stream_specs import GatedResidual, HyperConnection


class StreamOperations:
    """A part of `Operations`. Streams are contiguous, and are never changed in place.

    Before the first block there is no `output`, and nothing to mix it in by.
    """

    enabled: frozenset[registry.Kernel]

    def hyper_connect(
        self, streams: Tensor, output: Tensor | None, mix: Tensor | None, spec: HyperConnection
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mix in `output`. Return the next block's input, the streams, and that block's `mix`."""
        kernel = hyper_connections if registry.RESIDUAL_STREAMS in self.enabled else reference
        return kernel.hyper_connect(streams, output, mix, spec)

    def inject_and_norm(
        self, streams: Tensor, output: Tensor | None, logits: Tensor | None, spec: GatedResidual
    ) -> tuple[Tensor, Tensor]:
        """Add `output` by its `logits` [T, N]. Return the streams after their norms, and before."""
        kernel = gated_residual if registry.RESIDUAL_STREAMS in self.enabled else reference
        return kernel.inject_and_norm(streams, output, logits, spec)

    def gate_streams(self, normed: Tensor, low_rank: Tensor, spec: GatedResidual) -> Tensor:
        """Reduce the normed streams to a block's input, with gates from `low_rank` [T, rank]."""
        kernel = gated_residual if registry.RESIDUAL_STREAMS in self.enabled else reference
        return kernel.gate_streams(normed, low_rank, spec)

    def gather_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        """Copy the rows `ids`, int64 [n], of a table from `host_table.allocate` to the device."""
        kernel = host_table if registry.HOST_TABLE in self.enabled else reference
        return kernel.gather_rows(table, ids)
