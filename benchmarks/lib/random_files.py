"""Writes a Qwen3 MoE of random weights as ModelOpt exports NVFP4, for timing a real start."""

import ctypes
import itertools
import json
import math
import mmap
import string
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHARDS = 16
POOL_BYTES = 64 << 20
# As with --load-format dummy, the embedding outweighs what the layers add to it, so sequences stay
# distinct and routing uniform. The divisor is the root mean square of a value times its scale.
GAIN = 0.15 / (2.93 * 188)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}


class RandomTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    pool: np.ndarray  # the tensor's bytes are copied from random places in this

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    tensors = list(_tensors(config))
    names = [f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)]
    size = -(-len(tensors) // SHARDS)
    shards = {name: tensors[i * size : (i + 1) * size] for i, name in enumerate(names)}
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(_write_shard, [folder / n for n in names], shards.values(), range(SHARDS)))
    plain = [f"model.layers.{i}.mlp.gate" for i in range(config["num_hidden_layers"])]
    quantization = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": [*plain, "lm_head"]}
    files = {tensor.name: name for name, shard in shards.items() for tensor in shard}
    for name, content in {
        "config.json": config | {"dtype": "bfloat16"},
        "hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": quantization},
        "model.safetensors.index.json": {"weight_map": files},
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def write_tokenizer(folder: Path, size: int) -> None:
    """Write a byte-level BPE tokenizer of this size, with a merge for each token, like Qwen's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = (w for n in range(1, 5) for w in itertools.product(string.ascii_lowercase, repeat=n))
    count = size - len(alphabet) - len(SPECIAL_TOKENS)
    merges = [("Ġ" + "".join(word[:-1]), word[-1]) for word in itertools.islice(words, count)]
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def cached_share(paths: list[Path]) -> float:
    """The share of the files' pages that are in the page cache."""
    held = []
    for path in paths:
        data = np.memmap(path, mode="r")
        pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
        start, flags = (ctypes.c_void_p(array.ctypes.data) for array in (data, pages))
        if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(data)), flags):
            raise OSError(f"cannot tell how much of {path} is cached")
        held.append(pages & 1)
    return float(np.concatenate(held).mean())


def _tensors(config: dict[str, Any]) -> Iterator[RandomTensor]:
    hidden, width, dim = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    rng = np.random.default_rng(0)
    codes = np.frombuffer(rng.bytes(POOL_BYTES), np.uint8)
    scales = codes & 7 | 0x70  # 128 to 240
    normal = rng.standard_normal(POOL_BYTES // 4, np.float32)
    unit, small, ones = map(_bfloat16, (normal, normal * hidden**-0.5, np.ones(hidden)))

    def scalar(name: str, value: float) -> RandomTensor:
        return RandomTensor(name, "F32", (), np.array([value], np.float32).view(np.uint8))

    def linear(name: str, n: int, k: int) -> Iterator[RandomTensor]:
        yield RandomTensor(f"{name}.weight", "U8", (n, k // 2), codes)
        yield RandomTensor(f"{name}.weight_scale", "F8_E4M3", (n, k // 16), scales)
        yield scalar(f"{name}.weight_scale_2", GAIN * k**-0.5)
        yield scalar(f"{name}.input_scale", 16 / (6 * 448))

    yield RandomTensor("model.embed_tokens.weight", "BF16", (config["vocab_size"], hidden), unit)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield RandomTensor(f"{layer}.{name}.weight", "BF16", (hidden,), ones)
        for name in "qk":
            yield RandomTensor(f"{layer}.self_attn.{name}_norm.weight", "BF16", (dim,), ones)
        for name, n in ("q", queries), ("k", keys), ("v", keys):
            yield from linear(f"{layer}.self_attn.{name}_proj", n, hidden)
        yield from linear(f"{layer}.self_attn.o_proj", hidden, queries)
        yield RandomTensor(
            f"{layer}.mlp.gate.weight", "BF16", (config["num_experts"], hidden), small
        )
        for expert in (f"{layer}.mlp.experts.{i}" for i in range(config["num_experts"])):
            yield from linear(f"{expert}.gate_proj", width, hidden)
            yield from linear(f"{expert}.up_proj", width, hidden)
            yield from linear(f"{expert}.down_proj", hidden, width)
    yield RandomTensor("model.norm.weight", "BF16", (hidden,), ones)
    yield RandomTensor("lm_head.weight", "BF16", (config["vocab_size"], hidden), small)


def _bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)


def _write_shard(path: Path, tensors: list[RandomTensor], seed: int) -> None:
    """Write a file as the safetensors library would, without holding all of it in memory."""
    tensors = sorted(
        tensors, key=lambda tensor: (list(ITEM_BYTES).index(tensor.dtype), tensor.name)
    )
    ends = itertools.accumulate(tensor.nbytes for tensor in tensors)
    header = {
        t.name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": [end - t.nbytes, end]}
        for t, end in zip(tensors, ends, strict=True)
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    rng = np.random.default_rng(seed)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            run = min(tensor.nbytes, len(tensor.pool), 1 << 20)
            for done in range(0, tensor.nbytes, run):
                start = 4 * int(rng.random() * ((len(tensor.pool) - run) // 4))
                file.write(tensor.pool[start : start + min(run, tensor.nbytes - done)].data)
