"""How each family writes reasoning and tool calls, as data for both the parser and the grammar.

Delimiters are spelt as the chat templates write them. A grammar forces them exactly, and the
parser takes them with any whitespace.
"""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ReasoningFormat:
    """The delimiters of reasoning. A reply is: open REASONING close answer CONTENT end_answer"""

    names: tuple[str, ...]  # for --reasoning-parser: vLLM's, then SGLang's
    template_hints: tuple[str, ...]  # a chat template that holds all of these uses this format
    open: str
    close: str
    answer: str = ""
    end_answer: str = ""
    declines_by_closing: bool = False  # A reply without reasoning may begin with `close` alone.

    @property
    def delimiters(self) -> list[str]:
        return [self.open, self.close, self.answer, self.end_answer]

    @property
    def markers(self) -> list[str]:
        """The delimiters around the reasoning, or their tags where they consist of several."""
        ends = (self.open.strip(), self.close)
        return [marker for end in ends for marker in re.findall(r"<[^<>]+>", end) or [end]]


@dataclass(frozen=True)
class ArgumentTags:
    """The XML-like tags of one argument: key KEY value VALUE end.

    Strings are written without quotes, and other values as JSON.
    """

    key: str
    value: str
    end: str
    json_value: str = ""  # if set, it takes the place of `value` before a value that is no string


@dataclass(frozen=True)
class ToolCallFormat:
    """The delimiters of tool calls: open CALL (between CALL)... close

    A CALL is: call NAME after_name ARGUMENTS end_call
    """

    names: tuple[str, ...]  # for --tool-call-parser: vLLM's, then SGLang's
    template_hints: tuple[str, ...]
    open: str
    close: str = ""
    call: str = '{"name": "'
    after_name: str = '", "arguments": '
    end_call: str = "}"
    between: str | None = ", "  # None if a turn has one call at most
    tags: ArgumentTags | None = None  # None if the arguments are a JSON object
    quote: str = ""  # if arguments are like JSON, but with bare keys and this around strings
    namespace: str = ""  # if arguments are nested elements, with this before each tag
    aliases: tuple[str, ...] = ()  # what the model writes in place of the marker
    marker_optional: bool = False  # when the calls are the whole answer
    id_style: str = "random"  # or "short" (nine characters), or "counted" (functions.NAME:N)
    model_types: tuple[str, ...] = ()  # for a model whose template has none of the hints

    @property
    def marker(self) -> str:
        """The text that starts a run of calls, without the bracket of a JSON list."""
        return self.open.removesuffix("[").strip()

    @property
    def closing_marker(self) -> str:
        """The text that ends a run of calls, without the bracket of a JSON list."""
        return self.close.removeprefix("]") if self.open.endswith("[") else self.close

    @property
    def call_ends(self) -> tuple[str, ...]:
        """The markers that end a call and then the run of calls, without JSON's brackets."""
        ends = (self.end_call.removeprefix("}"), self.closing_marker)
        return tuple(end.split()[0] for end in ends if end.strip())

    @property
    def in_objects(self) -> bool:
        return self.call.startswith("{")

    @property
    def delimiters(self) -> list[str]:
        tags = [self.tags.key, self.tags.value, self.tags.end] if self.tags else []
        return [
            self.open,
            self.close,
            self.call,
            self.after_name,
            self.end_call,
            self.quote,
            *tags,
            *self.aliases,
        ]


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"  # with wide bars and low blocks


HARMONY_REASONING = ReasoningFormat(
    names=("openai_gptoss", "gpt_oss", "gpt-oss"),
    template_hints=("<|channel|>", "<|message|>"),
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>",
)
_THINK_NAMES = "qwen3 deepseek_r1 deepseek_v3 kimi_k2 glm45 minimax_m2 minimax_m2_append_think"
_THINK_NAMES += " glm47 nemotron_v3 nano_v3 super_v3 step3 step3p5 deepseek-r1 deepseek-v3"
_THINK_NAMES += " qwen3-thinking minimax minimax-m2 minimax-append-think nemotron_3 mimo interns1"
_THINK_NAMES += " hy_v3 poolside_v1 deepseek_v4 deepseek-v4"
_HY3_SUFFIX = ":opensource"  # Hy3 adds it to every tag, and Hy3-preview does not.
THINK = ReasoningFormat(tuple(_THINK_NAMES.split()), ("</think>",), "<think>", "</think>")

