"""Random weights for `--load-format dummy`, generated already packed and on the device."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibble.engine.checkpoint.experts import ProjectionNames
from nibble.engine.checkpoint.file_weights import SHARD_ALIGNMENTS, clamp_slice
from nibble.engine.checkpoint.host_table import HostTable, empty_part
from nibble.engine.checkpoint.quant_config import MXFP8, QuantConfig, QuantScheme
from nibble.engine.errors import CheckpointError
from nibble.kernels.gemm.quantize import GROUP_SIZES, group_size_for
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

# Embeddings have a standard deviation of 1, and a matrix scales its input by this. The embedding
# then outweighs what all layers add to it, so sequences stay distinct and routing stays uniform.
GAIN = 0.15
# An EAGLE-3 draft repeats its token unless its layer moves the state that `fc` gives it. With this
# gain, a quarter of the output repeats under synthetic acceptance, as it does in vLLM.
_OTHER_GAINS = {"lm_head": 1, "fc": 0.04}
# The root mean square of the values that random bytes stand for.
_CODE_RMS = {
    Format.NVFP4: 2.93,
    Format.MXFP4: 2.93,
    Format.INT4: 4.64,
    Format.INT8: 73.9,
    Format.FP8: 0.58,
}
# The mean and standard deviation of a recurrent head's constants, for a memory of 5 to 500 tokens.
_HEAD_CONSTANTS = {"A_log": (1.0, 0.7), "dt_bias": (-5.0, 1.0), "D": (1.0, 0.1)}
_HEAD_CONSTANTS |= dict.fromkeys(("scale", "per_expert_scale", "layer_scalar"), (1.0, 0.0))  # Gemma


def random_weight(
    format: Format | str,
    shape: Sequence[int],
    device: torch.device | str,
    *,
    dtype: torch.dtype = torch.bfloat16,
    group_size: int | None = None,
    zero_points: bool = False,
    act_order: bool = False,
    activation_bits: int = 16,
    std: float | None = None,
    seed: int = 0,
) -> QuantWeight:
    """Make a random matrix [N, K] or stack [E, N, K] with a standard deviation of about `std`.

    `std` is K ** -0.5 by default. `dtype` is that of plain weights and of integers' scales.
    `group_size` is for integers and FP8, and is 128 by default; 0 gives FP8 a per-tensor scale.
    """
    format, (*outer, n, k) = Format(format), shape
    std = max(k, 1) ** -0.5 if std is None else std
    random = _Random(torch.device(device), seed)
    if format is Format.PLAIN:
        return QuantWeight(format, random.normal(shape, std, dtype))
    codes = random.bytes((*outer, n, k * format.bits // 8))
    scale = std / _CODE_RMS[format]
    size = GROUP_SIZES[format] if format.is_fp4 else 128 if group_size is None else group_size
    groups = (*outer, n, -(-k // size) if size else 0)
    weight = QuantWeight(format, codes, group_size=size, activation_bits=activation_bits)
    if format is Format.NVFP4:
        scales = random.bytes(groups).bitwise_and_(7).bitwise_or_(0x70)  # 128 to 240
        return replace(
            weight,
            scales=scales.view(torch.float8_e4m3fn),
            global_scale=random.around(outer, scale / 188),
            input_scale=random.around(outer, 16 / (6 * 448)) if activation_bits == 4 else None,
        )
    if format is Format.MXFP4:
        exponent = 127 + round(math.log2(scale / 1.58))
        return replace(weight, scales=random.bytes(groups).bitwise_and_(1).add_(exponent))
    if format is Format.FP8:
        weight = replace(weight, codes=codes.bitwise_and_(0xBF).view(torch.float8_e4m3fn))  # no NaN
        if not size:
            return replace(weight, global_scale=random.around(outer, scale))
        scales = random.around(groups, scale)
        return replace(weight, scales=scales.bfloat16() if size == MXFP8.group_size else scales)
    # Random codes average half a step below the zero point. Scales of both signs keep that from
    # adding the same vector to every token.
    signs = random.bytes(groups).bitwise_and_(2).to(dtype) - 1
    weight = replace(weight, scales=random.around(groups, scale).to(dtype) * signs)
    if zero_points:
        zeros = random.bytes(groups).bitwise_and_(3).add_(2 ** (format.bits - 1) - 2)
        weight = replace(weight, zeros=zeros)
    if act_order:
        order = random.normal((*outer, k), 1, torch.float32).argsort()
        weight = replace(weight, group_index=(order // size).int())
    return weight


class _Random:
    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self.generator = None if device.type == "meta" else torch.Generator(device)
        if self.generator:
            self.generator.manual_seed(seed)

    def bytes(self, shape: Sequence[int]) -> Tensor:
        count = math.prod(shape)
        words = torch.empty(count // 8 + 1, dtype=torch.int64, device=self.device)
        words.random_(-(2**63), None, generator=self.generator)
        return words.view(torch.uint8)[:count].view(*shape)

    def normal(self, shape: Sequence[int], std: float, dtype: torch.dtype) -> Tensor:
        values = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        return values.normal_(0, std, generator=self.generator)

    def around(self, shape: Sequence[int], middle: float) -> Tensor:
        values = torch.empty(tuple(shape), dtype=torch.float32, device=self.device)
        return values.uniform_(0.75 * middle, 1.25 * middle, generator=self.generator)


class DummyWeights:
    """Implements `Weights`. Ranks that ask for the same shard of a weight get the same values."""

    def __init__(
        self,
        quant_config: QuantConfig,
        hf_config: Mapping[str, Any],
        target: Format | None,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
    ) -> None:
        self.quant_config, self.target, self.dtype, self.device = (
            quant_config,
            target,
            dtype,
            device,
        )
        self.seed = seed
        self.expert_biases = hf_config.get("model_type") == "gpt_oss"
        self.caps_logits = bool(hf_config.get("final_logit_softcapping"))

    def has(self, name: str) -> bool:
        return False

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        dtype, rows = dtype or self.dtype, clamp_slice(rows, shape[0])
        part = (rows.stop - rows.start, *shape[1:])
        if len(shape) == 1 and name.endswith(".weight"):  # a norm
            # A tied head's rows are embeddings, which would drive every logit into a soft cap.
            gain = shape[0] ** -0.5 if self.caps_logits and name == "model.norm.weight" else 1
            return torch.full(part, gain, dtype=dtype, device=self.device)
        std = 0.001 if len(shape) == 1 else 1 if "embed" in name else shape[-1] ** -0.5
        mean, std = _HEAD_CONSTANTS.get(name.rpartition(".")[2], (0, std))
        return _Random(self.device, self._seed(name, rows)).normal(part, std, dtype).add_(mean)

    def optional(self, name: str) -> Tensor | None:
        return None

    def integers(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def host_table(self, module: str, n: int, k: int, rows: range) -> HostTable:
        codes = empty_part(len(rows), k, self.device)  # They are zeros, which cost as much to read.
        return HostTable(Format.FP8, torch.float8_e4m3fn, [codes])

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        return self._weight(module, self.quant_config.declared(module), (), n, k, rows, columns)

    def experts(
        self,
        prefix: str,
        names: ProjectionNames,
        num_experts: int,
        hidden: int,
        width: int,
        local_experts: range,
        channels: slice,
    ) -> list[tuple[list[int], FeedForward]]:
        if not local_experts:
            return []

        def weight(name: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
            module = f"{prefix}.{local_experts[0]}.{name}"
            scheme = self.quant_config.declared(module)
            if self.target:
                try:
                    scheme = QuantScheme(self.target, group_size_for(self.target, k))
                except ValueError as error:
                    raise CheckpointError(f"{module} cannot be quantized: {error}") from None
            return self._weight(module, scheme, (len(local_experts),), n, k, rows, columns)

        def bias(name: str, of: QuantWeight | None) -> Tensor | None:
            if of is None or not self.expert_biases:
                return None
            random = _Random(self.device, self._seed(prefix, name, local_experts))
            return random.normal((len(local_experts), of.n), 0.001, self.dtype)

        whole = slice(None)
        gate = weight(names[0], width, hidden, channels, whole) if names[0] else None
        up = weight(names[1], width, hidden, channels, whole)
        down = weight(names[2], hidden, width, whole, channels)
        spec = FeedForward(gate, up, down, gate_bias=bias("gate", gate), up_bias=bias("up", up))
        return [(list(local_experts), replace(spec, down_bias=bias("down", down)))]

    def shard_alignment(self, name: str) -> int:
        return math.lcm(*(SHARD_ALIGNMENTS.get(scheme.format, 1) for scheme in self._schemes(name)))

    def group_size(self, name: str) -> int:
        return math.lcm(
            self.shard_alignment(name), *(max(s.group_size, 1) for s in self._schemes(name))
        )

    def skip(self, prefix: str) -> None:
        pass

    def finish(self) -> None:
        pass

    def _schemes(self, name: str) -> list[QuantScheme]:
        if self.target and name.endswith((".experts", ".block_sparse_moe")):
            return [QuantScheme(self.target, GROUP_SIZES[self.target])]
        inner = ("", ".down_proj", ".0.down_proj", ".0.w2")
        return [scheme for suffix in inner if (scheme := self.quant_config.declared(name + suffix))]

    def _seed(self, *what: object) -> int:
        return zlib.crc32(repr((self.seed, *what)).encode())

    def _weight(
        self,
        module: str,
        scheme: QuantScheme | None,
        outer: tuple[int, ...],
        n: int,
        k: int,
        rows: slice,
        columns: slice,
    ) -> QuantWeight:
        scheme, rows, columns = (
            scheme or QuantScheme(Format.PLAIN),
            clamp_slice(rows, n),
            clamp_slice(columns, k),
        )
        if k % SHARD_ALIGNMENTS.get(scheme.format, 1):
            raise CheckpointError(
                f"{module} cannot be {scheme.format}: its {k} inputs are not a multiple of "
                f"{SHARD_ALIGNMENTS[scheme.format]}"
            )
        size = scheme.group_size
        if size < 0 or (size == 0 and scheme.format is not Format.FP8):
            size = k
        # A shard that starts within a group gets the group size that it would with real weights.
        lead = columns.start % size if 0 < size < k else 0
        shape = *outer, rows.stop - rows.start, lead + columns.stop - columns.start
        weight = random_weight(
            scheme.format,
            shape,
            self.device,
            dtype=scheme.scale_dtype or self.dtype,
            group_size=size,
            zero_points=scheme.zero_points,
            act_order=scheme.act_order,
            activation_bits=scheme.activation_bits,
            std=_OTHER_GAINS.get(module, GAIN) * k**-0.5,
            seed=self._seed(module, rows, columns),
        )
        return weight.columns(lead, shape[-1]).map(Tensor.contiguous)
