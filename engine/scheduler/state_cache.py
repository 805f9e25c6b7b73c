"""The state cache: it allocates state slots for recurrent layers, and caches state checkpoints.

A recurrent state cannot be truncated as a list of pages can, so a prefix hit needs a *checkpoint*:
the state at exactly that length, cached under the hash of the page that ends there. Saving one
copies nothing. The sequence leaves its state slot in the cache, and its next chunk reads that slot
and writes a new one. So checkpoints lie where chunks end:

- at planned lengths, where the scheduler ends a chunk: shortly before the end of the prompt, and
  where the prompt diverges from a cached one;
- at growing intervals through a long prompt;
- at the last full page so far, while there is room. Each such *rolling* checkpoint replaces the
  sequence's previous one. None is saved while drafts are in flight, as the length is not known.
"""

from nibble.engine.scheduler.page_pool import PagePool
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import Limits, Step

# In the next turn, a chat template may render the last tokens before the reply differently.
TEMPLATE_TAIL_TOKENS = 8
MIN_FORK_TOKENS = 32  # a planned checkpoint costs a step, so a shorter shared prefix gets none
MIN_SPACING_TOKENS = 256  # between the checkpoints that a long prompt leaves behind


class StateCache:
    """Chooses the state slot that each chunk reads and the one that it writes.

    The two are the same, unless the slot that is read holds a checkpoint or is kept for `rewind`.
    A sequence keeps its reference to the slot that it read until its next chunk is scheduled, so
    that no other sequence is given that slot to write in the same step.
    """

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_state_slots)
        self._page_size, self._prefix_caching = limits.page_size, prefix_caching
        self._planned: dict[bytes, int] = {}  # each planned checkpoint's hash and page index
        self._rolling: dict[Sequence, bytes] = {}  # each sequence's rolling checkpoint

    def is_checkpoint_planned(self, seq: Sequence) -> bool:
        """Whether a running sequence is about to save a checkpoint from which `seq` could start."""
        if not self._planned:
            return False
        max_pages = seq.max_cached // self._page_size
        seq.extend_hashes(max_pages, self._page_size)
        return any(
            index < max_pages and seq.page_hashes[index] == page_hash
            for page_hash, index in self._planned.items()
        )

    def admit(self, seq: Sequence, shared_len: int) -> None:
        """Give the sequence a state slot. The caller has checked that one is free.

        `shared_len` is the length of the prefix that it shares with a prompt in the KV cache.
        """
        start = seq.chunk_start = seq.last_checkpoint_len = seq.num_computed
        if start:
            seq.read_state_slot = self.pool.by_hash[self._hash_at(seq, start)]
            self.pool.retain(seq.read_state_slot)
            self.pool.transient.discard(seq.read_state_slot)
        if self.pool.num_free:
            seq.write_state_slot = self.pool.allocate()
        else:  # the only free slot was the checkpoint's own, so the sequence overwrites it
            self.pool.overwrite(seq.read_state_slot)
            seq.write_state_slot = seq.read_state_slot
        if self._prefix_caching:
            self._plan_checkpoints(seq, shared_len)

    def align_chunk(self, seq: Sequence, count: int) -> int:
        """Shorten a chunk of `count` tokens, if possible, to end on a page boundary."""
        excess = (seq.num_computed + count) % self._page_size
        return count - excess if self._prefix_caching and excess < count else count

    def advance(self, seq: Sequence, step: Step) -> None:
        """Choose the state slots of the sequence's next chunk, and append them to the step."""
        length = seq.num_computed
        # A sequence that was just admitted or rewound has its slots for this chunk already.
        if length != seq.chunk_start:
            self._release_read_slot(seq)
            seq.read_state_slot, seq.chunk_start = seq.write_state_slot, length
            # A second slot is optional, so the last free one is left for a waiting sequence.
            if length % self._page_size == 0 or seq.matcher:
                has_spare = self.pool.num_free > 1
                if has_spare and (self._save(seq) or seq.matcher):
                    seq.write_state_slot = self.pool.allocate()
                self._drop_planned(seq, length)
        step.read_state_slots.append(seq.read_state_slot)
        step.write_state_slots.append(seq.write_state_slot)

    def rewind(self, seq: Sequence) -> bool:
        """Undo the last chunk. Return False if that chunk overwrote the state before it.

        A sequence with a grammar may have a sample cancelled, so `advance` gives each of its chunks
        a new slot to write, as long as slots are free.
        """
        if seq.read_state_slot == seq.write_state_slot:
            return False
        seq.num_computed = seq.chunk_start
        return True

    def release(self, seq: Sequence, corrupt: bool) -> None:
        if seq.write_state_slot < 0:
            return
        # With a step in flight, the state may already include an unknown token or a stop token.
        if seq.chunk_start < seq.num_computed < len(seq.tokens):
            self._save(seq, releasing=True)
        if (rolling := self._rolling.pop(seq, None)) in self.pool.by_hash:  # It stays now.
            self.pool.transient.discard(self.pool.by_hash[rolling])
        self._drop_planned(seq, seq.max_len)
        self._release_read_slot(seq)
        self.pool.release(seq.write_state_slot)
        seq.read_state_slot = seq.write_state_slot = -1
        if corrupt:
            for page_hash in seq.page_hashes:
                self._discard(page_hash)

    def _plan_checkpoints(self, seq: Sequence, shared_len: int) -> None:
        size, start = self._page_size, seq.num_computed
        last = min(max(seq.prompt_len - TEMPLATE_TAIL_TOKENS, size), seq.prompt_len - 1)
        last -= last % size
        fork = [shared_len] if start + MIN_FORK_TOKENS <= shared_len < last else []
        for length in [*fork, last]:
            if length > start and (page_hash := self._hash_at(seq, length)) not in self._planned:
                self._planned[page_hash] = length // size - 1
                seq.checkpoint_lengths.append(length)

    def _drop_planned(self, seq: Sequence, length: int) -> None:
        while seq.checkpoint_lengths and seq.checkpoint_lengths[0] <= length:
            del self._planned[self._hash_at(seq, seq.checkpoint_lengths.pop(0))]

    def _save(self, seq: Sequence, releasing: bool = False) -> bool:
        """Cache the state as a checkpoint if it lies on a page boundary. Return True if saved."""
        length = seq.num_computed
        if not self._prefix_caching or length % self._page_size or seq.num_unverified:
            return False
        if (page_hash := self._hash_at(seq, length)) in self.pool.by_hash:
            return False
        # Gaps that grow with the length keep a long prompt from evicting all other checkpoints.
        spaced = length - seq.last_checkpoint_len >= max(length // 4, MIN_SPACING_TOKENS)
        permanent = (
            releasing or length in seq.checkpoint_lengths or (spaced and length < seq.prompt_len)
        )
        # Without a limit, many decoding sequences would evict every checkpoint within a page.
        crowded = 2 * len(self._rolling) >= self.pool.num_free
        if crowded and not permanent and seq not in self._rolling:
            return False
        self._discard(self._rolling.pop(seq, None))
        self.pool.cache(seq.write_state_slot, page_hash, transient=not permanent)
        if permanent:
            seq.last_checkpoint_len = length
        else:
            self._rolling[seq] = page_hash
        return True

    def _discard(self, page_hash: bytes | None) -> None:
        if page_hash in self.pool.by_hash:
            self.pool.evict(self.pool.by_hash[page_hash])

    def _release_read_slot(self, seq: Sequence) -> None:
        if seq.read_state_slot not in (-1, seq.write_state_slot):
            self.pool.release(seq.read_state_slot)

    def _hash_at(self, seq: Sequence, length: int) -> bytes:
        seq.extend_hashes(length // self._page_size, self._page_size)
        return seq.page_hashes[length // self._page_size - 1]
