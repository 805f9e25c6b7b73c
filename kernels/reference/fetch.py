"""Fetching experts into the staging buffer, in plain torch. It reads the routing on the host."""

import numpy as np
from torch import Tensor

from nibble.kernels.moe.expert_rows import DECAY, SWAP_MARGIN, ExpertRows


def fetch_experts(ids: Tensor, rows: ExpertRows, staging: Tensor, landed: bool = False) -> None:
    routed = np.isin(np.arange(len(rows.expert_map)), ids.cpu().numpy())
    used = np.isin(np.arange(len(rows.rows)), rows.expert_map.cpu().numpy()[routed])
    row_of, scores = rows.row_of.cpu().numpy().copy(), rows.scores.cpu().numpy().copy()
    sources = [*rows.rows[: rows.num_resident], *rows.landing] if landed else rows.rows
    for expert in np.flatnonzero(used):
        pieces = sources[row_of[expert]].split(rows.part_words)
        for part, piece in zip(rows.parts(staging), pieces, strict=True):
            part[expert].copy_(piece)
    if landed:
        return
    if trade := update_scores(used, row_of, scores, rows.num_resident):
        first, second = (rows.rows[row] for row in trade)
        kept = first.clone()
        first.copy_(second)
        second.copy_(kept)
    rows.row_of.copy_(rows.row_of.new_tensor(row_of))
    rows.scores.copy_(rows.scores.new_tensor(scores))


def update_scores(
    used: np.ndarray,
    row_of: np.ndarray,
    scores: np.ndarray,
    num_resident: int,
    decay: float = DECAY,
    margin: float = SWAP_MARGIN,
) -> tuple[int, int] | None:
    """Record a batch in `scores` and `row_of`. Return the two rows that are traded, if any."""
    scores += used
    misses = np.where(used & (row_of >= num_resident), scores, -np.inf)
    idle = np.where(~used & (row_of < num_resident), scores, np.inf)
    hot, cold = misses.argmax(), idle.argmin()
    scores *= decay
    if not misses[hot] > idle[cold] + margin:
        return None
    row_of[[hot, cold]] = row_of[[cold, hot]]
    return row_of[hot], row_of[cold]
