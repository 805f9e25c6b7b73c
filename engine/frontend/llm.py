"""The offline interface: `LLM`, with the signatures of vLLM's."""

import copy
import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, NotRequired, TypedDict

from tqdm.auto import tqdm

from nibble.engine import log
from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.batch import run_batch
from nibble.engine.frontend.client import Client
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.llm_args import engine_config
from nibble.engine.frontend.text.chat_template import Json, read_template
from nibble.engine.outputs import RequestOutput
from nibble.engine.params import SamplingParams, refuse

Progress = bool | Callable[..., tqdm]
Params = SamplingParams | Sequence[SamplingParams] | None


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | list[int] | TextPrompt | TokensPrompt


@dataclasses.dataclass(frozen=True)
class _TokenizeOptions:
    add_special_tokens: bool
    truncate_prompt_tokens: int | None  # overrides the field of SamplingParams


class LLM:
    """A model and its engine. The keywords are the fields of EngineConfig.

    The engine runs in processes of its own, which end with `close()`, with this object or with
    the script.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        log.configure()
        self._client = Client(engine_config(model, options))
        self._close = weakref.finalize(self, self._client.close)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        """Return one output for each prompt, in order. If any prompt is invalid, none is run."""
        single = isinstance(prompts, str | dict)
        batch: list[Any] = [prompts] if single else list(prompts)
        if batch and hasattr(batch[0], "__index__") and not hasattr(batch[0], "__len__"):
            batch = [batch]
        tokenize = _tokenize_options(tokenization_kwargs, add_special_tokens=True)
        return self._run(batch, sampling_params, use_tqdm, lora_request, priority, tokenize)

    def chat(
        self,
        messages: Sequence[Json] | Sequence[Sequence[Json]],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",  # content is always text here
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        tokenization_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        """Apply the chat template to one conversation or a list of them, and generate."""
        chats: Any = messages if all(isinstance(m, list | tuple) for m in messages) else [messages]
        render = partial(
            self._client.render_chat,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template=chat_template and read_template(chat_template),
            chat_template_kwargs=chat_template_kwargs,
        )
        prompts = [render(chat) for chat in chats]
        tokenize = _tokenize_options(tokenization_kwargs, add_special_tokens=False)
        return self._run(prompts, sampling_params, use_tqdm, lora_request, None, tokenize)

    @property
    def llm_engine(self) -> NoReturn:
        raise AttributeError(
            "Nibble's LLM has no llm_engine: use generate() or chat() to run requests, "
            "get_tokenizer() for the tokenizer, and transformers.AutoConfig for the model's config"
        )

    def get_tokenizer(self) -> Any:
        """Return transformers' tokenizer."""
        if self._client.tokenizer is None:
            raise ConfigError("with skip_tokenizer_init there is no tokenizer")
        return self._client.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """Return generation_config.json's defaults, which a call without parameters uses."""
        return SamplingParams(**self._client.defaults)

    def reset_prefix_cache(self) -> bool:
        self._client.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Stop the engine and free its memory."""
        self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        prompts: list[Any],
        params: Params,
        use_tqdm: Progress,
        lora_request: None,
        priority: Sequence[int] | None,
        tokenize: _TokenizeOptions,
    ) -> list[RequestOutput]:
        if lora_request is not None:
            raise RequestError("Nibble has no LoRA: merge the adapter first", "lora_request")
        if params is None:
            params = self.get_default_sampling_params()
        rows = zip(
            prompts,
            _per_prompt("sampling_params", params, len(prompts)),
            _per_prompt("priority", priority or 0, len(prompts)),
            strict=True,
        )
        batch = []
        for number, row in enumerate(rows):
            try:
                batch.append(self._prepare(*row, tokenize))
            except RequestError as error:
                where = f"prompt {number}: " if len(prompts) > 1 else ""
                raise RequestError(f"{where}{error}", error.param) from None
        return self._complete(batch, use_tqdm) if batch else []

    def _prepare(
        self, prompt: Any, params: SamplingParams, priority: int, tokenize: _TokenizeOptions
    ) -> Prepared:
        if not isinstance(params, SamplingParams):
            raise refuse("sampling_params", "nibble.engine's SamplingParams", params)
        if tokenize.truncate_prompt_tokens is not None:
            params = copy.copy(params)
            params.truncate_prompt_tokens = tokenize.truncate_prompt_tokens
        given: Any = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        known = ("prompt_token_ids", "prompt", "cache_salt")
        if unknown := [key for key, value in given.items() if key not in known and value]:
            raise refuse("prompt", "text or token ids alone", unknown[0])
        prepared = self._client.prepare(
            given.get("prompt_token_ids", given.get("prompt")),
            params,
            add_special_tokens=tokenize.add_special_tokens,
            cache_salt=given.get("cache_salt"),
            priority=priority,
        )
        text = given.get("prompt")
        if isinstance(text, str):  # which may be a ChatPrompt, a class that is not public
            return dataclasses.replace(prepared, prompt=str(text))
        return prepared

    def _complete(self, batch: list[Prepared], use_tqdm: Progress) -> list[RequestOutput]:
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        request_ids = [str(next(self._request_ids)) for _ in batch]
        with make_bar(total=len(batch), desc="Processed prompts", dynamic_ncols=True) as bar:
            return run_batch(self._client, batch, request_ids, bar)


def _tokenize_options(options: Json | None, add_special_tokens: bool) -> _TokenizeOptions:
    name = "tokenization_kwargs"
    if not isinstance(options, dict | None):
        raise refuse(name, "a dict", options)
    rest = dict(options or {})
    add_special_tokens = bool(rest.pop("add_special_tokens", add_special_tokens))
    keep, max_length = rest.pop("truncate_prompt_tokens", None), rest.pop("max_length", None)
    if rest.pop("truncation", None) not in (None, False, "do_not_truncate"):
        keep = -1 if max_length is None else max_length
    elif max_length is not None:
        raise RequestError(f"{name} has max_length: add truncation=True, or leave it out", name)
    if unknown := [key for key, value in rest.items() if value]:
        raise RequestError(
            f"{name} has no {unknown[0]}: tokenize with get_tokenizer(), and pass the ids", name
        )
    return _TokenizeOptions(add_special_tokens, keep)


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return value
