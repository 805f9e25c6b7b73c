"""A pipeline stage: the run of layers that a rank holds. Without a pipeline, that is all layers."""

from collections.abc import Iterable
from dataclasses import dataclass

from nibble.engine.layers.architecture import Architecture
from nibble.kernels.specs import CacheSpec, StateSpec

# A cache's group name, window and tokens in an entry, or nothing for a recurrent state.
CacheKind = tuple[str, int | None, int] | tuple[()]


@dataclass(frozen=True)
class Stage:
    layers: range
    is_last: bool = True  # It has the final norm and the LM head, and it samples.
    has_embedding: bool = True  # The first stage does, and the last may need it for a draft.

    @classmethod
    def whole(cls, architecture: Architecture) -> "Stage":
        return cls(range(len(architecture.layers)))

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_whole(self) -> bool:
        return self.is_first and self.is_last


def cache_kinds(specs: Iterable[CacheSpec | StateSpec]) -> list[CacheKind]:
    """Return what the other stages must know of these caches."""
    kinds: Iterable[CacheKind] = (
        (spec.group, spec.window, spec.tokens_per_entry) if isinstance(spec, CacheSpec) else ()
        for spec in specs
    )
    return list(dict.fromkeys(kinds))


def empty_caches(kinds: Iterable[CacheKind]) -> dict[str, CacheSpec | StateSpec]:
    """Return a cache of no size for each kind, so that all stages have the same cache groups."""
    specs: dict[str, CacheSpec | StateSpec] = {}
    for kind in kinds:
        if kind:
            name, window, ratio = kind
            spec = CacheSpec(0, 0, window=window, tokens_per_entry=ratio, group_name=name)
            specs[f"pipeline.{name}"] = spec
        else:
            specs["pipeline.states"] = StateSpec(0, 1, 0, 0, 0)
    return specs
