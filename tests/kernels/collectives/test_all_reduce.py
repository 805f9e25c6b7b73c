"""The custom all-reduce, between streams that share a GPU or between interpreters on the CPU."""

import multiprocessing

import pytest
import torch

from nibble.engine.distributed.custom_all_reduce import CustomAllReduce
from nibble.engine.errors import EngineError
from nibble.kernels.collectives import all_reduce as kernel
from nibble.kernels.reference.norm import rms_norm
from nibble.kernels.specs import PendingNorm
from tests.kernels.offline import compile_launches
from tests.support import DEVICE, HALF_DTYPES, ON_GPU, distance

DTYPE, MAX_TOKENS = HALF_DTYPES[0], 4
PATIENCE = 5_000_000 if ON_GPU else 20_000  # polls: some seconds


def shared(tensor):
    return tensor.to(DEVICE) if ON_GPU else tensor.share_memory_()


def mailboxes(size, width):
    shape = 2, size, MAX_TOKENS, width // 2
    inboxes = tuple(shared(torch.full(shape, kernel.EMPTY, dtype=torch.int32)) for _ in range(size))
    zeros = torch.zeros(MAX_TOKENS, dtype=torch.int32)
    flags = [zeros[:1].pin_memory() if ON_GPU else shared(zeros[:1].clone()) for _ in range(size)]
    return [kernel.Mailboxes(i, inboxes, shared(zeros.clone()), flags[i]) for i in range(size)]


def together(size, work):
    """Run `work(rank)` for all ranks at once."""
    if not ON_GPU:  # The interpreter runs one kernel at a time.
        ranks = [
            multiprocessing.get_context("fork").Process(None, work, args=(i,)) for i in range(size)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        assert [rank.exitcode for rank in ranks] == [0] * size
        return
    # Loading a kernel or allocating could wait for a rank that spins, so graphs are made first.
    graphs, streams = (
        [kind() for _ in range(size)] for kind in (torch.cuda.CUDAGraph, torch.cuda.Stream)
    )
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            work(rank)
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()


@pytest.mark.parametrize(("size", "width"), [(2, 7168), (3, 2880)] if ON_GPU else [(3, 70)])
def test_every_rank_gets_the_same_bits_of_the_sum_and_of_its_norm(size, width):
    counts, generator = [4, 1, 3, 4, 2], torch.Generator().manual_seed(0)  # Rows fall out of step.

    def random(*shape):
        return torch.randn(*shape, MAX_TOKENS, width, generator=generator).to(DTYPE)

    parts, stream = random(size, len(counts)), random(len(counts))
    parts[..., :4] = torch.tensor([0.0, -0.0, -0.0, 0.0])  # The first two look like an empty word.
    weight = torch.linspace(0.5, 1.5, width).to(DEVICE)
    inputs, streams = shared(parts.clone()), shared(stream.repeat(size, 1, 1, 1))
    outputs, boxes = shared(torch.zeros_like(parts)), mailboxes(size, width)

    def calls(rank, own, streams, polls):
        for call, count in enumerate(counts):
            x = inputs[rank, call, :count]
            if call % 2:
                outputs[rank, call, :count] = kernel.all_reduce(x, own, polls)
            else:
                norm = PendingNorm(x, streams[rank, call, :count], weight, 1e-6, 0.5)
                outputs[rank, call, :count] = kernel.all_reduce_and_norm(norm, own, polls)

    for rank in range(size * ON_GPU):  # This loads the kernels.
        calls(rank, mailboxes(size, width)[rank], streams.clone(), 2)
        torch.cuda.synchronize()
    together(size, lambda rank: calls(rank, boxes[rank], streams, PATIENCE))

    assert not any(own.timed_out.item() for own in boxes)
    assert all(torch.equal(each[0], other) for each in (outputs, streams) for other in each)
    assert all((inbox == kernel.EMPTY).all() for inbox in boxes[0].inboxes)
    for call, count in enumerate(counts):
        total, got = sum(parts[:, call, :count].float()).to(DTYPE), outputs[0, call, :count].cpu()
        if call % 2:
            assert torch.equal(got, total)
        else:
            expected = rms_norm(total, weight.cpu(), 1e-6, stream[call, :count], 0.5)
            assert distance(got, expected) < 0.004
            assert distance(streams[0, call], stream[call]) < 0.002


def test_a_rank_whose_peer_never_comes_gives_up_and_says_so():
    x = torch.ones(2, 64, dtype=DTYPE, device=DEVICE)
    custom = CustomAllReduce(mailboxes(2, 64)[0], DTYPE, MAX_TOKENS, timeout_seconds=1e-6)
    custom.check()
    assert custom.sum(x).isnan().all()
    with pytest.raises(EngineError, match="gave up waiting"):
        custom.check()
    custom.timeout_seconds = 5  # Later calls do not wait, and take no late data for their own.
    custom.boxes.inboxes[0].zero_()
    assert custom.sum(x).isnan().all()


def launches():
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    boxes = kernel.Mailboxes(3, (empty(2, 8, 64, 3584),) * 8, empty(64), empty(1))
    for count in (1, 64):
        x = empty(count, 7168, dtype=torch.bfloat16)
        kernel.all_reduce(x, boxes, count)
        kernel.all_reduce_and_norm(PendingNorm(x, x, x[0], 1e-6), boxes, count)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "sm_100"])
def test_eight_ranks_of_kimi_poll_with_wide_volatile_loads_and_spill_nothing(gpu):
    kernels = compile_launches(launches, gpu)
    assert len({each.asm["ptx"] for each in kernels}) == 2
    for each in kernels:
        assert each.fits and not each.spilled_bytes
        assert each.asm["ptx"].count("ld.volatile.global.v4") == 7 * 2
        assert each.asm["ptx"].count("st.global.wt.v4") == 7 * 2
