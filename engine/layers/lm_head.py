"""One rank's shard of the LM head."""

from collections.abc import Sequence

from torch import Tensor

from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probes.elementwise import SoftCapProbe
from nibble.kernels.dispatch.probes.lm_head import LMHeadProbe
from nibble.kernels.lm_head import bounds, gemv, screen
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.weight import Format, QuantWeight


class LMHead:
    """A linear layer that has kernels of its own for small batches, if it is large and unquantized.

    Those can *screen* it (`kernels/lm_head/screen.py`), which needs an int8 copy. Start-up makes
    that copy only once it knows that there is memory to spare.
    """

    def __init__(
        self,
        backend: Backend,
        weight: QuantWeight,
        ids: range,
        widths: Sequence[int],
        cap: float | None = None,
    ) -> None:
        """Build the shard whose `weight` has the rows of the tokens `ids`.

        `widths` has every rank's row count. `cap` is the soft cap on the logits, if they have one.
        """
        self._backend, self._first, self._cap = backend, ids.start, cap
        if cap:
            backend.declare(SoftCapProbe(weight.n, cap))
        self._matrix: Tensor | None = None  # The weight, if the head's own kernels serve.
        self._copy: bounds.Int8Copy | None = None
        self.screening_bytes = 0  # What `enable_screening` would take, or 0 if it cannot be used.
        is_16_bit = weight.format is Format.PLAIN and backend.dtype.itemsize == 2
        if is_16_bit and min(widths) * weight.k >= screen.MIN_WEIGHTS:  # the same on every rank
            backend.declare(LMHeadProbe(sum(widths), weight.k))
            if backend.selected(registry.LM_HEAD):
                self._matrix = weight.codes.to(backend.dtype).contiguous()
                weight = QuantWeight(Format.PLAIN, self._matrix)  # The layer shares its memory.
            if backend.selected(registry.SCREENED_LM_HEAD):
                self.screening_bytes = screen.extra_bytes(weight.n, weight.k)
        self.linear = backend.linear([weight])

    def enable_screening(self) -> None:
        assert self._matrix is not None
        self._copy = bounds.quantize(self._matrix)

    def can_screen(self, num_seqs: int) -> bool:
        return self._copy is not None and num_seqs <= gemv.MAX_SEQS

    def __call__(self, x: Tensor, screen_for: SamplerInputs | None = None) -> Tensor:
        """Map hidden states [S, hidden] to this shard's logits.

        With `screen_for`, the logits that cannot affect a sample with those inputs may be inexact.
        """
        return self._backend.soft_cap(self._multiply(x, screen_for), self._cap)

    def _multiply(self, x: Tensor, screen_for: SamplerInputs | None) -> Tensor:
        if self._matrix is None or not 0 < len(x) <= gemv.MAX_SEQS:
            return self.linear(x)
        x = x.contiguous()
        if screen_for is None or self._copy is None:
            return self._backend.lm_head(x, self._matrix)
        head = self._matrix, self._copy, self._first
        return self._backend.screened_lm_head(x, *head, screen_for, self._cap)

    def estimate(self, x: Tensor) -> Tensor:
        """Return logits that are good enough for a draft: the int8 copy's, where that serves.

        They are not capped, since a draft has no cap.
        """
        if self._copy is None or not 0 < len(x) <= gemv.MAX_SEQS:
            return self._multiply(x, None)
        return self._backend.estimate_logits(x.contiguous(), self._copy)
