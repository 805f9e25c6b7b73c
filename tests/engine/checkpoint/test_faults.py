"""A checkpoint that cannot be read right is refused, with the tensor and the file."""

import json

import pytest
import torch
from safetensors.torch import save_file

from nibble.engine.checkpoint.safetensors import Checkpoint
from nibble.engine.errors import CheckpointError, ConfigError
from tests.engine.checkpoint import writers
from tests.engine.checkpoint.writers import (
    EXPERTS,
    EXPORTS,
    NAMES,
    expert_tensors,
    named,
    open_folder,
    save,
)

ALL = slice(None)
VICTIM = f"{EXPERTS}.1.down_proj"
NORM = {"model.norm.weight": torch.ones(64)}
INT4 = EXPORTS["ct-int4"].config
AUTO_ROUND = writers.auto_round_config("auto_round:auto_gptq")


def rotated(location):
    steps = [{"location": "weight_input"}, {"location": location}]
    return {"transform_config": {"config_groups": {"R4": {"apply": steps}}}}


def load(folder, **options):
    return open_folder(folder, **options).experts(EXPERTS, NAMES, 2, 160, 256, range(2), ALL)


def damages(name, tensor):
    """Ways to spoil one tensor of a module. None removes it."""
    if name not in ("input_scale", "input_scale_2", "input_global_scale", "g_idx"):
        yield None
    yield torch.stack([tensor, tensor])
    if tensor.dim() and tensor.shape[-1] > 1:
        yield tensor[..., : tensor.shape[-1] // 2]
    yield tensor.float().to(torch.int16)
    if "scale" in name:
        spoiled = tensor.float().contiguous().clone()
        spoiled.view(-1)[-1] = 255 if tensor.dtype == torch.uint8 else torch.nan
        yield spoiled.to(tensor.dtype)
    if "g_idx" in name:
        yield tensor + 1


@pytest.mark.parametrize("name", sorted(EXPORTS.keys() - {"modelopt-w4a16"}))
def test_every_damaged_tensor_is_named_with_its_file(tmp_path, name):
    export = EXPORTS[name]
    tensors, _ = expert_tensors(export.write, 2, 160, 256)
    victims = [key for key in tensors if key.startswith(VICTIM) and "weight_shape" not in key]
    for victim in victims:
        for spoiled in damages(victim.rpartition(".")[2], tensors[victim]):
            changed = {k: t for k, t in (tensors | {victim: spoiled}).items() if t is not None}
            with pytest.raises(CheckpointError, match=r"model\.safetensors") as caught:
                load(save(tmp_path, changed, export.config))
            assert str(caught.value).startswith(f"{victim} ")


@pytest.mark.parametrize("last", ["blocks", "scales", "bias"])
def test_a_missing_fused_tensor_is_named(tmp_path, last):
    tensors = {}
    for name, n, k in [("gate_up_proj", 512, 160), ("down_proj", 160, 256)]:
        tensors[f"{name}_blocks"] = torch.zeros(2, n, k // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.zeros(2, n, k // 32, dtype=torch.uint8)
        tensors[f"{name}_bias"] = torch.zeros(2, n)
    del tensors[f"down_proj_{last}"]
    save(tmp_path, named(EXPERTS, tensors), {"quant_method": "mxfp4"}, model_type="gpt_oss")
    with pytest.raises(CheckpointError, match=f"{EXPERTS}.down_proj_{last} is missing from"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["pre_quant_scale", "input_rotation"])
def test_a_tensor_that_would_change_the_weight_is_not_ignored(tmp_path, name):
    tensors, _ = expert_tensors(writers.nvfp4, 2, 160, 256)
    save(tmp_path, tensors | {f"{VICTIM}.{name}": torch.ones(256)})
    with pytest.raises(CheckpointError, match=f"{VICTIM}.{name} in"):
        load(tmp_path)


def test_weights_that_cannot_be_quantized_are_named(tmp_path):
    tensors, _ = expert_tensors(writers.plain, 2, 160, 256)
    tensors[f"{VICTIM}.weight"][5, 5] = torch.inf
    with pytest.raises(CheckpointError, match=f"{VICTIM}.weight in .* NaN or infinity"):
        load(save(tmp_path, tensors), quantization="mxfp4")
    weights = open_folder(
        save(tmp_path, expert_tensors(writers.plain, 1, 32, 24)[0]), quantization="nvfp4"
    )
    with pytest.raises(CheckpointError, match=r"down_proj.weight .* multiple of 16 inputs, not 24"):
        weights.experts(EXPERTS, NAMES, 1, 32, 24, range(1), ALL)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (writers.gptq_config(3, 128), "3-bit"),
        (writers.gptq_config(4, 128, checkpoint_format="marlin"), "marlin"),
        (writers.gptq_config(4, 0), "group size of 0"),
        (writers.gptq_config(4, "many"), "cannot read the quantization config"),
        ({"quant_method": "gptq"}, "'bits' is missing"),
        (EXPORTS["awq"].config | {"version": "GEMV"}, "gemv"),
        (writers.compressed_config("int", 2, "channel"), "2-bit"),
        (INT4 | {"format": "marlin-24"}, "marlin-24"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        *((INT4 | rotated(at), f"rotation at run time .*R4.*{at}") for at in ("input", "k_cache")),
        (INT4 | {"nibble_format_version": 99}, "upgrade Nibble"),
        (EXPORTS["quark-mxfp4"].config | {"algo_config": [{"r4": True}]}, "rotation"),
        (EXPORTS["quark-mxfp4"].config | {"algo_config": {"r3": True}}, "rotation at run time"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation at run time"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True, "r4": True}}, "rotation at run time"),
        (AUTO_ROUND | {"extra_config": {"model.a": {"bits": 2}}}, "2-bit"),
        (AUTO_ROUND | {"extra_config": {"model.(": {"bits": 8}}}, "cannot read"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "packing_format 'mlx'"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "mx_int"),
        (writers.auto_round_config("auto_round:auto_awq", 8), "8-bit AWQ"),
        (writers.modelopt_config("MXFP8", group_size=16), "MXFP8 with group_size 16"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6"}}}, "fp6"),
    ],
)
def test_an_unknown_scheme_is_named_with_its_config_file(tmp_path, config, cause):
    with pytest.raises(CheckpointError, match=f"config.json: .*{cause}"):
        open_folder(save(tmp_path, NORM, config))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><title>Not found</title>", "not a safetensors file"),
        (lambda data: data.replace(b"[64]", b"[65]"), "does not fit its shape"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, spoil, cause):
    file = save(tmp_path, NORM) / "model.safetensors"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(CheckpointError, match=f"model.safetensors .*{cause}"):
        open_folder(tmp_path)


def test_absent_shards_are_named(tmp_path):
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    save(tmp_path, NORM, file=first)
    with pytest.raises(CheckpointError, match="only 1 of the files"):
        open_folder(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    files = {"model.norm.weight": first, "lm_head.weight": second}
    index.write_text(json.dumps({"weight_map": files}))
    with pytest.raises(CheckpointError, match=second):
        open_folder(tmp_path)
    save(tmp_path, {"other": torch.ones(1)}, file=second)
    with pytest.raises(CheckpointError, match=f"lm_head.weight is missing from .*{second}$"):
        open_folder(tmp_path).linear("lm_head", 4, 4, ALL, ALL)


def test_other_files_are_not_taken_for_weights(tmp_path):
    for file in ("expected.safetensors", "consolidated.safetensors", "._model.safetensors"):
        save(tmp_path, {"model.norm.weight": torch.zeros(64)}, file=file)
    save(tmp_path / "original", NORM)
    with pytest.raises(CheckpointError, match="--load-format dummy"):
        open_folder(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match=r"pytorch_model.bin but no .safetensors"):
        open_folder(tmp_path)
    save(tmp_path, {"model.norm.weight": torch.zeros(64)}, file="backup.safetensors")
    assert open_folder(save(tmp_path, NORM)).tensor("model.norm.weight", (64,)).all()


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("modelopt-nvfp4", ["modelopt", "modelopt_fp4", "nvfp4", "fp4"], ["mxfp4", "quark", "fp8"]),
        ("modelopt-fp8", ["modelopt", "fp8"], ["modelopt_fp4", "fp4"]),
        ("ct-mxfp4", ["mxfp4", "fp4"], ["nvfp4"]),
        ("ct-int4", ["compressed-tensors", "compressed_tensors", "int4"], ["int8", "gptq"]),
        ("gptq-int4", ["gptq", "gptq_marlin", "moe_wna16"], ["awq"]),
        ("awq", ["awq", "AWQ_marlin", "moe_wna16"], ["nvfp4"]),
        ("mxfp8", ["mxfp8", "modelopt_mxfp8", "fp8"], ["mxfp4"]),
        ("block-fp8", ["fp8", "deepseek_v4_fp8"], ["mxfp8", "w4afp8"]),
        ("w4afp8", ["w4afp8"], ["awq"]),
        ("auto-round-awq", ["auto-round", "auto_round", "inc", "moe_wna16"], ["fp8"]),
        ("plain", ["nvfp4", "fp4", "int8"], ["awq", "fp8", "nonsense"]),
    ],
)
def test_the_quantization_option_is_checked_against_the_files(tmp_path, name, accepted, refused):
    save(tmp_path, NORM, (EXPORTS | writers.SPELLINGS)[name].config)
    for option in accepted:
        assert open_folder(tmp_path, quantization=option).has("model.norm")
    for option in refused:
        with pytest.raises(ConfigError, match=f"--quantization '?{option}"):
            open_folder(tmp_path, quantization=option)


def test_a_folder_may_lack_the_shards_that_nothing_reads(tmp_path):
    last, draft = "model.layers.1.a.weight", "model.layers.2.a.weight"
    save_file({last: torch.ones(2), draft: torch.ones(2)}, tmp_path / "a.safetensors")
    files = dict.fromkeys([last, draft], "a.safetensors")
    files |= {"model.layers.2.b.weight": "draft.safetensors", "visual.a": "vision.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert list(Checkpoint(tmp_path).entries) == [last]
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(CheckpointError, match=r"1 missing file\(s\): draft"):
        Checkpoint(tmp_path)
