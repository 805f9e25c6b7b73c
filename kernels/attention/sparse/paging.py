"""Finds a token's entry in a paged cache, through the page table."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import cache_pointer
from nibble.kernels.sparse_specs import PagedCache


@dataclass(frozen=True)
class Paging:
    """The layout of a paged cache, as compile-time constants."""

    width: int
    page_stride: int
    entries: int  # in a page
    tokens_per_entry: int
    fp8: bool

    @classmethod
    def of(cls, cache: PagedCache) -> "Paging":
        data = cache.data
        if not data[0].is_contiguous():
            raise ValueError("each page of a cache must be contiguous")
        sizes = cache.width, data.stride(0), data.shape[3], cache.tokens_per_entry
        return cls(*sizes, fp8=data.itemsize == 1)

    @property
    def entry_bits(self) -> int:
        return self.entries.bit_length() - 1

    @property
    def token_bits(self) -> int:
        return self.tokens_per_entry.bit_length() - 1

    @property
    def page_bits(self) -> int:
        return self.entry_bits + self.token_bits


def cache_arguments(cache: PagedCache | None) -> tuple[Tensor | None, Tensor | None, int]:
    """A cache as kernels take it: its tensor, its page table and that table's row stride."""
    if cache is None:
        return None, None, 0
    return cache_pointer(cache.data), cache.page_table, cache.page_table.stride(0)


@triton.jit
def slot_in_page(pages: tl.tensor, positions: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The slots of the entries that cover `positions`, given their pages."""
    return pages * P.entries + ((positions >> P.token_bits) & (P.entries - 1))


@triton.jit
def slot_offset(slots: tl.tensor, P: tl.constexpr, PACK: tl.constexpr = 1) -> tl.tensor:
    """Where each slot begins in the cache, in units of PACK elements."""
    pages = (slots >> P.entry_bits).to(tl.int64)
    return pages * (P.page_stride // PACK) + (slots & (P.entries - 1)) * (P.width // PACK)


@triton.jit
def entry_offset(table_row: tl.tensor, positions: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Where the entries that cover `positions` begin in the cache."""
    pages = tl.load(table_row + (positions >> P.page_bits))
    return slot_offset(slot_in_page(pages, positions, P), P)
