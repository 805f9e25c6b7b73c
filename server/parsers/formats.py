"""How each family writes reasoning and tool calls, as data for both the parser and the grammar.

Delimiters are spelt as the chat templates write them. A grammar forces them exactly, and the
parser takes them with any blank space.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Thinking:
    """open REASONING close, and then: answer CONTENT end_answer"""

    names: tuple[str, ...]  # vLLM's, for --reasoning-parser
    signs: tuple[str, ...]  # a chat template that holds all of these uses this format
    open: str
    close: str
    answer: str = ""
    end_answer: str = ""


@dataclass(frozen=True)
class Tags:
    """One argument as: key KEY value VALUE end. Strings are bare, and other values are JSON."""

    key: str
    value: str
    end: str


@dataclass(frozen=True)
class Calling:
    """open CALL (between CALL)... close, where a CALL is: call NAME named ARGUMENTS end_call"""

    names: tuple[str, ...]  # vLLM's, for --tool-call-parser
    signs: tuple[str, ...]
    open: str
    close: str = ""
    call: str = '{"name": "'
    named: str = '", "arguments": '
    end_call: str = "}"
    between: str | None = ", "  # None if a turn has one call at most
    tags: Tags | None = None  # None if the arguments are a JSON object
    aliases: tuple[str, ...] = ()  # what the model writes in place of the marker
    bare: bool = False  # the model may leave the marker out, when calls are its whole answer
    ids: str = "random"  # or short: nine characters; or counted: functions.NAME:N, in the text too
    model_types: tuple[str, ...] = ()  # for a model whose template shows no sign

    @property
    def marker(self) -> str:
        """What announces calls. A list's bracket is not part of it."""
        return self.open.removesuffix("[").strip()

    @property
    def in_objects(self) -> bool:
        return self.call.startswith("{")

    @property
    def delimiters(self) -> list[str]:
        tags = [self.tags.key, self.tags.value, self.tags.end] if self.tags else []
        return [self.open, self.close, self.call, self.named, self.end_call, *tags, *self.aliases]


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"  # with wide bars and low blocks


CHANNELS = Thinking(
    names=("openai_gptoss", "gpt_oss"),
    signs=("<|channel|>", "<|message|>"),
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>",
)
_THINK_NAMES = "qwen3 deepseek_r1 deepseek_v3 kimi_k2 glm45 minimax_m2 minimax_m2_append_think"
_THINK_NAMES += " nemotron_v3 nano_v3 super_v3"
THINK = Thinking(tuple(_THINK_NAMES.split()), ("</think>",), "<think>", "</think>")

# In both lists the first match wins.
THINKING = (
    CHANNELS,
    Thinking(("glm45",), ("</think>", "<arg_key>"), "\n<think>", "</think>"),
    Thinking(
        names=("granite",),
        signs=("</think>", "<response></response>"),
        open="<think>",
        close="</think>",
        answer="<response>",
        end_answer="</response>",
    ),
    Thinking(
        names=("granite",),
        signs=("Here is my thought process:",),
        open="Here is my thought process:",
        close="Here is my response:",
    ),
    Thinking(("mistral",), ("[/THINK]",), "[THINK]", "[/THINK]"),
    THINK,
)

HARMONY = Calling(
    names=("openai",),
    signs=CHANNELS.signs,
    open="",
    call="<|channel|>commentary to=functions.",
    named=" <|constrain|>json<|message|>",
    end_call="",
    between=None,
    model_types=("gpt_oss",),
)
# What a model with no format of its own is made to write.
PLAIN = Calling((), (), open="[", close="]")

_DEEPSEEK_V31 = Calling(
    names=("deepseek_v31",),
    signs=(_deepseek("tool sep"),),
    open=_deepseek("tool calls begin"),
    close=_deepseek("tool calls end"),
    call=_deepseek("tool call begin"),
    named=_deepseek("tool sep"),
    end_call=_deepseek("tool call end"),
    between="",
)
_MISTRAL = Calling(("mistral",), ("[TOOL_CALLS]",), "[TOOL_CALLS][", "]", ids="short")

CALLING = (
    HARMONY,
    Calling(
        names=("kimi_k2",),
        signs=("<|tool_calls_section_begin|>",),
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
        call="<|tool_call_begin|>",
        named="<|tool_call_argument_begin|>",
        end_call="<|tool_call_end|>",
        between="",
        ids="counted",
        model_types=("kimi_k2", "kimi_k25", "deepseek_v3"),
    ),
    replace(
        _DEEPSEEK_V31,
        names=("deepseek_v3",),
        signs=(_deepseek("tool sep"), "```json"),
        call=_deepseek("tool call begin") + "function" + _deepseek("tool sep"),
        named="\n```json\n",
        end_call="\n```" + _deepseek("tool call end"),
        between="\n",
        model_types=("deepseek_v3",),
    ),
    _DEEPSEEK_V31,
    Calling(
        names=("minimax_m2",),
        signs=("<minimax:tool_call>",),
        open="<minimax:tool_call>\n",
        close="</minimax:tool_call>",
        call='<invoke name="',
        named='">\n',
        end_call="</invoke>\n",
        between="",
        tags=Tags('<parameter name="', '">', "</parameter>\n"),
        model_types=("minimax_m2",),
    ),
    Calling(
        names=("glm47",),
        signs=("<tool_call>{function-name}<arg_key>",),
        open="<tool_call>",
        close="</tool_call>",
        call="",
        named="",
        end_call="",
        between="</tool_call><tool_call>",
        tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    Calling(
        names=("glm45",),
        signs=("<arg_key>",),
        open="<tool_call>",
        close="</tool_call>",
        call="",
        named="\n",
        end_call="",
        between="</tool_call>\n<tool_call>",
        tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        model_types=("glm4_moe",),
    ),
    Calling(
        names=("qwen3_coder", "qwen3_xml"),
        signs=("<function=", "<parameter="),
        open="<tool_call>\n",
        close="</tool_call>",
        call="<function=",
        named=">\n",
        end_call="</function>\n",
        between="</tool_call>\n<tool_call>\n",
        tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
        model_types=("nemotron_h", "qwen3_5_moe", "qwen3_5_moe_text"),
    ),
    Calling(("nemotron_json",), ("<TOOLCALL>",), "<TOOLCALL>[", "]</TOOLCALL>"),
    replace(
        _MISTRAL,
        signs=("[TOOL_CALLS]", "[ARGS]"),
        open="[TOOL_CALLS]",
        close="",
        call="",
        named="[ARGS]",
        end_call="",
        between="[TOOL_CALLS]",
    ),
    replace(_MISTRAL, model_types=("mixtral", "mistral")),
    Calling(
        names=("granite",),
        signs=("<|tool_call|>",),
        open="<|tool_call|>[",
        close="]",
        aliases=("<tool_call>", "<function_call>"),  # Granite 3.1 prefers these to its own token
        bare=True,
        model_types=("granitemoe",),
    ),
    Calling(
        names=("hermes", "granite4"),
        signs=("<tool_call>",),
        open="<tool_call>\n",
        close="\n</tool_call>",
        between="\n</tool_call>\n<tool_call>\n",
        model_types=("qwen3", "qwen3_moe", "qwen3_next", "qwen2_moe"),
    ),
    Calling(
        names=("llama3_json",),
        signs=("<|start_header_id|>", '"parameters"'),
        open="<|python_tag|>",
        named='", "parameters": ',
        between=None,
        bare=True,
    ),
)
