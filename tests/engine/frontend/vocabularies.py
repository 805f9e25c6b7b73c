"""Small tokenizers of the kinds that models have, beside benchmarks.lib.tiny's byte-level one."""

import base64
import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.lib.tiny import CHAT_TEMPLATE, SPECIAL_TOKENS


def write_sentencepiece(folder):
    """As Mixtral's: a BOS, a dummy space in front, and bytes for what the pieces lack."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "é", "▁a", "▁b", "▁▁"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True, unk_token="<unk>"))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.enable_truncation(8)  # some published files come with one left on
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiktoken(folder):
    """The ids of benchmarks.lib.tiny's tokenizer, from code in the model's folder."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    shutil.copy(Path(__file__).with_name("tiktoken_tokenizer.py"), folder / "tokenization_tik.py")
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}" for byte in range(256))
    (folder / "tiktoken.model").write_text("\n".join(ranks))
    settings = {
        "tokenizer_class": "TikTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_tik.TikTokenizer", None]},
        "added_tokens_decoder": {
            id_: {"content": text, "special": True} for id_, text in enumerate(SPECIAL_TOKENS, 256)
        },
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[-1],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
