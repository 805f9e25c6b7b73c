"""Finding a model and reading its config. The hubs are stand-ins, so nothing is downloaded."""

import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.hub import locate
from nibble.engine.errors import CheckpointError

SMALL = {
    "config.json": "{}",
    "tiktoken.model": "",
    "tokenization_x.py": "",
    "chat_template.jinja": "",
}
UNWANTED = ["original/config.json", "original/model.safetensors", "metal/model.bin"]
UNWANTED += ["consolidated.safetensors", "pytorch_model.bin"]


@pytest.fixture(params=["hugging face", "modelscope"])
def hub(request, tmp_path, monkeypatch):
    hub = SimpleNamespace(files=SMALL | dict.fromkeys(UNWANTED, ""), fetched=set(), asked=set())

    def download(name, *, revision, cache_dir, allow_patterns, ignore_patterns, **_):
        hub.asked.add((request.param, name, revision, cache_dir))
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in filter_repo_objects(hub.files, **patterns):
            hub.fetched.add(file)
            (tmp_path / file).write_text(hub.files[file])
        return str(tmp_path)

    monkeypatch.setenv("VLLM_USE_MODELSCOPE", str(request.param == "modelscope"))
    if request.param == "modelscope":
        monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=download))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    else:
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


def test_only_the_text_models_shards_are_downloaded(hub):
    files = {"model.norm.weight": "a.safetensors", "vision_tower.weight": "b.safetensors"}
    hub.files |= dict.fromkeys(files.values(), "")
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": files})
    locate("org/model", revision="v2", download_dir="cache", weights=False)
    assert hub.fetched == {*SMALL, "model.safetensors.index.json"}
    locate("org/model", revision="v2", download_dir="cache", weights=True)
    assert hub.fetched == {*SMALL, "model.safetensors.index.json", "a.safetensors"}
    assert [asked[1:] for asked in hub.asked] == [("org/model", "v2", "cache")]


@pytest.mark.parametrize("file", ["model.safetensors", "gptq_model-4bit.safetensors"])
def test_weights_without_an_index_are_downloaded(hub, file):
    hub.files[file] = ""
    locate("org/model", weights=True)
    assert hub.fetched == {*SMALL, file}


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError, "is gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_a_refusal_by_the_hub_says_what_to_do(monkeypatch, error, advice):
    def refuse(*args, **options):
        raise error.__new__(error)

    monkeypatch.delenv("VLLM_USE_MODELSCOPE", raising=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(CheckpointError, match=advice):
        locate("org/model", revision="v9", weights=False)


def test_offline_the_cache_serves_what_it_has(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_USE_MODELSCOPE", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        locate("org/model", download_dir=str(tmp_path), weights=False)
    cache, commit = tmp_path / "models--org--model", "a" * 40
    (snapshot := cache / "snapshots" / commit).mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    assert locate("org/model", download_dir=str(tmp_path), weights=True) == snapshot.resolve()


def test_modelscope_is_an_optional_extra(monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(CheckpointError, match=r"nibble-serve\[modelscope\]"):
        locate("org/model", weights=False)


def test_a_path_is_never_taken_for_a_hub_name(tmp_path, hub):
    assert locate(str(tmp_path), weights=True) == tmp_path
    for name in (str(tmp_path / "absent"), "./absent", "a/b/c"):
        with pytest.raises(CheckpointError, match="does not exist"):
            locate(name, weights=True)
    assert not hub.asked


def test_finding_a_model_does_not_import_torch():
    code = "import sys, nibble.engine.checkpoint.hub; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


YARN = {"rope_theta": 5.0, "rope_type": "yarn", "factor": 4}
OLD = {"torch_dtype": "float16", "rope_theta": 5.0, "rope_scaling": {"type": "yarn", "factor": 4}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (OLD, {}),
        ({"dtype": "float16", "rope_parameters": YARN, "rope_scaling": None}, {}),
        ({"dtype": "float16", "text_config": {"dtype": None, "rope_parameters": YARN}}, {}),
        ({"dtype": "float32", "rope_parameters": {"rope_type": "default", "rope_theta": 1}}, OLD),
        (OLD | {"rope_scaling": None}, {"rope_parameters": {"rope_type": "yarn", "factor": 4}}),
    ],
)
def test_every_spelling_of_a_config_reads_the_same(tmp_path, config, overrides, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    assert read_config(tmp_path, overrides) == {"dtype": "float16", "rope_parameters": YARN}


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "has no config.json"), ("{,", "not valid JSON"), ("[]", "object")]
)
def test_a_bad_config_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        read_config(tmp_path)


@pytest.mark.parametrize("prefix", ["", "language_model."])
def test_shards_of_mtp_layers_alone_are_downloaded_only_for_speculation(hub, prefix):
    layers = {2: "draft.safetensors", 1: "last.safetensors", 20: "unknown.safetensors"}
    files = {f"{prefix}model.layers.{index}.a.weight": file for index, file in layers.items()}
    text = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    hub.files |= dict.fromkeys(files.values(), "")
    hub.files["config.json"] = json.dumps({"text_config": text} if prefix else text)
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": files})
    locate("org/model", weights=True)
    assert hub.fetched & {*files.values()} == {"last.safetensors", "unknown.safetensors"}
    locate("org/model", weights=True, mtp=True)
    assert hub.fetched >= {*files.values()}
