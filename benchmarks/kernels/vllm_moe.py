"""The peers of moe.py: vLLM's own MoE layer with one backend selected.

So a peer's weight layout, padding and tuning are what a vLLM user gets. Written for vLLM 0.35.
"""

import functools
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.moe_cases import FORMATS, Batch, Block, Layer
from benchmarks.lib.models import quantization_config


@dataclass(frozen=True)
class Peer:
    backend: str  # vLLM's moe_backend
    formats: tuple[str, ...]
    humming_gemm: str = "indexed"
    clamped: bool = False  # computes gpt-oss's variant of SwiGLU


PEERS = {
    "humming": Peer("humming", FORMATS),
    "humming-grouped": Peer("humming", FORMATS, humming_gemm="grouped"),
    "marlin": Peer("marlin", FORMATS),
    "triton-kernels": Peer("triton", ("mxfp4",), clamped=True),
}


@functools.cache
def _start_vllm() -> None:
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    with set_current_vllm_config(VllmConfig()):
        store = f"file://{tempfile.mkdtemp()}/store"
        distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
        distributed.initialize_model_parallel(1, 1)
    init_workspace_manager(torch.device("cuda", 0))


def _load(module: Any, layer: Layer, interleave: bool) -> None:
    """Copy canonical weights into vLLM's checkpoint-order parameters, zero padded."""
    for name, matrix, parts in (("w13", layer.gate_up, 2), ("w2", layer.down, 1)):
        packed = f"{name}_weight" + ("" if matrix.format == "mxfp4" else "_packed")
        for key, value in ((packed, matrix.codes), (f"{name}_weight_scale", matrix.scales)):
            target = getattr(module, key).data.view(torch.uint8).zero_()
            source = value.view(torch.uint8).unflatten(1, (parts, -1))
            if interleave:
                target = target.unflatten(1, (-1, parts)).transpose(1, 2)
            else:
                target = target.unflatten(1, (parts, -1))
            target[:, :, : source.shape[2], : source.shape[3]] = source
        if matrix.global_scale is not None:
            stored = getattr(module, f"{name}_weight_global_scale").data
            stored.view(len(stored), -1).copy_(1 / matrix.global_scale[:, None])
            getattr(module, f"{name}_input_global_scale").data.fill_(1)


def build(peer: Peer, layer: Layer, tokens: Sequence[int]) -> Block:
    """Build a peer on its own copy of the weights. Any later call may overwrite a result."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config

    _start_vllm()
    os.environ["VLLM_HUMMING_MOE_GEMM_TYPE"] = peer.humming_gemm
    shape = layer.shape
    stored = quantization_config(layer.down.format.value, layer.down.group_size)
    method = "gpt_oss_mxfp4" if peer.clamped else stored["quant_method"]
    config = VllmConfig()
    config.kernel_config.moe_backend = peer.backend
    config.scheduler_config.max_num_batched_tokens = max(tokens)
    with set_current_vllm_config(config), torch.device("cuda"):
        module = FusedMoEFactory(
            shape.experts,
            shape.top_k,
            shape.hidden,
            shape.width,
            params_dtype=torch.bfloat16,
            quant_config=get_quantization_config(method).from_config(stored),
            prefix="experts",
            activation="swigluoai" if peer.clamped else "silu",
            has_bias=peer.clamped,
        ).routed_experts
    with set_current_vllm_config(config):
        _load(module, layer, interleave=peer.clamped)
        module.quant_method.process_weights_after_loading(module)
    if peer.backend == "humming":
        # Humming compiles a kernel for every range of sizes; leave out those never reached.
        experts = module.quant_method.moe_kernel.fused_experts
        for key in ("w13_tuning_config", "w2_tuning_config"):
            sizes = [1, *(m * shape.top_k for m in tokens)]
            used = [r for r in getattr(experts, key) if any(r[0] < n <= r[1] for n in sizes)]
            setattr(experts, f"{key}_str", json.dumps(used))
    padding = module.hidden_size - shape.hidden

    def block(batch: Batch) -> Tensor:
        x = F.pad(batch.hidden, (0, padding)) if padding else batch.hidden
        with set_current_vllm_config(config), set_forward_context(None, config):
            if module.quant_method.is_monolithic:
                out: Tensor = module.forward_monolithic(x, batch.logits)
            else:
                out = module.forward_modular(x, batch.weights, batch.ids)
        return out[:, : shape.hidden]

    return block