# In both lists the first match wins.
REASONING_FORMATS = (
    HARMONY_REASONING,
    ReasoningFormat(
        names=("hy_v3",),
        template_hints=("</think", _HY3_SUFFIX),
        open=f"<think{_HY3_SUFFIX}>",
        close=f"</think{_HY3_SUFFIX}>",
    ),
    ReasoningFormat(("glm45", "glm47"), ("</think>", "<arg_key>"), "\n<think>", "</think>"),
    ReasoningFormat(
        names=("granite",),
        template_hints=("</think>", "<response></response>"),
        open="<think>",
        close="</think>",
        answer="<response>",
        end_answer="</response>",
    ),
    ReasoningFormat(
        names=("granite",),
        template_hints=("Here is my thought process:",),
        open="Here is my thought process:",
        close="Here is my response:",
    ),
    ReasoningFormat(
        names=("minimax_m3", "minimax-m3"),
        template_hints=("</mm:think>",),
        open="<mm:think>",
        close="</mm:think>",
        declines_by_closing=True,
    ),
    ReasoningFormat(("gemma4",), ("<channel|>",), "<|channel>thought\n", "<channel|>"),
    ReasoningFormat(("mistral",), ("[/THINK]",), "[THINK]", "[/THINK]"),
    THINK,
)

HARMONY = ToolCallFormat(
    names=("openai", "gpt-oss"),
    template_hints=HARMONY_REASONING.template_hints,
    open="",
    call="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    end_call="",
    between=None,
    model_types=("gpt_oss",),
)
# A grammar forces this on a model that has no tool format of its own.
PLAIN = ToolCallFormat((), (), open="[", close="]")

_DEEPSEEK_V31 = ToolCallFormat(
    names=("deepseek_v31", "deepseekv31"),
    template_hints=(_deepseek("tool sep"),),
    open=_deepseek("tool calls begin"),
    close=_deepseek("tool calls end"),
    call=_deepseek("tool call begin"),
    after_name=_deepseek("tool sep"),
    end_call=_deepseek("tool call end"),
    between="",
)
_MISTRAL = ToolCallFormat(("mistral",), ("[TOOL_CALLS]",), "[TOOL_CALLS][", "]", id_style="short")
_GLM47 = ToolCallFormat(
    names=("glm47",),
    template_hints=("<tool_call>{function-name}<arg_key>",),
    open="<tool_call>",
    close="</tool_call>",
    call="",
    after_name="",
    end_call="",
    between="</tool_call><tool_call>",
    tags=ArgumentTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    model_types=("glm4_moe_lite", "glm_moe_dsa", "glm5_next_text"),
)
_QWEN3_CODER = ToolCallFormat(
    names=("qwen3_coder", "qwen3_xml", "step3p5"),
    template_hints=("<function=", "<parameter="),
    open="<tool_call>\n",
    close="</tool_call>",
    call="<function=",
    after_name=">\n",
    end_call="</function>\n",
    between="</tool_call>\n<tool_call>\n",
    tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n"),
    model_types=(
        "nemotron_h",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen4_exp_text",
        "step3p5",
        "step3p7",
    ),
)


def _hy3(suffix: str) -> ToolCallFormat:
    def tags(text: str) -> str:
        return text.replace(">", f"{suffix}>")

    return ToolCallFormat(
        names=("hy_v3",),
        template_hints=("<tool_sep", "<arg_key", suffix),
        open=tags("<tool_calls>\n"),
        close=tags("</tool_calls>"),
        call=tags("<tool_call>"),
        after_name=tags("<tool_sep>\n"),
        end_call=tags("</tool_call>\n"),
        between="",
        tags=ArgumentTags(*map(tags, ("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"))),
        model_types=("hy_v3",),
    )


def _dsml(names: tuple[str, ...], block: str) -> ToolCallFormat:
    mark = "\uff5cDSML\uff5c"
    return ToolCallFormat(
        names=names,
        template_hints=(f"<{mark}{block}>",),
        open=f"<{mark}{block}>\n",
        close=f"</{mark}{block}>",
        call=f'<{mark}invoke name="',
        after_name='">\n',
        end_call=f"</{mark}invoke>\n",
        between="",
        tags=ArgumentTags(
            key=f'<{mark}parameter name="',
            value='" string="true">',
            end=f"</{mark}parameter>\n",
            json_value='" string="false">',
        ),
        model_types=names[:1],
    )


