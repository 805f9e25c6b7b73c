"""Detects ranks that sample different tokens.

Every rank samples for itself, from the same logits and seeds, and feeds its own tokens to its next
step. If one ever differed, the ranks would compute different sequences and the output would be
garbage. So rank 0 sends checksums of its tokens along with later steps, and the others compare them
with their own. The tokens are on the host by then, so this adds no message and no wait.
"""

from collections import deque

from nibble.engine.errors import EngineError


class DivergenceCheck:
    """Pairs the two ranks' checksums step by step. Either may be a step or two ahead."""

    def __init__(self, first_rank: int = 0) -> None:
        self._first_rank = first_rank  # A data-parallel replica's first rank is its rank 0.
        self.rank_0: deque[int] = deque()
        self.own: deque[int] = deque()

    def compare(self) -> None:
        while self.rank_0 and self.own:
            if self.rank_0.popleft() != self.own.popleft():
                raise EngineError(
                    f"it sampled other tokens than rank {self._first_rank}, so the engine stops "
                    "instead of giving wrong output. Give all ranks the same GPU model and the "
                    "same versions of torch and Triton; if they have them, check the GPUs for "
                    "hardware errors"
                )
