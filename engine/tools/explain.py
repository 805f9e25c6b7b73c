"""What serving a model would do on some machine, found without loading or fetching a weight.

Every rank's share is built by the loader's own code, from tensors that have only a shape.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.meta_weights import META, MetaWeights
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.errors import ConfigError
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.decoder import Model
from nibble.engine.layers.stage import cache_kinds, empty_caches
from nibble.engine.layers.token_exchange import most_gathered_tokens
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.registry import FAMILIES, describe
from nibble.engine.scheduler.step import Limits
from nibble.engine.tools.explain_offload import OffloadPlanner, RankOffload
from nibble.engine.worker.startup import memory
from nibble.engine.worker.startup.host_tier import UNIFIED_MEMORY
from nibble.engine.worker.startup.load_draft import UNUSABLE_DRAFT, build_draft, find_draft
from nibble.engine.worker.startup.load_model import build_model, choose_dtype, refusals
from nibble.engine.worker.startup.stages import plan_bounds, stage_at
from nibble.kernels.dispatch.backend import Backend, shape_key
from nibble.kernels.dispatch.machine import Machine, detect, standing_in
from nibble.kernels.dispatch.offload import stack_size
from nibble.kernels.dispatch.offload_budget import StackSize
from nibble.kernels.dispatch.problem import Layer, weights_of
from nibble.kernels.dispatch.registry import REFERENCE
from nibble.kernels.dispatch.selection import Choice, check_kernel_target
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight, Scheme

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankMemory:
    """How one rank's memory would be spent."""

    weight_bytes: int
    kv_cache_bytes: int  # the room that is left, after an estimate of what a step needs
    kv_cache_tokens: int
    state_bytes: int  # for the recurrent states of running sequences and of cached prefixes
    lm_head_copy_bytes: int = 0  # for screening the LM head, if the cache can spare them
    draft_bytes: int = 0  # the part of `weight_bytes` that is a draft model's
    offload: RankOffload = field(default_factory=RankOffload)  # `weight_bytes` lacks what it saves
    host_table_bytes: int = 0  # of an n-gram table, which is always in the host's memory


@dataclass(frozen=True)
class Split:
    """One way to arrange the same number of GPUs, and the cache that it would leave."""

    mesh: Mesh
    replica_tokens: int  # in one replica's cache, which also limits the context
    fits: bool

    @property
    def total_tokens(self) -> int:
        return self.mesh.data * self.replica_tokens


@dataclass(frozen=True)
class Explanation:
    """The plan for a model. For a family that is not served, it has only the experts' kernels."""

    model_type: str
    machine: Machine
    moe: list[Choice]  # the commonest first
    linear: list[Choice] = field(default_factory=list)
    ranks: list[RankMemory] = field(default_factory=list)
    max_model_len: int | None = None  # as asked for, or the model's
    fits: bool | None = None
    max_num_seqs: int | None = None
    num_states: int = 0
    operations: list[Choice] = field(default_factory=list)  # Those that lost a kernel.
    mesh: Mesh = field(default_factory=Mesh)
    splits: list[Split] = field(default_factory=list)  # with several GPUs; the most cache first
    # The least --cpu-offload-gb with which it would fit, and with which its whole context would.
    cpu_offload_gb_to_fit: int | None = None
    cpu_offload_gb_for_context: int | None = None
    stage_layers: list[range] = field(default_factory=list, kw_only=True)  # of each stage

    @property
    def served(self) -> bool:
        return bool(self.ranks)