_MINIMAX = "]<]minimax[>["
TOOL_CALL_FORMATS = (
    HARMONY,
    _dsml(("deepseek_v32", "deepseekv32"), "function_calls"),
    _dsml(("deepseek_v4", "deepseekv4"), "tool_calls"),
    ToolCallFormat(
        names=("minimax_m3", "minimax-m3"),
        template_hints=(_MINIMAX,),
        open=f"{_MINIMAX}<tool_call>\n",
        close=f"{_MINIMAX}</tool_call>",
        call=f'{_MINIMAX}<invoke name="',
        after_name='">',
        end_call=f"{_MINIMAX}</invoke>\n",
        between="",
        namespace=_MINIMAX,
    ),
    ToolCallFormat(
        names=("kimi_k2",),
        template_hints=("<|tool_calls_section_begin|>",),
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
        call="<|tool_call_begin|>",
        after_name="<|tool_call_argument_begin|>",
        end_call="<|tool_call_end|>",
        between="",
        id_style="counted",
        model_types=("kimi_k2", "kimi_k25", "kimi_linear", "deepseek_v3"),
    ),
    replace(
        _DEEPSEEK_V31,
        names=("deepseek_v3", "deepseekv3"),
        template_hints=(_deepseek("tool sep"), "```json"),
        call=_deepseek("tool call begin") + "function" + _deepseek("tool sep"),
        after_name="\n```json\n",
        end_call="\n```" + _deepseek("tool call end"),
        between="\n",
        model_types=("deepseek_v3",),
    ),
    _DEEPSEEK_V31,
    ToolCallFormat(
        names=("minimax_m2", "minimax-m2"),
        template_hints=("<minimax:tool_call>",),
        open="<minimax:tool_call>\n",
        close="</minimax:tool_call>",
        call='<invoke name="',
        after_name='">\n',
        end_call="</invoke>\n",
        between="",
        tags=ArgumentTags('<parameter name="', '">', "</parameter>\n"),
        model_types=("minimax_m2",),
    ),
    ToolCallFormat(
        names=("gemma4",),
        template_hints=("<tool_call|>",),
        open="<|tool_call>",
        close="<tool_call|>",
        call="call:",
        after_name="",
        end_call="",
        between="<tool_call|><|tool_call>",
        quote='<|"|>',
        model_types=("gemma4", "gemma4_text"),
    ),
    _hy3(_HY3_SUFFIX),
    _hy3(""),
    _GLM47,
    # Newer Laguna templates write GLM-4.7's calls, and the first ones GLM-4.5's.
    replace(_GLM47, names=("poolside_v1",), template_hints=('"</arg_key>"',), model_types=()),
    ToolCallFormat(
        names=("glm45", "glm", "poolside_v1"),
        template_hints=("<arg_key>",),
        open="<tool_call>",
        close="</tool_call>",
        call="",
        after_name="\n",
        end_call="",
        between="</tool_call>\n<tool_call>",
        tags=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        model_types=("glm4_moe", "laguna"),
    ),
    replace(
        _QWEN3_CODER,
        names=("mimo",),
        template_hints=("<function=", "<parameter=", "You are MiMo"),
        tags=ArgumentTags("<parameter=", ">", "</parameter>\n"),  # Line breaks belong to the value.
        model_types=("mimo_v2_flash",),
    ),
    _QWEN3_CODER,
    ToolCallFormat(("nemotron_json",), ("<TOOLCALL>",), "<TOOLCALL>[", "]</TOOLCALL>"),
    replace(
        _MISTRAL,
        template_hints=("[TOOL_CALLS]", "[ARGS]"),
        open="[TOOL_CALLS]",
        close="",
        call="",
        after_name="[ARGS]",
        end_call="",
        between="[TOOL_CALLS]",
        model_types=("mistral4",),
    ),
    replace(_MISTRAL, model_types=("mixtral", "mistral")),
    ToolCallFormat(
        names=("granite",),
        template_hints=("<|tool_call|>",),
        open="<|tool_call|>[",
        close="]",
        aliases=("<tool_call>", "<function_call>"),  # Granite 3.1 prefers these to its own token
        marker_optional=True,
        model_types=("granitemoe",),
    ),
    ToolCallFormat(
        names=("hermes", "granite4", "qwen", "qwen25"),
        template_hints=("<tool_call>",),
        open="<tool_call>\n",
        close="\n</tool_call>",
        between="\n</tool_call>\n<tool_call>\n",
        model_types=("qwen3", "qwen3_moe", "qwen3_next", "qwen2_moe", "qwen3_vl_moe_text"),
    ),
    ToolCallFormat(
        names=("llama3_json", "llama3"),
        template_hints=("<|start_header_id|>", '"parameters"'),
        open="<|python_tag|>",
        after_name='", "parameters": ',
        between=None,
        marker_optional=True,
    ),
)
