"""Which slot holds which sequence's recurrent state, and which states may be found again.

A state cannot be cut back as pages can, so a prefix is cached only where a state was saved. Saving
copies nothing: a sequence leaves its slot behind under the key of the page that it has just filled,
and its next chunk reads that slot and writes another. So states lie where chunks end:

- at a stop shortly before the end of the prompt, and at one where it parts from an older prompt;
- now and then on the way through a long prompt;
- at the last whole page so far, a state that each next one replaces, while there is room.
"""

from nibble.engine.scheduler.page_pool import Pool
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import Limits, Step

# A chat template may write the start of a reply otherwise once the reply is history.
TEMPLATE_TAIL_TOKENS = 8
MIN_FORK_TOKENS = 32  # a stop costs its sequence a step, so a shorter shared prefix gets none
MIN_SPACING_TOKENS = 256  # between the states that stay from the way through a prompt


class States:
    """A sequence holds its last chunk's source until its next, so no step writes what it reads."""

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool = Pool(limits.num_slots)
        self._page_size, self._prefix_caching = limits.page_size, prefix_caching
        self._coming: dict[bytes, int] = {}  # the key of each stop ahead, and its place among keys
        self._trailing: dict[Sequence, bytes] = {}  # saved states that the next will replace

    def is_coming(self, seq: Sequence) -> bool:
        """Whether a running sequence is about to save a state from which `seq` could start."""
        if not self._coming:
            return False
        most = seq.max_cached // self._page_size
        seq.extend_keys(most, self._page_size)
        return any(index < most and seq.keys[index] == key for key, index in self._coming.items())

    def admit(self, seq: Sequence, num_seen: int) -> None:
        """With a slot free. Other prompts have begun with the same `num_seen` tokens."""
        start = seq.chunk_start = seq.last_kept = seq.num_computed
        if start:
            seq.source = self.pool.by_key[self._key(seq, start)]
            self.pool.share(seq.source)
        if self.pool.num_free:
            seq.target = self.pool.take()
        else:  # the free slot was the saved state's own, which is now used up
            self.pool.forget(seq.source)
            seq.target = seq.source
        if self._prefix_caching:
            self._plan_stops(seq, num_seen)

    def trim(self, seq: Sequence, count: int) -> int:
        """A chunk of at most `count` tokens, which if possible ends where a state can be saved."""
        excess = (seq.num_computed + count) % self._page_size
        return count - excess if self._prefix_caching and excess < count else count

    def advance(self, seq: Sequence, step: Step) -> None:
        """Name the slots for the sequence's next chunk."""
        length = seq.num_computed
        if length != seq.chunk_start:  # or else it is new or rewound, and has both already
            self._drop_source(seq)
            seq.source, seq.chunk_start = seq.target, length
            # A second slot is a luxury, so the last free one is left for a sequence that waits.
            if length % self._page_size == 0 or seq.matcher:
                roomy = self.pool.num_free > 1
                if roomy and (self._save(seq) or seq.matcher):
                    seq.target = self.pool.take()
                self._pass_stops(seq, length)
        step.sources.append(seq.source)
        step.targets.append(seq.target)

    def rewind(self, seq: Sequence) -> bool:
        """Take back the last chunk, if the state before it is still there.

        Where slots allow, it is for a sequence with a grammar, whose draws may be withdrawn.
        """
        if seq.source == seq.target:
            return False
        seq.num_computed = seq.chunk_start
        return True

    def release(self, seq: Sequence, spoiled: bool) -> None:
        if seq.target < 0:
            return
        # One step runs ahead, so the state may have taken in a token that is unknown or a stop.
        if seq.chunk_start < seq.num_computed < len(seq.tokens):
            self._save(seq, leaving=True)
        self._trailing.pop(seq, None)
        self._pass_stops(seq, seq.max_len)
        self._drop_source(seq)
        self.pool.release(seq.target)
        seq.source = seq.target = -1
        if spoiled:
            for key in seq.keys:
                self._discard(key)

    def _plan_stops(self, seq: Sequence, num_seen: int) -> None:
        size, start = self._page_size, seq.num_computed
        last = min(max(seq.prompt_len - TEMPLATE_TAIL_TOKENS, size), seq.prompt_len - 1)
        last -= last % size
        fork = [num_seen] if start + MIN_FORK_TOKENS <= num_seen < last else []
        for length in [*fork, last]:
            if length > start and (key := self._key(seq, length)) not in self._coming:
                self._coming[key] = length // size - 1
                seq.stops.append(length)

    def _pass_stops(self, seq: Sequence, length: int) -> None:
        while seq.stops and seq.stops[0] <= length:
            del self._coming[self._key(seq, seq.stops.pop(0))]

    def _save(self, seq: Sequence, leaving: bool = False) -> bool:
        """Offer the sequence's state, if it lies at the end of a page and is not there already."""
        length = seq.num_computed
        if not self._prefix_caching or length % self._page_size:
            return False
        if (key := self._key(seq, length)) in self.pool.by_key:
            return False
        # Gaps that grow with the length keep a long prompt from flushing all other states.
        spaced = length - seq.last_kept >= max(length // 4, MIN_SPACING_TOKENS)
        stays = leaving or length in seq.stops or (spaced and length < seq.prompt_len)
        # Many streams would otherwise evict every state, each other's too, within a page of steps.
        crowded = 2 * len(self._trailing) >= self.pool.num_free
        if crowded and not stays and seq not in self._trailing:
            return False
        self._discard(self._trailing.pop(seq, None))
        self.pool.publish(seq.target, key)
        if stays:
            seq.last_kept = length
        else:
            self._trailing[seq] = key
        return True

    def _discard(self, key: bytes | None) -> None:
        if key in self.pool.by_key:
            self.pool.forget(self.pool.by_key[key])

    def _drop_source(self, seq: Sequence) -> None:
        if seq.source not in (-1, seq.target):
            self.pool.release(seq.source)

    def _key(self, seq: Sequence, length: int) -> bytes:
        seq.extend_keys(length // self._page_size, self._page_size)
        return seq.keys[length // self._page_size - 1]
