import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gpt2 import tokenization_gpt2

from benchmarks.lib.tiny import write_tokenizer
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.frontend.text.detokenizer import WindowDetokenizer
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from tests.engine.frontend.vocabularies import write_sentencepiece, write_tiktoken
from tests.stub import stub_folder

WRITERS = {"bytes": write_tokenizer, "pieces": write_sentencepiece, "tiktoken": write_tiktoken}
TEXT = st.text("ab  é\n漢🙂", max_size=20)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    loaded = {}
    for kind, write in WRITERS.items():
        write(folder := tmp_path_factory.mktemp(kind))
        loaded[kind] = load_tokenizer(folder, trust_remote_code=kind == "tiktoken")
    return loaded


def pieces_of(stream, tokens):
    return [*map(stream.step, tokens), stream.flush()]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("fallback", [False, True])
@given(text=TEXT)
def test_a_stream_continues_the_prompt_and_never_splits_a_character(
    tokenizers, kind, fallback, text
):
    tokenizer = tokenizers[kind]
    prompt = tokenizer.encode("a")
    tokens = tokenizer.encode("a" + text)[len(prompt) :]
    stream = (
        WindowDetokenizer(tokenizer.decode, prompt, ())
        if fallback
        else tokenizer.detokenizer(prompt, ())
    )
    assert "".join(pieces_of(stream, tokens)) == text
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()


@pytest.mark.parametrize("kind", ["bytes", "tiktoken"])
@given(tokens=st.lists(st.sampled_from([97, 0xF0, 0x9F, 0x99, 0xE6, 0xFF, 257, 999]), max_size=12))
@pytest.mark.parametrize("skip", [False, True])
def test_invalid_bytes_and_unknown_ids_stream_as_they_decode(tokenizers, kind, skip, tokens):
    tokenizer = tokenizers[kind]
    stream = tokenizer.detokenizer([97], tokenizer.special_ids if skip else ())
    assert "".join(pieces_of(stream, tokens)) == tokenizer.decode(tokens, skip)


def test_text_is_sent_as_soon_as_its_character_is_whole(tokenizers):
    for kind in ("bytes", "tiktoken"):
        stream = tokenizers[kind].detokenizer([97], ())
        assert pieces_of(stream, "aé漢".encode()[:-1]) == ["a", "", "é", "", "", "\ufffd"]


def test_encoding_is_the_same_from_many_threads_and_whatever_a_script_sets(tokenizers):
    tokenizer = tokenizers["pieces"]
    tokenizer.hf("a b", truncation=True, max_length=2)
    with ThreadPoolExecutor(4) as pool:
        lengths = pool.map(lambda count: len(tokenizer.encode(" a" * count)), range(200))
        assert list(lengths) == list(range(1, 201))


def test_a_huge_text_is_found_too_long_from_a_part_of_it(tokenizers):
    tokenizer = tokenizers["bytes"]
    assert len(tokenizer.overflowing_tail("a" * 10**8, 1000)) < 40_000
    assert tokenizer.overflowing_tail("<|im_start|>" * 9000, 9000) is None


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25", "deepseek_v3"])
def test_remote_code_runs_only_when_trusted(tmp_path, model_type):
    write_tiktoken(stub_folder(tmp_path))
    config = {"model_type": model_type, "auto_map": {"AutoConfig": "not_needed.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="--trust-remote-code"):
        load_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path, trust_remote_code=True).encode("a<|im_end|>") == [97, 258]


def change_settings(folder, change):
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def test_remote_code_written_for_transformers_4_loads_with_all_its_markers(tmp_path):
    write_tiktoken(tmp_path)
    path = tmp_path / "tokenization_tik.py"
    code = path.read_text().replace("convert_slow_tokenizer", "models.gpt2.tokenization_gpt2")
    path.write_text(code.replace("added_tokens_decoder=added_tokens_decoder, ", ""))
    marker = {259: {"content": "<think>", "special": False}}
    change_settings(tmp_path, lambda settings: settings["added_tokens_decoder"].update(marker))
    tokenizer = load_tokenizer(tmp_path, trust_remote_code=True)
    assert tokenizer.added_ids["<think>"] == 259
    assert tokenizer.special_ids == {256, 257, 258}
    assert tokenizer.encode("a <think> ") == [97, 32, 259, 32]
    assert "bytes_to_unicode" not in vars(tokenization_gpt2)  # transformers is left as it was


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen3", "deepseek_v3"])
def test_a_byte_level_vocabulary_labelled_as_llamas_keeps_its_spaces(tmp_path, model_type):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    change_settings(tmp_path, lambda settings: settings.update(tokenizer_class="LlamaTokenizer"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("a b") == [97, 32, 98]
    assert tokenizer.decode([97, 32, 98]) == "a b"


def test_files_with_a_byte_order_mark_are_read(tmp_path):
    for path in stub_folder(tmp_path).iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert load_tokenizer(tmp_path).encode("a") == [97]


def test_a_list_of_merges_saved_on_windows_is_read(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (tmp_path / "merges.txt").write_bytes(codecs.BOM_UTF8 + b"#version: 0.2\r\na b\r\n")
    assert load_tokenizer(tmp_path).encode("aba") == [2, 0]


def test_a_truncated_or_missing_tokenizer_is_named(tmp_path):
    path = stub_folder(tmp_path) / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(CheckpointError, match="cannot be loaded"):
        load_tokenizer(tmp_path)
    path.unlink()
    with pytest.raises(CheckpointError, match="--skip-tokenizer-init"):
        load_tokenizer(tmp_path)


def test_encoding_new_words_takes_no_lasting_memory(tokenizers):
    before = psutil.Process().memory_info().rss
    for number in range(10_000):  # a cache of these would take 80 MB
        tokenizers["bytes"].encode(f"{number:0>250}")
    assert psutil.Process().memory_info().rss - before < 20 * 2**20
