"""A rank peaks at no more than its final weights and one layer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.engine.checkpoint.writers import NAMES, named, nvfp4, save

LAYERS, HIDDEN, WIDTH, COUNT = 6, 1024, 768, 32
# In a process of its own, whose heap has no room left over from other tests.
MEASURE = """
import sys, threading, time, psutil, torch
from nibble.engine.distributed.group import Group, Ranks
from tests.engine.forward import load

def watch():
    while True:
        sizes.append(psutil.Process().memory_info().rss)
        time.sleep(0.005)

ranks = Ranks(Group(1, 2), Group(1, 2))
small = {"num_hidden_layers": 1, "num_experts": 2}
load(sys.argv[1], torch.bfloat16, ranks=ranks, hf_overrides=small, load_format="dummy")
sizes = [psutil.Process().memory_info().rss]
threading.Thread(target=watch, daemon=True).start()
model = load(sys.argv[1], torch.bfloat16, ranks=ranks)
print(model.weight_bytes, max(sizes) - sizes[0])
"""


def write_model(folder):
    wide, tall = nvfp4(WIDTH, HIDDEN)[0], nvfp4(HIDDEN, WIDTH)[0]
    layer = {f"self_attn.{name}_proj.weight": torch.ones(128, HIDDEN) for name in "qkv"}
    layer |= {f"self_attn.{name}_norm.weight": torch.ones(64) for name in "qk"}
    layer |= {f"{at}_layernorm.weight": torch.ones(HIDDEN) for at in ("input", "post_attention")}
    layer["self_attn.o_proj.weight"] = torch.ones(HIDDEN, 128)
    layer["mlp.gate.weight"] = torch.ones(COUNT, HIDDEN)
    for expert in range(COUNT):
        for name, matrix in zip(NAMES, (wide, wide, tall), strict=True):
            layer |= named(f"mlp.experts.{expert}.{name}", matrix)
    tensors = {"model.embed_tokens.weight": torch.ones(64, HIDDEN)}
    tensors["model.norm.weight"] = torch.ones(HIDDEN)
    for index in range(LAYERS):
        tensors |= named(f"model.layers.{index}", layer)
    config = {"model_type": "qwen3_moe", "vocab_size": 64, "tie_word_embeddings": True}
    config |= {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config |= {"num_experts": COUNT, "num_experts_per_tok": 2, "max_position_embeddings": 64}
    return save(folder, tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, **config)


@pytest.mark.slow
def test_a_rank_on_the_cpu_peaks_at_its_weights_and_one_layer(tmp_path):
    command = [sys.executable, "-c", MEASURE, write_model(tmp_path)]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[3])
    final, peak = map(int, printed.split())
    assert final / 2 < peak < final + final / LAYERS
