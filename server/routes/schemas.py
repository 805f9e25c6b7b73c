"""The request fields that several routes share. The engine's SamplingParams checks their ranges."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, model_validator

from nibble.engine.errors import RequestError
from nibble.engine.params import StructuredOutputsParams
from nibble.server.config import MAX_CHOICES

Json = dict[str, Any]


class Schema(BaseModel):
    """The base of request bodies. As in vLLM, a field that is unknown or null is ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return value


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Schema):
    name: str = ""
    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Schema):
    json_schema: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: SkipValidation[list[str] | None] = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False


class SamplingFields(Schema):
    """The fields of SamplingParams that every generation route takes as they are."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    # pydantic would make an error of each bad item, however many there are.
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    bad_words: SkipValidation[list[str] | None] = None
    allowed_token_ids: SkipValidation[list[int] | None] = None

    def sampling_fields(self) -> Json:
        fields = {name: getattr(self, name) for name in SamplingFields.model_fields}
        return fields | {name: fields[name] or None for name in ("bad_words", "allowed_token_ids")}


class GenerationFields(SamplingFields):
    """The fields that all four generation routes share."""

    model: str | None = None
    stream: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    priority: int = 0

    def generation_fields(self) -> Json:
        return {name: getattr(self, name) for name in GenerationFields.model_fields}


class CompletionFields(GenerationFields):
    """The fields that /v1/completions and /v1/chat/completions share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    thinking_token_budget: int = Field(-1, ge=-1, le=2**31)  # -1 is no limit
    echo: bool = False
    prompt_logprobs: int | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # The names that structured_outputs has replaced in vLLM.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None
    # SGLang's names.
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    # These would change the answer, so they are refused rather than ignored.
    best_of: int | None = None
    use_beam_search: bool = False

    def check(self) -> None:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported: use n, and pick a choice", "best_of")
        if self.use_beam_search:
            raise RequestError("use_beam_search is not supported: leave it out", "use_beam_search")
        if (limit := self.output_limit()) is not None and limit < (0 if self.echo else 1):
            message = f"max_tokens must be at least 1, or 0 with echo, not {str(limit)[:40]}"
            raise RequestError(message, "max_tokens")

    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def constraint(self) -> StructuredOutputsParams | None:
        """Return the request's structured output constraint, from whichever field holds it."""
        wanted: Json = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
        }
        if self.structured_outputs:
            given = dict(self.structured_outputs)
            given["json"] = given.pop("json_schema")
            wanted |= {name: value for name, value in given.items() if value is not None}
        form = self.response_format
        if form and form.type == "json_object":
            wanted["json_object"] = True
        elif form and form.type == "json_schema":
            if form.json_schema is None or form.json_schema.definition is None:
                raise RequestError("response_format needs json_schema.schema", "response_format")
            wanted["json"] = form.json_schema.definition
        if self.structured_outputs or any(value is not None for value in wanted.values()):
            return StructuredOutputsParams(**wanted)
        # A client that serves both vLLM and SGLang may send both spellings; vLLM's then holds.
        sglang: Json = {"json": self.json_schema, "regex": self.regex, "grammar": self.ebnf}
        wanted = {name: value for name, value in sglang.items() if value not in (None, "")}
        return StructuredOutputsParams(**wanted) if wanted else None
