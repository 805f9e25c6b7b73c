"""A start from the tokenizer cache gives the ids, special tokens and chats of transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.lib.tiny import CHAT_TEMPLATE, write_tokenizer
from nibble.engine.checkpoint.hub import locate
from nibble.engine.frontend.text import tokenizer_cache, tokenizer_loader
from nibble.engine.frontend.text.chat_template import ChatTemplate
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from tests.engine.frontend.vocabularies import write_sentencepiece, write_tiktoken
from tests.stub import stub_folder

TEXTS = ["", " ", "a b", "  It's 12345 é e\u0301 漢🙂\r\n\n\tdef f(x):  return x ", "<s> a</s>b"]
CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " é? "},
    {"role": "assistant", "content": "Once "},
]
TOOLS = [{"type": "function", "function": {"name": "é<", "description": "", "parameters": {}}}]
NAMED = "{{ image_token }}{{ bos_token }}{{ eos_token }}{{ unk_token }}" + CHAT_TEMPLATE
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
REAL += ["openai-community/gpt2"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    import huggingface_hub.constants  # noqa: F401  # has then chosen its own cache

    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("cache")))
    return home / "nibble" / "tokenizers"


def change_settings(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_second_start_agrees(folder, monkeypatch):
    hf = load_tokenizer(folder).hf
    monkeypatch.delattr(tokenizer_loader, "_from_pretrained")
    ours = load_tokenizer(folder)
    for text in [*TEXTS, " a".join(hf.get_added_vocab())]:
        for special in (False, True):
            ids = hf(text, add_special_tokens=special).input_ids
            assert ours.encode(text, special) == ids
            assert ours.decode(ids) == hf.decode(ids, clean_up_tokenization_spaces=False)
    assert list(map(ours.id_to_token, range(len(hf)))) == hf.convert_ids_to_tokens(
        list(range(len(hf)))
    )
    assert ours.added_ids == hf.get_added_vocab()
    assert ours.special_ids >= set(hf.all_special_ids)
    assert ours.info.special_tokens_map == hf.special_tokens_map
    assert ours.info.eos_token_id == hf.eos_token_id
    for options in [{"add_generation_prompt": True}, {"tools": TOOLS}] if hf.chat_template else []:
        expected = hf.apply_chat_template(CHAT, tokenize=False, **options)
        assert ours.apply_chat_template(hf.chat_template, CHAT, options) == expected


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (write_tokenizer, {}),
        (write_tokenizer, {"tokenizer_class": "Qwen2Tokenizer"}),  # adds a normalizer
        (write_tokenizer, {"split_special_tokens": True, "pad_token": "<new>"}),
        (write_tokenizer, {"extra_special_tokens": {"image_token": "<i>"}, "chat_template": NAMED}),
        (write_sentencepiece, {}),
        (write_sentencepiece, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_a_cached_tokenizer_agrees_with_transformers(tmp_path, monkeypatch, write, settings):
    write(tmp_path)
    change_settings(tmp_path, **settings)
    assert_second_start_agrees(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_cached_published_tokenizer_agrees_with_transformers(monkeypatch, name):
    assert_second_start_agrees(locate(name, weights=False), monkeypatch)


def test_a_second_start_imports_neither_torch_nor_llguidance(tmp_path):
    load_tokenizer(stub_folder(tmp_path))
    script = f"""
import sys
import nibble.server.http.app
from nibble.engine.config import EngineConfig
from nibble.engine.frontend.text.model_files import load_model_files
text = load_model_files(EngineConfig(sys.argv[1]))
assert text.tokenizer.encode(text.template.render({CHAT!r}))
sys.exit(sorted({{"torch", "llguidance"}} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_changed_files_are_read_again(tmp_path):
    write_tokenizer(tmp_path)
    load_tokenizer(tmp_path)
    change_settings(tmp_path, eos_token="<|im_start|>")
    assert load_tokenizer(tmp_path).info.special_tokens_map["eos_token"] == "<|im_start|>"
    (tmp_path / "chat_template.jinja").write_text("new")
    assert ChatTemplate(load_tokenizer(tmp_path)).source == "new"


@pytest.mark.parametrize("keep", [0, 20, -20])
def test_a_damaged_entry_is_replaced(tmp_path, cache, keep):
    write_tokenizer(tmp_path)
    load_tokenizer(tmp_path)
    [path] = cache.iterdir()
    path.write_bytes(path.read_bytes()[:keep])
    assert load_tokenizer(tmp_path).encode("a") == [97]
    assert tokenizer_cache.read(path)


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, cache, caplog):
    write_tokenizer(tmp_path)
    cache.parent.touch()
    assert load_tokenizer(tmp_path).encode("a") == [97]
    assert "XDG_CACHE_HOME" in caplog.text


def test_other_files_with_like_names_need_not_be_readable(tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    expected, read = tokenizer_cache.path_for(tmp_path, False), Path.read_bytes
    (tmp_path / "hf_token").touch()
    with (tmp_path / "tokenized.arrow").open("wb") as huge:
        huge.truncate(1 << 30)

    def as_another_user(path):  # root may read anything
        if path.name == "hf_token":
            raise PermissionError(path)
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", as_another_user)
    assert tokenizer_cache.path_for(tmp_path, False) == expected


def test_the_cache_is_bounded_and_holds_no_remote_code(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "MAX_ENTRIES", 2)
    write_tiktoken(tmp_path)
    load_tokenizer(tmp_path, trust_remote_code=True)
    assert not cache.exists()
    write_tokenizer(tmp_path)
    for length in range(3):
        change_settings(tmp_path, model_max_length=100 + length)
        load_tokenizer(tmp_path)
    assert len(list(cache.iterdir())) == 2
