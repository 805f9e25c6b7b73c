"""The shards of a published model's MoE layer, run in turn and summed, equal the whole layer."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.distributed.sharding import to_slice
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MoE
from nibble.engine.models.registry import describe
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.specs import FeedForward, PendingNorm
from nibble.kernels.weight import Format, QuantWeight
from tests.support import DEVICE, distance

# The defaults of these two families are the sizes of Qwen3-30B-A3B and gpt-oss-120b.
QWEN = {"model_type": "qwen3_moe", "norm_topk_prob": True}
GPT_OSS = {"model_type": "gpt_oss"}
KIMI = {"model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
SMALL = {"hidden_size": 128, "num_local_experts": 10}
GROUPS = {Format.NVFP4: 16, Format.MXFP4: 32, Format.INT4: 32}
TOKENS = 9


class RandomLayer:
    """Stands in for a checkpoint: it makes whole weights on the device and cuts them."""

    def __init__(self, format, biased):
        self.format, self.biased, self.made = format, biased, {}

    def has(self, name):
        return True

    def skip(self, prefix):
        pass

    def shard_alignment(self, name):
        return GROUPS[self.format] if self.format.is_fp4 else 8

    def group_size(self, name):
        return GROUPS[self.format]

    def tensor(self, name, shape, rows=slice(None), dtype=torch.bfloat16):
        if name not in self.made:
            self.made[name] = torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5
        return self.made[name][rows].to(dtype)

    def linear(self, module, n, k, rows, columns):
        return QuantWeight(Format.PLAIN, self.tensor(module, (n, k))[rows, columns].contiguous())

    def experts(self, container, names, num_experts, hidden, width, held, channels):
        gate, up = (self._stack(name, num_experts, width, hidden) for name in names[:2])
        down = self._stack(names[2], num_experts, hidden, width)
        mine = to_slice(held)
        spec = FeedForward(
            gate.expert(mine).rows(channels),
            up.expert(mine).rows(channels),
            down.expert(mine).columns(channels.start, channels.stop),
        )
        if self.biased:
            spec = replace(
                spec,
                gate_bias=self.tensor("gate", (num_experts, width))[mine, channels].contiguous(),
                up_bias=self.tensor("up", (num_experts, width))[mine, channels].contiguous(),
                down_bias=self.tensor("down", (num_experts, hidden))[mine],
            )
        return [(list(held), spec)]

    def _stack(self, name, count, n, k):
        if name in self.made:
            return self.made[name]
        group, options = GROUPS[self.format], {"dtype": torch.uint8, "device": DEVICE}
        codes = torch.randint(256, (count, n, k // 2), **options)
        noise = torch.rand(count, n, k // group, dtype=torch.bfloat16, device=DEVICE) + 0.5
        if self.format is Format.NVFP4:
            outer = (torch.rand(count, device=DEVICE) + 0.5) / (3 * k**0.5)
            extra = {"scales": noise.to(torch.float8_e4m3fn), "global_scale": outer}
        elif self.format is Format.MXFP4:
            extra = {"scales": torch.randint(118, 121, noise.shape, **options)}
        else:
            extra = {"scales": noise / (5 * k**0.5)}
        self.made[name] = QuantWeight(self.format, codes, group_size=group, **extra)
        return self.made[name]


@pytest.mark.parametrize(
    ("config", "format"),
    [
        pytest.param(QWEN, Format.NVFP4, id="Qwen3-30B-A3B", marks=pytest.mark.gpu),
        pytest.param(GPT_OSS, Format.MXFP4, id="gpt-oss-120b", marks=pytest.mark.gpu),
        pytest.param(KIMI, Format.INT4, id="Kimi-K2.5", marks=pytest.mark.gpu),
        pytest.param(QWEN | SMALL, Format.NVFP4, id="small Qwen"),
        pytest.param(GPT_OSS | SMALL, Format.MXFP4, id="small gpt-oss"),
        pytest.param(KIMI | SMALL, Format.INT4, id="small Kimi"),
    ],
)
def test_the_shards_of_a_layer_sum_to_the_whole(config, format):
    if DEVICE.type == "cuda" and "hidden_size" in config:
        pytest.skip("the small layers stand in for the full ones where there is no GPU")
    architecture = describe(config, max_model_len=16)
    shape = architecture.layers[-1][-1]
    weights = RandomLayer(format, biased=shape.router.bias)
    x = torch.randn(TOKENS, architecture.hidden_size, device=DEVICE).bfloat16()
    batch = SimpleNamespace(num_real_tokens=None)  # no padding

    def term(rank, size, by_expert=False, moe_backend="auto"):
        group, backend = Group(rank, size), Backend(DEVICE, torch.bfloat16, moe_backend)
        build = Builder(architecture, weights, backend, Ranks(group, group), by_expert)
        block = MoE(build, "layer", shape, index=0)
        pending = PendingNorm(x, None, torch.ones_like(x[0]), architecture.norm_eps)
        return block(pending if block.fuses_norm else backend.apply_norm(pending), batch).float()

    whole = term(0, 1)
    assert distance(whole, term(0, 1, moe_backend="reference")) < 0.01
    for size, by_expert in [(2, False), (3, False), (4, False), (8, False), (4, True)]:
        total = sum(term(rank, size, by_expert) for rank in range(size))
        assert distance(total, whole) < 0.01, f"{size} ranks, {by_expert=}"
