"""Checks and times the custom all-reduce against NCCL, and puts it to use where it wins."""

import logging
import os
import socket
import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from nibble.engine.checkpoint import hub
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.custom_all_reduce import CustomAllReduce
from nibble.engine.distributed.group import Group
from nibble.engine.models.registry import describe
from nibble.engine.worker.runner.cuda_graphs import CudaGraphs, side_stream
from nibble.engine.worker.startup.load_model import choose_dtype, refusals
from nibble.kernels.dispatch.machine import describe_error
from nibble.kernels.dispatch.registry import CUSTOM_ALL_REDUCE
from nibble.kernels.dispatch.selection import read_options
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.reference.norm import rms_norm
from nibble.kernels.runtime.launch import num_sms, nvidia_arch
from nibble.kernels.runtime.precompile import compiling_only
from nibble.kernels.specs import PendingNorm

logger = logging.getLogger(__name__)

TOKEN_COUNTS = (1, 2, 4, 8, 16, 32, 64)  # Each rank sends all of a row, so few rows gain.
MAX_RANKS, MAX_WIDTH = 8, 8192  # A program holds every rank's row in registers.
_TRIAL_TIMEOUT_SECONDS = 1.0
_CALLS, _REPLAYS = 20, 9  # The calls in a timed graph, and how often it is timed.
_ADVICE = "--disable-custom-all-reduce turns it off."


def start_custom_all_reduce(
    config: EngineConfig,
    group: Group,
    device: torch.device,
    control: Control,
    failed: Mapping[str, str] | None = None,
) -> None:
    """Set `group.custom` on all ranks or on none, and log why. Every rank must call this."""
    group.custom = None
    if group.size == 1 or group.backend != "nccl":
        return
    _, hf_config = hub.locate_config(config)
    architecture = describe(hf_config, config.max_model_len)
    dtype = choose_dtype(config.dtype, hf_config, device)
    like = torch.empty(TOKEN_COUNTS[-1], architecture.hidden_size, dtype=dtype, device=device)
    # The ranks of a group are consecutive.
    place = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
    places = control.all_gather(place)[control.rank - group.rank :][: group.size]
    reason = control.first_reason(_turned_off(config, failed or {}) or objection(like, places))
    if not reason:
        norm_dtype = torch.float32 if architecture.norms_add_one else dtype
        control.suspect(CUSTOM_ALL_REDUCE.name, _ADVICE)
        try:
            custom, reason = trial(group, like, norm_dtype, control)
        except Exception as error:  # The peers may be stuck in the rendezvous, so all start again.
            logger.debug("The custom all-reduce failed", exc_info=True)
            problem = f"it raised {describe_error(error)} {_ADVICE}"
            raise KernelFailure({CUSTOM_ALL_REDUCE.name: problem}) from error
        control.suspect(None)
        torch.cuda.empty_cache()
        if custom.max_tokens:
            # The watchdog comes first, as it can tell which rank is to blame.
            custom.timeout_seconds = 2 * config.distributed_timeout_seconds
            group.custom = custom
            name, most = CUSTOM_ALL_REDUCE.name, custom.max_tokens
            logger.info("All-reduce: %s up to %d tokens, then NCCL: %s", name, most, reason)
            return
    logger.info("All-reduce: NCCL; not %s: %s", CUSTOM_ALL_REDUCE.name, reason)


def objection(like: Tensor, places: Sequence[Sequence[str]]) -> str | None:
    """Say why the kernel cannot serve ranks that are at these (host, GPU), if it cannot."""
    (hosts, cards), width = zip(*places, strict=True), like.shape[1]
    if len(set(hosts)) > 1:
        return "the ranks are on several hosts"
    if len(set(cards)) < len(cards):
        return "ranks share a GPU"
    if len(cards) > MAX_RANKS:
        return f"it serves up to {MAX_RANKS} ranks"
    if like.itemsize != 2 or width % 2 or width > MAX_WIDTH:
        return f"it serves 16-bit hidden states of an even width up to {MAX_WIDTH}"
    if nvidia_arch(like.device) < 80 or num_sms(like.device) < len(like):
        return f"it needs an NVIDIA GPU from Ampere on, with {len(like)} SMs"
    own = like.device.index
    visible = range(torch.cuda.device_count())
    index_of = {str(torch.cuda.get_device_properties(i).uuid): i for i in visible}
    peers = [index_of.get(card) for card in cards if index_of.get(card) != own]
    if not all(peer is not None and torch.cuda.can_device_access_peer(own, peer) for peer in peers):
        return "the GPUs have no peer-to-peer access"
    return None


