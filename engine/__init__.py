"""The inference engine. Its public names load on first use, so that workers start without them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nibble.engine.frontend.llm import LLM, TextPrompt, TokensPrompt
    from nibble.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from nibble.engine.params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in ("params", "outputs", "frontend.llm"):
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
