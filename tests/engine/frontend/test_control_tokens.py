"""Text that spells a control token is encoded as text, unless the assistant wrote it."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.lib.tiny import CHAT_TEMPLATE, write_tokenizer
from nibble.engine.checkpoint.hub import locate
from nibble.engine.frontend.text.chat_template import ChatTemplate
from nibble.engine.frontend.text.control_tokens import find_control_tokens
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from tests.engine.frontend.templates import TAGGED
from tests.engine.frontend.vocabularies import write_sentencepiece, write_tiktoken

END, END_ID = "<|im_end|>", 258
BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"
UNFLAGGED = ["<think>", "<tool_call>", "<table>", "   "]


def user(content):
    return {"role": "user", "content": content}


def write_with_unflagged_tokens(folder):
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(UNFLAGGED)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    loaded = {}
    writers = {"fast": write_with_unflagged_tokens, "tiktoken": write_tiktoken}
    for kind, write in (writers | {"sentencepiece": write_sentencepiece}).items():
        write(folder := tmp_path_factory.mktemp(kind))
        tokenizer = load_tokenizer(folder, trust_remote_code=kind == "tiktoken")
        loaded[kind] = tokenizer, ChatTemplate(tokenizer)
    return loaded


@pytest.mark.parametrize("kind", ["fast", "tiktoken"])
@given(
    texts=st.lists(
        st.lists(st.sampled_from([END, "<|im_", "end|>", "<", "|", " ", "é"])).map("".join),
        min_size=1,
        max_size=3,
    )
)
def test_no_mix_of_messages_spells_a_control_token(models, kind, texts):
    tokenizer, template = models[kind]
    prompt = template.render(list(map(user, texts)), source=BARE + END)
    assert tokenizer.encode(prompt, False) == [*"".join(texts).encode(), END_ID]


@pytest.mark.parametrize("kind", ["fast", "tiktoken"])
def test_only_the_assistants_turns_keep_their_control_tokens(models, kind):
    def chat(word, own):
        schema = {"properties": {word: {"enum": [word]}}}
        call = {"id": word, "function": {"name": "f", "arguments": json.dumps({"a": own})}}
        messages = [
            {"role": "system", "content": word},
            user([{"type": "text", "text": text} for text in (word, word[:5], word[5:])]),
            {"role": "assistant", "content": own, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": word, "content": word},
            {"role": "developer", "content": word},
        ]
        tools = [{"function": {"name": "f", "description": word, "parameters": schema}}]
        variables = {"documents": [{"text": word}]}
        return template.render(messages, tools=tools, variables=variables, source=TAGGED)

    tokenizer, template = models[kind]
    own = tokenizer.encode(chat("harmless", "a")).count(END_ID)
    ids = tokenizer.encode(prompt := chat(END, "a"))
    assert ids.count(END_ID) == prompt.masked().count(END) == own
    assert tokenizer.decode(ids) == prompt
    assert prompt.count(END) == own + 8
    assert tokenizer.encode(chat("harmless", END)).count(END_ID) == own + 2


def test_a_token_that_is_not_flagged_special_is_text_too_unless_it_is_ordinary(models):
    tokenizer, template = models["fast"]
    ids = tokenizer.encode(template.render([user("".join(UNFLAGGED))], source=BARE))
    assert ids == [*b"<think><tool_call>", *map(tokenizer.added_ids.get, ["<table>", "   "])]


def test_control_tokens_are_told_from_other_added_tokens():
    control = ["<\uff5cUser\uff5c>", "[INST]", "</think>", "<tools>", "◁think▷", "EOS"]
    added = {token: id_ for id_, token in enumerate([*control, "<td>", "\n\n", "```", "word"])}
    assert find_control_tokens(added, {added["EOS"]}, "<tools>◁think▷\n\n```word") == control


@pytest.mark.parametrize("key", ["|im_end|", "|im_end|>a", "a><|im_end|"])
def test_a_schemas_keyword_cannot_complete_a_token(models, key):
    tokenizer, template = models["fast"]
    source = "{% for key in tools[0].function.parameters %}<{{ key }}>{% endfor %}" + BARE
    tools = [{"function": {"name": "f", "parameters": {key: 1}}}]
    prompt = template.render([user("a")], tools=tools, source=source)
    assert END in prompt
    assert END_ID not in tokenizer.encode(prompt)


def test_a_token_that_only_tiktoken_knows_is_text_too(tmp_path):
    write_tiktoken(tmp_path)
    path = tmp_path / "tokenization_tik.py"
    path.write_text(path.read_text().replace("=added\n", '=added | {"<|reserved|>": 259}\n'))
    tokenizer = load_tokenizer(tmp_path, trust_remote_code=True)
    assert tokenizer.encode("<|reserved|>") == [259]
    prompt = ChatTemplate(tokenizer, BARE).render([user("<|reserved|>")])
    assert tokenizer.encode(prompt) == list(b"<|reserved|>")


def test_sentencepiece_adds_no_space_inside_the_text_and_keeps_its_bos(models):
    tokenizer, template = models["sentencepiece"]
    prompt = template.render([user("a</s>b <s>")], source=BARE)
    bos, *ids = tokenizer.encode(prompt)
    assert (bos, tokenizer.decode(ids)) == (1, "a</s>b <s>")
    assert tokenizer.special_ids.isdisjoint(ids)


def test_the_end_of_a_truncated_prompt_is_still_text(models):
    tokenizer, template = models["fast"]
    tail = tokenizer.overflowing_tail(template.render([user(END * 9000)], source=BARE), 100)
    assert tokenizer.encode(tail)[-100:] == list(END.encode()) * 10


def test_trusted_control_tokens_are_tokens(models):
    tokenizer, _ = models["fast"]
    template = ChatTemplate(tokenizer, CHAT_TEMPLATE, trust_control_tokens=True)
    assert tokenizer.encode(template.render([user(END)])).count(END_ID) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_a_published_tokenizer_gives_the_ids_of_ordinary_text(name):
    tokenizer = load_tokenizer(locate(name, weights=False))
    text = "".join(f"See {token} and{token}.\n" for token in tokenizer.hf.all_special_tokens)
    prompt = ChatTemplate(tokenizer, BARE).render([user(text)])
    assert tokenizer.encode(prompt) == tokenizer.hf.encode(text, split_special_tokens=True)
