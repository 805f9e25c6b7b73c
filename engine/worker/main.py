"""A rank's `main`: it starts the engine, sends heartbeats and reports faults to the supervisor."""

import contextlib
import ctypes
import faulthandler
import gc
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.errors import KernelFault, NibbleError
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.rank_messages import Fault, Launch
from nibble.engine.launcher.watchdog import HEARTBEAT_SECONDS

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_OUT_OF_MEMORY_ADVICE = {
    "starting": "Stop other programs that hold memory, use more GPUs or a smaller checkpoint, "
    "lower --max-num-batched-tokens, or raise --cpu-offload-gb (`nibble explain` says to what)",
    "serving": "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs",
}


def start_engine(config: EngineConfig, control: Control, launch: Launch) -> Any:
    started = time.perf_counter()
    if config.device != "cpu":
        _start_cuda_driver()
    if config.cpu_offload_gb:
        # Loading frees most of each layer's experts. Small tensors that are then cut from those
        # blocks would keep gigabytes reserved, unless torch can release parts of a block.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    gc.disable()  # imports make many objects and no garbage
    # Imported late: torch takes seconds, and by now the rank has a heartbeat and reports errors.
    from nibble.engine.distributed.init import set_up_rank
    from nibble.engine.worker.loop import Engine
    from nibble.engine.worker.pipeline import PipelineEngine
    from nibble.engine.worker.replica import ReplicaEngine
    from nibble.engine.worker.startup.download import fetch_model

    gc.freeze()
    gc.enable()
    config, ranks, device = set_up_rank(config, control, launch.address, launch.master_address)
    logger.info("Imported torch and set up %s in %.1f s", device, time.perf_counter() - started)
    kind: type[Engine] = ReplicaEngine if config.data_parallel_size > 1 else Engine
    kind = PipelineEngine if config.pipeline_parallel_size > 1 else kind
    return kind(
        fetch_model(config, control), ranks, control, device, failed_kernels=launch.failed_kernels
    )


def main(start: Callable[[EngineConfig, Control, Launch], Any] = start_engine) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    supervisor_channel = Channel.inherit(int(sys.argv[-1]))
    try:
        launch: Launch = supervisor_channel.receive()
    except EOFError:
        _exit()
    _die_with(launch.parent_pid)
    log.configure(launch.rank, launch.log_level)
    log.hide_progress_bars_if_redirected()
    config = EngineConfig(**json.loads(launch.config_json))
    peers = [Channel.inherit(descriptor) for descriptor in launch.peer_descriptors]
    control = Control(launch.rank, config.world_size, peers, supervisor_channel, launch.address)
    client = None if launch.client_descriptor is None else Channel.inherit(launch.client_descriptor)
    heartbeat = threading.Thread(
        target=_send_heartbeats, args=(supervisor_channel, control), daemon=True
    )
    heartbeat.start()
    phase = "starting"
    try:
        engine = start(config, control, launch)
        control.barrier()
        phase = "serving"
        if client:
            supervisor_channel.send(engine.ready)
            engine.serve(client)
        else:
            engine.follow()
    except BaseException as error:
        supervisor_channel.send(_fault(error, control, phase))
    # Exiting now would break the other ranks' collectives, and their errors would hide the cause.
    heartbeat.join()
    _exit()


def _start_cuda_driver() -> None:
    """Initialize the CUDA driver while torch is imported. torch reports any failure later."""
    with contextlib.suppress(OSError, AttributeError):
        start = ctypes.CDLL("libcuda.so.1").cuInit
        threading.Thread(target=start, args=(0,), daemon=True).start()


def _die_with(parent_pid: int) -> None:
    """Have Linux kill this rank when its parent dies, even if it is frozen or holds the GIL."""
    with contextlib.suppress(AttributeError):  # only Linux has prctl
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        _exit()


def _send_heartbeats(supervisor_channel: Channel, control: Control) -> NoReturn:
    while not supervisor_channel.poll(HEARTBEAT_SECONDS):
        control.send_heartbeat(_location())
    _exit()


def _location() -> str:
    """Return the innermost function of Nibble's on the main thread's stack."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    ours = (frame for frame in frames if frame.f_globals.get("__name__", "").startswith("nibble."))
    frame = next(ours, innermost)
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _fault(error: BaseException, control: Control, phase: str) -> Fault:
    who, text = f"rank {control.rank}", _printable(str(error).strip())
    if isinstance(error, NibbleError):
        prefix = f"{who}: " if control.size > 1 else ""
        failures = error.failures if isinstance(error, KernelFault) else {}
        kernels = {kernel: prefix + _printable(problem) for kernel, problem in failures.items()}
        return Fault(prefix + text, failed_kernels=kernels)
    summary = ": ".join([type(error).__name__, *text.splitlines()[:1]])
    # Each allocator has its own words, and most raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "_alloc_failed")
    if "MemoryError" in type(error).__name__ or any(sign in text.lower() for sign in signs):
        return Fault(
            f"{who} ran out of memory while {phase}. {_OUT_OF_MEMORY_ADVICE[phase]}. {summary}"
        )
    trace = _printable("".join(traceback.format_exception(error)))
    return Fault(f"{who} failed while {phase}: {summary}", f"In {who}:\n{trace}")


def _printable(text: str) -> str:
    """Escape surrogates, which a path that is not UTF-8 holds and msgpack cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def _exit() -> NoReturn:
    """Exit without Python's shutdown, in which a process group can wait for its peers forever."""
    os._exit(0)