def explain(config: EngineConfig, machine: Machine | None = None) -> Explanation:
    """Plan the model's kernels and memory for a machine, by default this one."""
    folder, hf_config = hub.locate_config(config)
    model_type = str(hf_config.get("model_type"))
    with refusals():
        backend = _PlanningBackend(config, hf_config, machine)
        weights = MetaWeights(config, folder, hf_config, backend.dtype)
        served, every_rank = model_type in FAMILIES, range(config.world_size)
        models = _build_ranks(config, hf_config, weights, backend, every_rank) if served else []
        if not served:
            _guess_experts(hf_config, weights, backend)
        backend.check_wanted()
    if config.cpu_offload_gb and backend.machine.gpu.unified:
        logger.warning("--cpu-offload-gb is ignored: %s", UNIFIED_MEMORY)
    if not served:
        return Explanation(model_type, backend.machine, backend.commonest(routed=True))
    draft_bytes = _add_draft(config, models, every_rank)
    limits, ranks = _plan_ranks(config, models, backend)
    ranks = [replace(rank, draft_bytes=size) for rank, size in zip(ranks, draft_bytes, strict=True)]
    own, context = _split_of(config, ranks), config.max_model_len or models[0].max_positions
    needed = config.max_model_len or 2
    return Explanation(
        model_type,
        backend.machine,
        backend.commonest(routed=True),
        backend.commonest(routed=False),
        ranks,
        models[0].max_positions,
        own.fits,
        limits.max_running,
        limits.num_state_slots,
        backend.degraded_operations(),
        own.mesh,
        _compare_splits(config, own, hf_config, weights, backend.machine) if backend.on_gpu else [],
        *(_least_offload(config, models, backend, tokens, own) for tokens in (needed, context)),
        stage_layers=list(dict.fromkeys(model.stage.layers for model in models)),
    )


def _least_offload(
    config: EngineConfig, models: list[Model], backend: "_PlanningBackend", tokens: int, own: Split
) -> int | None:
    """Return the least --cpu-offload-gb that leaves a cache of `tokens`, if more is needed."""

    def suffices(size: int) -> bool:
        other = replace(config, cpu_offload_gb=size)
        return _split_of(other, _plan_ranks(other, models, backend)[1]).replica_tokens >= tokens

    can_help = backend.can_offload and own.replica_tokens < tokens
    return backend.planner.least_gib(suffices) if can_help else None


def _split_of(config: EngineConfig, ranks: list[RankMemory]) -> Split:
    tokens = min(rank.kv_cache_tokens for rank in ranks)
    # Unless the context is given, serving shortens it to what the cache holds.
    return Split(Mesh.of(config), tokens, tokens >= (config.max_model_len or 2))


def _compare_splits(
    config: EngineConfig,
    own: Split,
    hf_config: Mapping[str, Any],
    weights: MetaWeights,
    machine: Machine,
) -> list[Split]:
    """Estimate the other ways to use as many GPUs. A stage's first rank has its largest shards."""
    splits = [own]
    for other in _with_as_many_gpus(config):
        firsts = [stage[0] for stage in Mesh.of(other).expert_groups]
        with suppress(ConfigError), refusals():  # A kernel that the user named may refuse it.
            backend = _PlanningBackend(other, hf_config, machine)
            models = _build_ranks(other, hf_config, weights, backend, firsts)
            _add_draft(other, models, firsts, warns=False)
            splits.append(_split_of(other, _plan_ranks(other, models, backend)[1]))
    splits.sort(key=lambda split: (split.fits, split.total_tokens), reverse=True)
    return splits if len(splits) > 1 else []


