"""What the benchmarks share: peak rates, recorded figures, real inputs, and vLLM's environment."""

import importlib.util
import json
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Row = dict[str, Any]

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # the default wherever real weights matter


def ceilings() -> tuple[float, float]:
    """Measure the GPU's peak rates: bytes read a second, and bf16 FLOPs a second."""
    from nibble.kernels.runtime.timing import measure_peak_rates

    return measure_peak_rates()


def describe_device(bandwidth: float, rate: float) -> str:
    import torch

    return (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: "
        f"reads {bandwidth / 1e12:.2f} TB/s, bf16 {rate / 1e12:.0f} TFLOP/s"
    )


def prepare_vllm() -> bool:
    """Return whether vLLM is installed, and if it is, keep it on loopback and offline."""
    if importlib.util.find_spec("vllm") is None:
        return False
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    if importlib.util.find_spec("flashinfer") is None:
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    return True


def read_text(path: Path | None = None) -> str:
    """The text of a file or, by default, the Python language reference as `help()` has it."""
    return path.read_text("utf-8-sig") if path else "\n".join(topics.values())


def write_json(path: Path | None, document: Row) -> None:
    if path:
        path.write_text(json.dumps(document, indent=1) + "\n")
