"""What each of vLLM's processes needs before throughput.py can time it."""

import contextlib
import functools
import inspect

import torch


def fill(tensor: torch.Tensor, name: str = "", *, vocab_size: int) -> None:
    """Fill a dummy weight. Only embeddings are large, so the token decides the routing.

    That keeps the routing uniform, as it is with Nibble's own dummy weights.
    """
    data = tensor.data
    if data.dtype == torch.uint8 and "scale" in name:
        data.random_(117, 119)
    elif data.dtype == torch.uint8:
        data.random_(0, 256)
    elif data.dtype == torch.float8_e4m3fn:
        data.copy_(torch.rand_like(data, dtype=torch.float32) * 256 + 128)
    elif not data.is_floating_point():
        return
    elif "weight_global_scale" in name:
        data.fill_(256 / 0.001)
    elif "bias" in name:
        data.normal_(0, 0.001)
    elif data.dim() < 2 or "scale" in name:
        data.fill_(1)
    else:
        data.normal_(0, 1 if len(data) >= vocab_size else 0.004)


def prepare_process(vocab_size: int) -> None:
    """Install `fill`, and let vLLM run on torch 2.11, which is older than it asks for."""
    from torch.fx.passes import split_module
    from vllm.model_executor.model_loader import dummy_loader

    dummy_loader.initialize_single_dummy_weight = functools.partial(fill, vocab_size=vocab_size)
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        # Not in torch 2.11. vLLM handles subgraphs that return a bare tensor too.
        split_module.split_module = lambda *args, tuple_return=False, **kw: split(*args, **kw)
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # used at shutdown


def inspect_model(architecture: str) -> None:
    """Inspect the model's class early: this slow step needs no GPU, and vLLM caches its result."""
    from vllm import LLM, ModelRegistry  # noqa: F401  # LLM is imported on first use

    with contextlib.suppress(Exception):  # the start then takes it, and reports any fault
        ModelRegistry.models[architecture].inspect_model_cls()
