"""Runs a model without the engine: pages are laid out by hand, and ranks are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.layers.batch import Batch
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.specs import AttentionMetadata, CacheSpec, RecurrentMetadata, StateSpec

CPU = torch.device("cpu")
PAGE = 16


def load(folder, dtype=torch.float32, device=CPU, ranks=None, triton=None, **options):
    config = EngineConfig(str(folder), dtype=str(dtype).removeprefix("torch."), **options)
    return load_model(config, ranks or Ranks(), device, triton)


def run(model, ids, chunks=None):
    """The logits [B, T, vocab] of ids [B, T], fed in chunks of the given lengths."""
    device, (count, length) = model.backend.device, ids.shape
    pages = -(-length // PAGE)
    table = torch.arange(count * pages).flip(0).view(count, pages)
    caches = {name: _cache(spec, table, model.backend) for name, spec in model.cache_specs.items()}
    groups = {spec.group for spec in model.cache_specs.values() if isinstance(spec, CacheSpec)}
    logits = []
    for step, positions in enumerate(torch.arange(length).split(chunks or length)):
        paging = _paging(table, positions, device)
        batch = Batch(caches, dict.fromkeys(groups, paging), _recurrence(paging, step))
        hidden = model.forward(ids[:, positions].flatten().int().to(device), batch)
        logits.append(model.logits(hidden).view(count, len(positions), -1))
    return torch.cat(logits, dim=1)


def run_split(folder, ids, size, chunks=None, **options):
    """The logits of a model over `size` ranks, which must all agree."""
    logits = on_ranks(size, lambda ranks: run(load(folder, ranks=ranks, **options), ids, chunks))
    assert all(torch.equal(other, logits[0]) for other in logits)
    return logits[0]


def on_ranks(size, work):
    """Every rank's `work(ranks)`. One rank runs at a time, since Triton is not made for threads."""
    meeting = _Meeting(size)

    def take_part(rank):
        group = _ThreadGroup(rank, size, meeting=meeting)
        try:
            with meeting.turn:
                return work(Ranks(group, group))
        except BaseException:
            meeting.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(take_part, rank) for rank in range(size)]
    # The rank that failed comes before those that it left waiting.
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]


class _Meeting:
    def __init__(self, size):
        self.turn, self.barrier = threading.Lock(), threading.Barrier(size, timeout=300)
        self.tensors = [None] * size

    def exchange(self, rank, x):
        self.tensors[rank] = x.clone()
        self.turn.release()
        try:
            self.barrier.wait()
            tensors = list(self.tensors)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return tensors


@dataclass
class _ThreadGroup(Group):
    meeting: _Meeting | None = None

    def all_reduce(self, x):
        assert x.is_contiguous(), "torch.distributed sums only contiguous tensors"
        parts = self.meeting.exchange(self.rank, x)
        assert all(part.dtype == x.dtype for part in parts)
        return torch.stack(parts).sum(0)

    def all_gather(self, x, widths):
        parts = self.meeting.exchange(self.rank, x)
        assert [part.shape[1] for part in parts] == widths
        return torch.cat(parts, dim=1)


def _cache(spec, table, backend):
    if isinstance(spec, StateSpec):  # a slot holds what an earlier sequence left there
        return torch.full(spec.shape(2 * len(table)), torch.nan, device=backend.device)
    dtype = spec.dtype or backend.dtype
    return torch.zeros(spec.shape(table.numel(), PAGE), dtype=dtype, device=backend.device)


def _recurrence(paging, step):
    """A sequence has two slots, and moves to the other in every second step."""
    first = 2 * paging.rows.flip(0)
    sources = first + (step - 1) // 2 % 2 if step else torch.full_like(first, -1)
    return RecurrentMetadata(
        paging.query_start_loc, sources, first + step // 2 % 2, paging.decode_only
    )


def _paging(table, positions, device):
    count = len(table)
    tensors = {
        "query_start_loc": torch.arange(count + 1) * len(positions),
        "seq_lens": (positions[-1] + 1).repeat(count),
        "rows": torch.arange(count),
        "page_table": table,
        "positions": positions.repeat(count),
        "slot_mapping": (table[:, positions // PAGE] * PAGE + positions % PAGE).flatten(),
    }
    on_device = {name: tensor.int().to(device) for name, tensor in tensors.items()}
    return AttentionMetadata(**on_device, decode_only=len(positions) == 1)
