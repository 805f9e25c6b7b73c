"""A draft's embedding and LM head. Each is the target's, unless the draft has its own."""

import copy

import torch
from torch import Tensor

from nibble.engine.checkpoint.weights import Weights
from nibble.engine.distributed.sharding import split_channels, to_slice
from nibble.engine.errors import CheckpointError
from nibble.engine.layers.builder import ALL, Builder
from nibble.engine.layers.decoder import Model
from nibble.engine.layers.lm_head import LMHead
from nibble.engine.layers.vocabulary import LM_HEAD, VocabParallelEmbedding

_EMBEDDING = "model.embed_tokens"


class DraftVocabulary:
    def __init__(
        self,
        build: Builder,
        target: Model,
        head_size: int,
        target_weights: Weights | None,
        head: str,
    ) -> None:
        """Load the draft's own embedding and head, or share the target's.

        With `target_weights`, a head that would be shared is loaded from them once more.
        """
        self.group, self.hidden_size = build.ranks.attention, build.hidden_size
        self._embedding = _load_embedding(build, target)
        plan = split_channels(head_size, self.group.size)
        self._widths, rows = [len(ids) for ids in plan], plan[self.group.rank]
        self._head = None
        if rows:
            self._head = _load_head(build, head, target, self._widths, rows, target_weights)
        self._target_ids = None
        if head_size < target.vocab_size:
            self._target_ids = _read_target_ids(build, head_size, target.vocab_size)
        for name in (_EMBEDDING, head, "d2t", "t2d"):
            build.weights.skip(name)

    def embed(self, tokens: Tensor) -> Tensor:
        """Map the target's token ids, int32 [T], to their embeddings [T, hidden]."""
        return self.group.all_reduce(self._embedding.embed(tokens))

    def logits(self, hidden: Tensor) -> Tensor:
        """Map hidden states [S, hidden] to logits [S, head_size], which every rank gets whole."""
        shard = self._head.estimate(hidden) if self._head else hidden.new_empty(len(hidden), 0)
        return self.group.all_gather(shard, self._widths)

    def target_ids(self, indices: Tensor) -> Tensor:
        """Map indices into the logits to the target's token ids, as int32."""
        return indices.int() if self._target_ids is None else self._target_ids[indices]


def _load_embedding(build: Builder, target: Model) -> VocabParallelEmbedding:
    shared = target.embedding
    if not build.weights.has(_EMBEDDING) and build.hidden_size == target.hidden_size:
        return shared
    own = copy.copy(shared)
    own.hidden_size = build.hidden_size
    if own.ids:
        shape = target.vocab_size, build.hidden_size
        table = build.weights.tensor(f"{_EMBEDDING}.weight", shape, to_slice(own.ids))
        # Most drafts that store an embedding store a copy of their target's.
        if table.shape != shared.table.shape or not (table.is_meta or table.equal(shared.table)):
            own.table = build.track(table)
    return own


def _load_head(
    build: Builder,
    name: str,
    target: Model,
    widths: list[int],
    rows: range,
    target_weights: Weights | None,
) -> LMHead | None:
    shape, source = (sum(widths), build.hidden_size), build.weights
    if not source.has(name) and shape == (target.vocab_size, target.hidden_size):
        if target_weights is None or target.architecture.tied:
            return target.embedding.lm_head
        source, name = target_weights, LM_HEAD
    weight = source.linear(name, *shape, to_slice(rows), ALL)
    head = LMHead(build.backend, weight, rows, widths)
    build.track(head.linear)
    return head


def _read_target_ids(build: Builder, head_size: int, vocab_size: int) -> Tensor:
    """Read `d2t`, which holds the distance from each index of the head to its token's id."""
    ids = build.weights.integers("d2t", head_size) + torch.arange(head_size)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(f"d2t names tokens that are not among the model's {vocab_size}")
    return build.track(ids.to(build.backend.device, torch.int32))
