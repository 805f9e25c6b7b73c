"""One rank's process. `EngineProcess` starts it; it is not for running by hand."""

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
from nibble.engine.ipc.rank_messages import Fault, Launch, Pulse
from nibble.engine.launcher.bytecode import keep_bytecode
from nibble.engine.launcher.watchdog import PULSE_SECONDS

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_MORE_MEMORY = {
    "starting": "Stop other programs that hold memory, use more GPUs or a smaller checkpoint, or "
    "lower --max-num-batched-tokens",
    "serving": "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs",
}


def start_engine(config: EngineConfig, control: Control, launch: Launch) -> Any:
    started = time.perf_counter()
    keep_bytecode()
    if config.device != "cpu":
        _start_cuda_driver()
    gc.disable()  # imports make many objects and no garbage
    # Imported late: torch takes seconds, and by now the rank has a pulse and can report errors.
    from nibble.engine.distributed.init import set_up_rank
    from nibble.engine.worker.loop import Engine
    from nibble.engine.worker.startup.download import fetch_model

    gc.freeze()
    gc.enable()
    config, ranks, device = set_up_rank(config, control, launch.address, launch.first_address)
    logger.info("Imported torch and set up %s in %.1f s", device, time.perf_counter() - started)
    return Engine(
        fetch_model(config, control), ranks, control, device, failed_kernels=launch.failed_kernels
    )


def main(start: Callable[[EngineConfig, Control, Launch], Any] = start_engine) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    lifeline = Channel.inherit(int(sys.argv[-1]))
    try:
        launch: Launch = lifeline.receive()
    except EOFError:
        _exit()
    _die_with(launch.parent_pid)
    log.configure(launch.rank, launch.log_level)
    config = EngineConfig(**json.loads(launch.config_json))
    peers = [Channel.inherit(descriptor) for descriptor in launch.peer_descriptors]
    control = Control(launch.rank, config.world_size, peers, lifeline)
    client = None if launch.client_descriptor is None else Channel.inherit(launch.client_descriptor)
    pulse = threading.Thread(target=_pulse, args=(lifeline, control), daemon=True)
    pulse.start()
    doing = "starting"
    try:
        engine = start(config, control, launch)
        control.exchange(None)
        doing = "serving"
        if client:
            lifeline.send(engine.ready)
            engine.serve(client)
        else:
            engine.follow()
    except BaseException as error:
        lifeline.send(_fault(error, control, doing))
    # Leaving now would break the other ranks' connections, and bury the cause under their errors.
    pulse.join()
    _exit()


def _start_cuda_driver() -> None:
    """While torch is being imported. If the driver is absent or at fault, torch says so later."""
    with contextlib.suppress(OSError, AttributeError):
        start = ctypes.CDLL("libcuda.so.1").cuInit
        threading.Thread(target=start, args=(0,), daemon=True).start()


def _die_with(parent_pid: int) -> None:
    """The lifeline does this too, but not for a rank that is frozen or holds Python's lock."""
    with contextlib.suppress(AttributeError):  # only Linux has prctl
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        _exit()


def _pulse(lifeline: Channel, control: Control) -> NoReturn:
    while not lifeline.poll(PULSE_SECONDS):
        task = control.task
        lifeline.send(Pulse(control.rank, task, "" if task is None else _place()))
    _exit()


def _place() -> str:
    """The innermost function of Nibble's that the main thread is in."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    ours = (frame for frame in frames if frame.f_globals.get("__name__", "").startswith("nibble."))
    frame = next(ours, innermost)
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _fault(error: BaseException, control: Control, doing: str) -> Fault:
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
        return Fault(f"{who} ran out of memory while {doing}. {_MORE_MEMORY[doing]}. {summary}")
    trace = _printable("".join(traceback.format_exception(error)))
    return Fault(f"{who} failed while {doing}: {summary}", f"In {who}:\n{trace}")


def _printable(text: str) -> str:
    """A path that is not UTF-8 holds surrogates, which a message cannot carry."""
    return text.encode(errors="backslashreplace").decode()


def _exit() -> NoReturn:
    """Without Python's own shutdown, in which a process group can wait for its peers forever."""
    os._exit(0)
