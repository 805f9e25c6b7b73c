"""The parts that DFlash2 adds to DFlash. They are small, and run in plain torch."""

import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.decoder import Block
from nibble.engine.layers.drafts.architecture import DFlash2Config, DraftArchitecture
from nibble.engine.layers.drafts.decoder import replicated_linear
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary


class ConvolvedBlock:
    """A block with a causal convolution before it and another after it, both within one pass.

    Each tap's weight is a constant for each channel, plus a term for each group of channels that is
    projected from the block's input. The second convolution is linear in the block's output, so it
    can be applied to a rank's partial sum.
    """

    fuses_norm = False

    def __init__(
        self, build: Builder, name: str, block: Block, config: DFlash2Config, length: int
    ) -> None:
        self.block, self.group, self.cache_specs = block, block.group, block.cache_specs
        self.length, size, taps = length, build.hidden_size, config.conv_kernel_size
        base = build.track(build.weights.tensor(f"{name}.base_kernel", (2, taps, size)))
        self.base = base.unflatten(2, (-1, config.conv_group_size))  # [2, taps, groups, group]
        count = self.base.shape[:3].numel()
        self.projection = replicated_linear(build, f"{name}.kernel_projection", count, size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        terms = self.projection(x).reshape(-1, self.length, *self.base.shape[:3], 1)
        before, after = (self.base + terms).flatten(-2).unbind(2)
        return _convolve(self.block(_convolve(x, before), batch), after)


def _convolve(x: Tensor, weights: Tensor) -> Tensor:
    """Convolve x [S * length, hidden]. In weights [S, length, taps, hidden], tap t looks t back."""
    x = x.unflatten(0, weights.shape[:2])
    out = x * weights[:, :, 0]
    for tap in range(1, min(weights.shape[1:3])):
        out[:, tap:].addcmul_(x[:, :-tap], weights[:, tap:, tap])
    return out.flatten(0, 1)


class CandidateSelector:
    """Chooses among each position's best few tokens, by how well each follows the one before."""

    def __init__(
        self, build: Builder, architecture: DraftArchitecture, config: DFlash2Config
    ) -> None:
        name, rank = "candidate_selector", config.selector_rank
        self.top_k = min(config.selector_top_k, architecture.head_size)
        shape = architecture.decoder.vocab_size, rank
        self.predecessors, self.successors = (
            build.track(build.weights.tensor(f"{name}.{side}_codebook", shape))
            for side in ("predecessor", "successor")
        )
        self.projection = replicated_linear(
            build, f"{name}.hidden_projection", rank, build.hidden_size
        )

    def choose(
        self, anchors: Tensor, logits: Tensor, hidden: Tensor, vocabulary: DraftVocabulary
    ) -> Tensor:
        """Choose tokens [S, count] from logits [S, count, head] and hidden [S * count, hidden]."""
        scores, indices = logits.topk(self.top_k)
        candidates = vocabulary.target_ids(indices)  # [S, count, top_k]
        context = self.projection(hidden).unflatten(0, logits.shape[:2])
        successors = (self.successors[candidates] * context[:, :, None]).float()
        scores, tokens = scores.float(), [anchors[:, None]]
        for position in range(logits.shape[1]):
            previous = self.predecessors[tokens[-1]].float().mT  # [S, rank, 1]
            total = scores[:, position, :, None].baddbmm(successors[:, position], previous)
            tokens.append(candidates[:, position].gather(1, total.argmax(1)))
        return torch.cat(tokens[1:], dim=1)