def trial(
    group: Group, like: Tensor, norm_dtype: torch.dtype, control: Control
) -> tuple[CustomAllReduce, str]:
    """Connect, check and time it. Return it with the `max_tokens` that it earns, and the reason."""
    assert group.handle is not None
    with control.watched_at_startup("connecting the custom all-reduce"):
        custom = CustomAllReduce.connect(group.handle, like, _TRIAL_TIMEOUT_SECONDS)
    weight = torch.linspace(0.5, 1.5, like.shape[1], device=like.device).to(norm_dtype)
    with compiling_only():  # Compiling at the first launch would keep the peers waiting.
        custom.sum(like)
        custom.sum_and_norm(PendingNorm(like, like, weight, 1e-6))
    control.barrier()
    with control.watched_at_startup("checking the custom all-reduce"):
        if problem := control.first_reason(_find_fault(custom, group, like, weight, control)):
            logger.warning("The custom all-reduce is not used: %s", problem)
            custom.max_tokens = 0
            return custom, problem
        own = [
            [_time(partial(call, x), group) for call in (custom.sum, group.all_reduce)]
            for x in (torch.zeros_like(like[:count]) for count in TOKEN_COUNTS)
        ]
        custom.check()
    times = torch.tensor(control.all_gather(own)).amax(0).tolist()  # A step waits for the slowest.
    custom.max_tokens, figures = judge(times)
    return custom, figures


def judge(times: Sequence[Sequence[float]]) -> tuple[int, str]:
    """Return the tokens up to which it always wins, and why. `times` has its own and NCCL's."""
    wins = len(list(takewhile(lambda pair: pair[0] < pair[1], times)))
    shown = sorted({0, max(wins - 1, 0), min(wins, len(times) - 1)})
    figures = (f"{times[i][0]:.1f} against {times[i][1]:.1f} at {TOKEN_COUNTS[i]}" for i in shown)
    most = TOKEN_COUNTS[wins - 1] if wins else 0
    return most, f"its microseconds and NCCL's, by tokens, are {', '.join(figures)}"


def _find_fault(
    custom: CustomAllReduce, group: Group, like: Tensor, weight: Tensor, control: Control
) -> str | None:
    """Compare it with NCCL's sum in float32 and the norm's twin, in both halves of the inboxes."""
    own, shared = (torch.Generator(like.device).manual_seed(n) for n in (1 + group.rank, 0))
    got, expected = [], []
    for count in (*TOKEN_COUNTS, 3, 1):
        x, stream = (like[:count].clone().normal_(generator=each) for each in (own, shared))
        total, twins_stream = group.all_reduce(x.float()).to(x.dtype), stream.clone()
        expected += [total, rms_norm(total, weight, 1e-6, twins_stream, 0.5), twins_stream]
        normed = custom.sum_and_norm(PendingNorm(x, stream, weight, 1e-6, 0.5))
        got += [custom.sum(x), normed, stream]
    results, exact = torch.cat(got).float().cpu(), torch.cat(expected).float().cpu()
    checksums = control.all_gather(zlib.crc32(results.numpy().tobytes()))
    error = float(((results - exact).norm(dim=1) / exact.norm(dim=1)).max())
    if custom.boxes.timed_out.item():
        return "a rank's data did not arrive; IOMMU or ACS can break peer-to-peer transfers"
    if not error <= CUSTOM_ALL_REDUCE.tolerance:
        return f"its result differs from NCCL's by {error:.2g}"
    if checksums[control.rank - group.rank] != checksums[control.rank]:
        return "the ranks' results differ"
    return None


def _time(call: Callable[[], Tensor], group: Group) -> float:
    """Return a call's microseconds in a CUDA graph. Every rank replays it as often."""

    def calls() -> tuple[()]:
        for _ in range(_CALLS):
            call()
        return ()

    graphs = CudaGraphs()
    with side_stream(torch.device("cuda", torch.cuda.current_device())):
        calls()
        torch.cuda.synchronize()
        group.wait_for_pending()
        graphs.capture("calls", calls)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for event in events:
            graphs.run("calls", calls)
            event.record()
    spans = (start.elapsed_time(end) for start, end in pairwise(events))
    return statistics.median(spans) * 1e3 / _CALLS


def _turned_off(config: EngineConfig, failed: Mapping[str, str]) -> str | None:
    with refusals():
        disabled = read_options(disable_kernels=config.disable_kernels).disabled
    if config.disable_custom_all_reduce:
        return "--disable-custom-all-reduce is set"
    if CUSTOM_ALL_REDUCE.name in disabled:
        return "--disable-kernels names it"
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return "NCCL_P2P_DISABLE=1 is set, and it needs peer-to-peer transfers"
    if config.enforce_eager:
        return "--enforce-eager is set, and it gains only in CUDA graphs"
    return failed.get(CUSTOM_ALL_REDUCE.name)
