"""The token embedding and the LM head, both sharded by token id."""

from torch import Tensor

from nibble.engine.distributed.sharding import split_channels, to_slice
from nibble.engine.layers.architecture import Architecture
from nibble.engine.layers.builder import ALL, Builder
from nibble.engine.layers.lm_head import LMHead
from nibble.kernels.dispatch.probes.sampling import ShardedSamplingProbe
from nibble.kernels.dispatch.registry import SHARDED_SAMPLING
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.weight import Format, QuantWeight

LM_HEAD = "lm_head"


class VocabParallelEmbedding:
    def __init__(
        self,
        build: Builder,
        architecture: Architecture,
        has_table: bool = True,
        has_head: bool = True,
    ) -> None:
        """Load this rank's shard. A pipeline stage may go without the table, the head or both."""
        self.group, self.hidden_size = build.ranks.attention, build.hidden_size
        self._backend, self.dtype = build.backend, build.backend.dtype
        plan = split_channels(architecture.vocab_size, self.group.size)
        self.ids, self.widths = plan[self.group.rank], [len(ids) for ids in plan]
        if self.ids and (has_table or (has_head and architecture.tied)):
            self._load_table(build, architecture)
        self.lm_head = self._load_head(build, architecture) if self.ids and has_head else None
        # The twins serve on the CPU. On a GPU they would wait for the device.
        has_kernel = build.backend.selected(SHARDED_SAMPLING) or not build.backend.triton
        self.samples_shards = has_head and has_kernel and self.group.size > 1 and all(self.widths)
        if self.samples_shards:
            shard = self.ids.start, len(self.ids), max(self.widths), self.group.size
            build.backend.declare(ShardedSamplingProbe(architecture.vocab_size, *shard))
        for name in (*architecture.names.embedding, LM_HEAD):
            if architecture.tied or not (self.ids and (has_head if name == LM_HEAD else has_table)):
                build.weights.skip(f"{name}.")

    def embed(self, tokens: Tensor) -> Tensor:
        """Return this rank's partial sum: zeros for the tokens that other ranks hold."""
        if self.group.size == 1:
            return self.table.index_select(0, tokens)
        if not self.ids:
            return tokens.new_zeros(len(tokens), self.hidden_size, dtype=self.dtype)
        local = tokens - self.ids.start
        nearest = local.clamp(0, len(self.ids) - 1)
        rows = self.table.index_select(0, nearest)
        return rows.masked_fill_((local != nearest)[:, None], 0)

    def logits_shard(self, hidden: Tensor, screen_for: SamplerInputs | None = None) -> Tensor:
        """Return the logits of this rank's tokens. `LMHead.__call__` describes `screen_for`."""
        head = self.lm_head
        return head(hidden, screen_for) if head else hidden.new_empty(len(hidden), 0)

    def sample_shard(self, shard: Tensor, sampler: SamplerInputs) -> Tensor:
        """Sample from `logits_shard` without filters, gathering only each rank's candidates."""
        own = self._backend.find_candidates(shard, self.ids.start, max(self.widths), sampler)
        gathered = self.group.all_gather_rows(own.flatten(1)).view(-1, *own.shape)
        return self._backend.sample_candidates(gathered, sampler)

    def _load_table(self, build: Builder, architecture: Architecture) -> None:
        name, rows = _table_name(build, architecture), to_slice(self.ids)
        self.table = build.matrix(name, architecture.vocab_size, self.hidden_size, rows)

    def _load_head(self, build: Builder, architecture: Architecture) -> LMHead:
        rows, vocab_size, tied = to_slice(self.ids), architecture.vocab_size, architecture.tied
        about = self.ids, self.widths, architecture.logit_cap
        if tied and not self._has_own_head(build, _table_name(build, architecture), vocab_size):
            return LMHead(build.backend, QuantWeight(Format.PLAIN, self.table), *about)
        columns = slice(0, self.hidden_size)
        weight = build.weights.linear(LM_HEAD, vocab_size, self.hidden_size, rows, columns)
        head = LMHead(build.backend, weight, *about)
        build.track(head.linear)
        return head

    def _has_own_head(self, build: Builder, embedding: str, vocab_size: int) -> bool:
        """Whether a saved LM head differs from the embedding. transformers then ignores the tie."""
        if embedding == LM_HEAD or not build.weights.has(LM_HEAD):
            return False
        head = build.weights.linear(LM_HEAD, vocab_size, self.hidden_size, to_slice(self.ids), ALL)
        if head.format is not Format.PLAIN:
            return True
        return not (self.table.is_meta or head.codes.equal(self.table))


def _table_name(build: Builder, architecture: Architecture) -> str:
    # A tied matrix is saved once, under either name.
    return build.resolve(architecture.names.embedding + ((LM_HEAD,) if architecture.tied else ()))
