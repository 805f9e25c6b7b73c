"""Published configs that mix formats give each module its scheme, however long they are."""

import pytest

from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.quant_methods import read_quant_config
from nibble.kernels.weight import Scheme
from tests.engine.checkpoint import writers
from tests.support import shared

V4 = "model.layers.3.ffn.experts.7.w1", "model.layers.3.attn.wq_b"


@pytest.mark.parametrize(
    ("name", "modules", "expected"),
    [
        ("deepseek-ai--DeepSeek-V4-Flash", V4, ["mxfp4 w4a16 1x32", "fp8 w8a8 128x128"]),
        ("deepseek-ai--DeepSeek-V4.1-Flash", V4, ["mxfp4 w4a16 1x32", "fp8 w8a8 32x32"]),
        ("nvidia--DeepSeek-V4-Flash-NVFP4", V4, ["nvfp4 w4a4 1x16", "fp8 w8a8 128x128"]),
        (
            "nvidia--MiniMax-M3-NVFP4",
            ("model.layers.9.block_sparse_moe.experts.7.w1", "model.layers.9.self_attn.q_proj"),
            ["nvfp4 w4a4 1x16", "fp8 w8a8 1x32"],
        ),
        (
            "poolside--Laguna-XS.2-FP8",
            ["model.layers.3.mlp.experts.7.up_proj"],
            ["fp8 w8a8 128x128"],
        ),
    ],
)
def test_a_published_config_declares_these_schemes(name, modules, expected):
    folder = shared("published-new", name)
    config = read_quant_config(folder, read_config(folder))
    found = [
        f"{Scheme(s.format, s.activation_bits)} {s.block_rows}x{s.group_size}"
        for s in map(config.declared, modules)
    ]
    assert found == expected and len(config.rules) <= 2


@pytest.mark.parametrize("method", ["modelopt", "quark", "auto-round"])
def test_a_look_up_takes_one_rule_for_each_scheme_and_not_for_each_module(tmp_path, method):
    def layers(even, odd):
        return {f"model.layers.{layer}.mlp": odd if layer % 2 else even for layer in range(1000)}

    mxfp4, mxfp8 = (
        export.config["global_quant_config"]
        for export in (writers.EXPORTS["quark-mxfp4"], writers.SPELLINGS["quark-mxfp8"])
    )
    settings = {
        "modelopt": writers.modelopt_config(
            "MIXED_PRECISION",
            quantized_layers=layers({"quant_algo": "MXFP4"}, {"quant_algo": "MXFP8"}),
        ),
        "quark": writers.quark_config(None, layer_quant_config=layers(mxfp4, mxfp8)),
        "auto-round": writers.auto_round_config(
            "auto_round:llm_compressor", data_type="mx_fp", extra_config=layers({}, {"bits": 8})
        ),
    }
    config = read_quant_config(tmp_path, {"quantization_config": settings[method]})
    formats = [config.declared(f"model.layers.{layer}.mlp.up_proj").format for layer in (998, 999)]
    assert formats == ["mxfp4", "fp8"] and len(config.rules) == 2