def _with_as_many_gpus(config: EngineConfig) -> Iterator[EngineConfig]:
    size = config.world_size
    one_host = replace(
        config, data_parallel_size_local=None, data_parallel_start_rank=0, node_rank=0
    )
    factors = [factor for factor in range(1, size + 1) if size % factor == 0]
    meshes = [Mesh(1, data, size // data) for data in factors]
    for mesh in meshes + [Mesh(stages, 1, size // stages) for stages in factors[1:]]:
        if mesh != Mesh.of(config):
            yield replace(
                one_host,
                pipeline_parallel_size=mesh.pipeline,
                data_parallel_size=mesh.data,
                tensor_parallel_size=mesh.tensor,
            )


@dataclass(frozen=True)
class _SizedLayer:
    """Stands in for a GEMM layer, of which only the bytes are known."""

    nbytes: int
    size: StackSize = StackSize(0, 0)  # noqa: RUF009  # what could be offloaded
    top_k: int = 1


class _PlanningBackend(Backend):
    """A backend that selects kernels and counts bytes. The layers that it builds cannot run."""

    def __init__(
        self, config: EngineConfig, hf_config: Mapping[str, Any], machine: Machine | None
    ) -> None:
        present = config.device != "cpu" and torch.cuda.is_available()
        self.on_gpu = machine.gpu.arch.name != "cpu" if machine else present
        dtype = choose_dtype(config.dtype, hf_config, META)
        if self.on_gpu and config.dtype == "auto" and dtype == torch.float32:
            dtype = torch.bfloat16
        device = torch.device("cuda" if present and not machine else "cpu")
        if config.kernel_target is not None:
            machine = machine or detect(device, import_aiter=False)
            check_kernel_target(config.kernel_target, machine)
            machine = standing_in(machine, config.kernel_target)
        super().__init__(
            device,
            dtype,
            config.moe_backend,
            disable_kernels=config.disable_kernels,
            emulate_activations=config.emulate_activations,
            fp8_cache=config.kv_cache_dtype == "fp8",
            machine=machine,
        )
        self.device = META
        self.counts: Counter[Layer] = Counter()
        self.widest = 0  # the most values that a layer holds at once, for each token
        self._sizes: dict[Any, _SizedLayer] = {}
        self.offloader = self.planner = OffloadPlanner()
        self.can_offload = self.on_gpu and not self.machine.gpu.unified

    def linear(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None] | None = None
    ) -> Any:
        layer, biases = Layer.linear(weights, self.dtype), biases or [None] * len(weights)
        return self._size(layer, weights, "Linear", (weights, biases))

    def mlp(self, spec: FeedForward) -> Any:
        self.widest = max(self.widest, spec.up.n)
        layer = Layer.feed_forward(spec, False, self.dtype)
        return self._size(layer, weights_of(spec), "MLP", (spec,))

    def experts(
        self, spec: FeedForward, local_experts: Sequence[int], num_experts: int, top_k: int = 1
    ) -> Any:
        self.widest = max(self.widest, top_k * (spec.up.n + spec.up.k))
        layer = Layer.feed_forward(spec, True, self.dtype)
        sized = self._size(layer, weights_of(spec), "Experts", (spec, local_experts, num_experts))
        return self.planner.wrap(
            replace(sized, top_k=top_k), sized.size, local_experts, num_experts
        )

    def count(self, layer: Layer, times: int = 1) -> Choice:
        self.counts[layer] += times
        return self.choose(layer)

    def commonest(self, routed: bool) -> list[Choice]:
        """List the choices, the commonest first. Shards that differ only in width get one entry."""
        choices = {layer: self.choose(layer) for layer in self.counts if layer.routed == routed}
        by_text = {str(choice): choice for choice in choices.values()}
        counts: Counter[str] = Counter()
        for layer, choice in choices.items():
            counts[str(choice)] += self.counts[layer]
        return [by_text[text] for text, _ in counts.most_common()]

    def _size(
        self,
        layer: Layer,
        weights: Sequence[QuantWeight],
        kind: str,
        arguments: tuple[Any, ...],
    ) -> _SizedLayer:
        choice = self.count(layer, len(weights[0].codes) if layer.routed else 1)
        if not self.on_gpu:  # the CPU expands weights as it loads them
            values = sum(math.prod(weight.codes.shape[:-1]) * weight.k for weight in weights)
            return _SizedLayer(values * self.dtype.itemsize)
        if choice.kernel is REFERENCE:
            return _SizedLayer(sum(weight.nbytes for weight in weights))
        if (shape := shape_key(arguments)) not in self._sizes:
            built = getattr(choice.kernel.layers, kind)(*arguments, self.dtype, Workspace(META))
            self._sizes[shape] = _SizedLayer(built.nbytes, stack_size(built, weights))
        return self._sizes[shape]


def _build_ranks(
    config: EngineConfig,
    hf_config: Mapping[str, Any],
    weights: MetaWeights,
    backend: _PlanningBackend,
    indices: Sequence[int],
) -> list[Model]:
    architecture, mesh = describe(hf_config, config.max_model_len), Mesh.of(config)
    builders = (
        Builder(architecture, weights, backend, ranks, config.enable_expert_parallel)
        for ranks in (Ranks.unconnected(mesh, rank) for rank in indices)
    )
    bounds = plan_bounds(config)
    return [
        build_model(build, architecture, False, stage_at(config, bounds, build.ranks.stage))
        for build in builders
    ]


def _add_draft(
    config: EngineConfig, models: list[Model], indices: Sequence[int], warns: bool = True
) -> list[int]:
    """Add the draft's weights and caches to each rank's model. Return the bytes of its weights."""
    if not config.speculation or config.speculation.method == "ngram":
        return [0] * len(models)
    mesh, open_weights = Mesh.of(config), partial(MetaWeights, dtype=models[0].backend.dtype)
    try:
        files = find_draft(config, models[0].architecture, weights=False)
        drafts = {
            model: build_draft(config, files, model, Ranks.unconnected(mesh, rank), open_weights)
            for rank, model in zip(indices, models, strict=True)
            if model.stage.is_last
        }
    except UNUSABLE_DRAFT as error:
        if warns:
            logger.warning("The model would be served without speculation: %s", error)
        return [0] * len(models)
    for model, (draft, build) in drafts.items():
        model.weight_bytes += build.nbytes
        model.draft_cache_specs = draft.cache_specs
    return [drafts[model][1].nbytes if model in drafts else 0 for model in models]


def _plan_ranks(
    config: EngineConfig, models: list[Model], backend: _PlanningBackend
) -> tuple[Limits, list[RankMemory]]:
    kinds = cache_kinds(spec for model in models for spec in model.cache_specs.values())
    for model in models:
        model.other_stages_caches = {} if model.stage.is_whole else empty_caches(kinds)
    offloads = backend.planner.plan(config.cpu_offload_gb * backend.can_offload)
    first, models = models[0], [*map(_offloaded, models, offloads)]
    limits = memory.choose_limits(
        config, first.max_positions, backend.on_gpu, first.cache_specs, first.num_replicas
    )
    rooms, spares = zip(*(_room(config, limits, m, models, backend) for m in models), strict=True)
    copies = _lm_head_copies(config, limits, models, rooms)
    if fixed := config.kv_cache_memory_bytes:
        budgets = [fixed if fixed <= spare else 0 for spare in spares]  # Serving would not cut it.
    else:
        budgets = [room - copy for room, copy in zip(rooms, copies, strict=True)]
    pages = [memory.page_bytes(m.cache_specs, backend.dtype, limits.page_size) for m in models]
    slots = [memory.state_slot_bytes(model.cache_specs) or 0 for model in models]
    if any(slots):
        counts = map(partial(memory.affordable_state_slots, config, limits), pages, slots, budgets)
        limits = memory.with_state_slots(config, limits, min(counts))
    left = [room - limits.num_state_slots * slot for room, slot in zip(budgets, slots, strict=True)]
    most = min(map(partial(memory.max_windowed_pages, config, limits), pages, left))
    limits, ranks = replace(limits, max_windowed_pages=most), []
    for model, sizes, slot, room, copy, spare in zip(
        models, pages, slots, budgets, copies, spares, strict=True
    ):
        states = limits.num_state_slots * slot
        tokens = memory.affordable_pages(config, limits, sizes, room - states) * limits.page_size
        if blocks := config.num_gpu_blocks_override:
            needed = memory.cache_bytes(config, limits, sizes, blocks)
            tokens = blocks * limits.page_size if needed <= spare - states else 0
        on_device = model.weight_bytes, max(room - states, 0), tokens, states, copy
        ranks.append(RankMemory(*on_device, host_table_bytes=model.host_table_bytes))
    return limits, [replace(r, offload=offload) for r, offload in zip(ranks, offloads, strict=True)]


def _offloaded(model: Model, offload: RankOffload) -> Model:
    smaller = shallow_copy(model)
    smaller.weight_bytes -= offload.saved_bytes
    return smaller


def _lm_head_copies(
    config: EngineConfig, limits: Limits, models: list[Model], rooms: Sequence[int]
) -> list[int]:
    """Return each rank's bytes for screening the LM head. Either all ranks screen or none does."""
    heads = [model.embedding.lm_head for model in models]
    copies = [head.screening_bytes if head else 0 for head in heads]
    affordable = all(
        memory.can_spare(copy, room, config, limits, model.cache_specs, model.backend.dtype)
        for copy, room, model in zip(copies, rooms, models, strict=True)
        if model.stage.is_last
    )
    return copies if affordable else [0] * len(models)


def _room(
    config: EngineConfig,
    limits: Limits,
    model: Model,
    models: list[Model],
    backend: _PlanningBackend,
) -> tuple[int, int]:
    """Estimate the bytes that are left on one rank for its cache: by default, and at the most."""
    gpu, itemsize = backend.machine.gpu, backend.dtype.itemsize
    if backend.on_gpu:
        # A few hidden states and the widest layer's results; then logits, and copies to sample.
        gathered = most_gathered_tokens(limits.max_num_batched_tokens, model.num_replicas)
        step = gathered * (6 * model.hidden_size + backend.widest) * itemsize
        step += limits.max_num_seqs * model.vocab_size * (itemsize + 8)
        step += memory.graph_bytes(config, limits, step)
        free = gpu.memory_bytes - model.weight_bytes - gpu.unified * model.host_table_bytes
        device = memory.GpuMemory(gpu.memory_bytes, free, gpu.unified)
        room = device.cache_budget(config.gpu_memory_utilization, model.weight_bytes, step)
        spare = device.cache_budget(1.0, model.weight_bytes, step)
    else:
        spare = (gpu.memory_bytes - sum(each.weight_bytes for each in models)) // len(models)
        room = min(memory.CPU_CACHE_BYTES // len(models), spare // 2)
    return room, spare


def _guess_experts(
    hf_config: Mapping[str, Any], weights: MetaWeights, backend: _PlanningBackend
) -> None:
    """Look for experts in every layer, under the names that families give them."""
    keys = HFConfig(hf_config)
    count_key = keys.resolve_alias("n_routed_experts", "num_experts", "num_local_experts")
    if not (count := keys.get_int(count_key, 0, minimum=0)):
        return
    num_layers = keys.get_int("num_hidden_layers", 0, minimum=0)
    width = keys.get_int(keys.resolve_alias("moe_intermediate_size", "intermediate_size"))
    names = "gate_proj", "up_proj", "down_proj"
    found: Counter[tuple[Scheme, ...]] = Counter()
    for index in range(num_layers):
        kinds = weights.expert_schemes(
            f"model.layers.{index}.mlp.experts", names, count, range(count)
        )
        for specs, ids in kinds.items():
            # A layer with nothing quantized may have no experts at all.
            if schemes := [Scheme(spec.format, spec.activation_bits) for spec in specs if spec]:
                found[tuple(dict.fromkeys(schemes))] += len(ids)
    shape = keys.get_int("hidden_size"), width, "silu"
    for kind, times in (found or {(Scheme(weights.target or Format.PLAIN),): 1}).items():
        backend.count(Layer(kind, True, *shape, dtype=backend.dtype), times)
