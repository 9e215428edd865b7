"""What each model family writes when it calls a tool."""

from dataclasses import replace
from typing import Any

from tailrace_runtime.formats.rows import (
    CALL_ID,
    INDEX,
    NAME,
    Envelope,
    Json,
    Literals,
    Nested,
    Tagged,
    ToolFormat,
    joined,
)

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "object", "array")


def _with_variants(row: ToolFormat, *changes: dict[str, Any]) -> ToolFormat:
    """Return the row with more spellings, each given as the fields that differ from the row."""
    plain = replace(row, variants=())
    return replace(row, variants=(*row.variants, *(replace(plain, **change) for change in changes)))


def _misspelt(row: ToolFormat, *changes: dict[str, Any]) -> ToolFormat:
    """Return the row with more misspellings, each given as the fields that differ from the row."""
    plain = replace(row, variants=(), slips=())
    return replace(row, slips=(*row.slips, *(replace(plain, **change) for change in changes)))


def _block(name: str, opener: str, closer: str, **fields: Any) -> ToolFormat:
    fields = {"arguments": Envelope(), "separator": "\n", **fields}
    return ToolFormat(name=name, call_open=opener, call_close=closer, **fields)


def _array(name: str, opener: str, closer: str = "", **fields: Any) -> ToolFormat:
    fields = {"arguments": Envelope(), "separator": ", ", **fields}
    return ToolFormat(
        name=name, section_open=joined(opener, "["), section_close=joined("]", closer), **fields
    )


# JSON envelopes

_hermes = _block(
    "hermes",
    "<tool_call>\n",
    "\n</tool_call>",
    aliases=("qwen", "qwen25", "qwen3_json", "granite4", "ernie45", "ripple"),
    variants=(_array("hermes", "<tool_call>", "</tool_call>"),),
)
_PYTHON = Literals(open="(", close=")", assign="=", comma=", ")
_llama = _with_variants(
    ToolFormat(
        name="llama3_json",
        aliases=("llama3", "llama4_json", "llama"),
        arguments=Envelope(arguments_key="parameters"),
        separator="; ",
        parallel=False,
        bare=True,
    ),
    {"section_open": "<|python_tag|>", "bare": False},
    {"call_open": "<|python_tag|>", "name_suffix": ".call", "arguments": _PYTHON, "bare": False},
)
_cohere = ToolFormat(
    name="cohere_command3",
    aliases=("cohere",),
    section_open=joined("<|START_ACTION|>", "[\n    "),
    arguments=Envelope(name_key="tool_name", arguments_key="parameters", index_key="tool_call_id"),
    separator=",\n    ",
    section_close=joined("\n]", "<|END_ACTION|>"),
    reasoning="cohere_command3",
)
_ENVELOPES = (
    _hermes,
    _block("longcat", "<longcat_tool_call>\n", "\n</longcat_tool_call>"),
    _block("granite-20b-fc", "<function_call> ", ""),
    _block(
        "internlm",
        joined("<|action_start|>", "<|plugin|>\n"),
        "<|action_end|>",
        separator="",
        aliases=("interns1",),
    ),
    _with_variants(
        _block("gigachat3", "<|function_call|>", "", separator="", parallel=False),
        {"call_open": joined("<|message_sep|>\n\nfunction call", "<|role_sep|>\n")},
        {"call_open": "function call<|role_sep|>\n"},
    ),
    _llama,
    _array("granite", "<|tool_call|>", variants=(_array("granite", "<tool_call>"),)),
    replace(_array("phi4_mini_json", "", aliases=("phi4",)), section_open="functools["),
    _array("nemotron_deci", "<TOOLCALL>", "</TOOLCALL>"),
    _array("jamba", "<tool_calls>", "</tool_calls>", aliases=("hunyuan_a13b",)),
    _array("xlam", "", bare=True, variants=(_array("xlam", "[TOOL_CALLS]"), *_hermes.variants)),
    _array(
        "apertus",
        "<|tools_prefix|>",
        "<|tools_suffix|>",
        arguments=Envelope(name_key=None),
        aliases=("apertus2509",),
    ),
    _cohere,
    replace(_cohere, name="cohere_command4", aliases=(), reasoning="cohere_command4"),
)

# A header, then JSON

_MISTRAL: dict[str, Any] = {"call_ids": "mistral", "ignored": ("[/TOOL_CALLS]",)}
_mistral = ToolFormat(
    name="mistral", call_open="[TOOL_CALLS]", name_close="[ARGS]", arguments=Json(), **_MISTRAL
)
_mistral_forms = (
    _mistral,
    replace(_mistral, name="mistral_v11", name_close=joined("[CALL_ID]", CALL_ID, "[ARGS]")),
    _array("mistral_v3", "[TOOL_CALLS]", **_MISTRAL),
    replace(_mistral, name_close=""),
)
_deepseek = ToolFormat(
    name="deepseek_v31",
    aliases=("deepseekv31", "deepseek_v3_1"),
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    name_close="<｜tool▁sep｜>",
    arguments=Json(),
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
)
_deepseek_v3 = replace(
    _deepseek,
    name="deepseek_v3",
    aliases=("deepseekv3", "deepseek_r1"),
    call_open=joined("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"),
    name_close="\n```json\n",
    call_close=joined("\n```", "<｜tool▁call▁end｜>"),
    separator="\n",
)
_kimi = ToolFormat(
    name="kimi_k2",
    aliases=("kimi_k25", "kimik2"),
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>",
    name_prefix="functions.",
    name_close=joined(f":{INDEX}", "<|tool_call_argument_begin|>"),
    arguments=Json(),
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    call_ids="kimi",
)


def _plamo(word: str) -> str:
    return f"<|plamo:{word}:plamo|>"


_HEADERS = (
    *(
        replace(form, variants=tuple(other for other in _mistral_forms if other is not form))
        for form in _mistral_forms[:3]
    ),
    replace(_deepseek, slips=(_deepseek_v3, replace(_deepseek, section_open=""))),
    replace(_deepseek_v3, slips=(replace(_deepseek, bare=True), replace(_deepseek_v3, section_open=""))),
    ToolFormat(
        name="plamo3",
        section_open=_plamo("begin_tool_requests"),
        call_open=joined(_plamo("begin_tool_request"), _plamo("begin_tool_name")),
        name_close=joined(
            _plamo("end_tool_name"), _plamo("begin_tool_arguments"), "<|plamo:constrain|>json<|plamo:msg|>"
        ),
        arguments=Json(),
        call_close=joined(_plamo("end_tool_arguments"), _plamo("end_tool_request")),
        section_close=_plamo("end_tool_requests"),
    ),
    _misspelt(
        _kimi,
        {"section_open": "<|tool_call_section_begin|>", "section_close": "<|tool_call_section_end|>"},
        {"section_open": ""},
    ),
)

# Tagged parameters


def _function(name: str, tag: str, padding: str, *aliases: str) -> ToolFormat:
    row = ToolFormat(
        name=name,
        aliases=aliases,
        call_open=f"<{tag}>\n<function=",
        name_close=">\n",
        arguments=Tagged(key_open="<parameter=", key_close=">", padding=padding, value_close="</parameter>"),
        call_close=f"</function>\n</{tag}>",
        separator="\n",
    )
    if tag == "tool_call":
        return row
    return _misspelt(row, {"call_open": "<tool_call>\n<function=", "call_close": "</function>\n</tool_call>"})


def _arg_key(name: str, gap: str, *aliases: str, prefix: str = "", suffix: str = "") -> ToolFormat:
    return ToolFormat(
        name=name,
        aliases=aliases,
        call_open=f"<{prefix}tool_call{suffix}>",
        name_close=gap,
        arguments=Tagged(
            key_open=f"<{prefix}arg_key{suffix}>",
            key_close=joined(f"</{prefix}arg_key{suffix}>{gap}", f"<{prefix}arg_value{suffix}>"),
            value_close=f"</{prefix}arg_value{suffix}>",
            gap=gap,
        ),
        call_close=f"</{prefix}tool_call{suffix}>",
        separator=gap,
    )


def _in_section(row: ToolFormat, tag: str, gap: str = "\n") -> ToolFormat:
    return replace(row, section_open=f"<{tag}>{gap}", section_close=f"{gap}</{tag}>")


def hunyuan(name: str, suffix: str) -> ToolFormat:
    """Return Hunyuan's tool format, whose tags end in a suffix that depends on the checkpoint."""
    gap = "\n" if name == "hy_v3" else ""
    row = _in_section(_arg_key(name, gap, suffix=suffix), f"tool_calls{suffix}", gap)
    ended = replace(row, name_close=f"<tool_sep{suffix}>{gap}")
    row, other = (ended, row) if name == "hy_v3" else (row, ended)
    plain = (hunyuan(name, ""),) if suffix else ()
    return replace(row, variants=(other, *plain))


def _invoke(name: str, section: str, *aliases: str, prefix: str = "", **tags: Any) -> ToolFormat:
    row = ToolFormat(
        name=name,
        aliases=aliases,
        call_open=f'<{prefix}invoke name="',
        name_close='">\n',
        arguments=Tagged(
            key_open=f'<{prefix}parameter name="', key_close='">', value_close=f"</{prefix}parameter>", **tags
        ),
        call_close=f"</{prefix}invoke>",
        separator="\n",
    )
    return _in_section(row, section)


def _dsml(name: str, section: str, *aliases: str, prefix: str = "｜DSML｜") -> ToolFormat:
    typed = tuple((kind, f'" string="{str(kind == "string").lower()}">') for kind in JSON_TYPES)
    return replace(
        _invoke(name, prefix + section, *aliases, prefix=prefix, typed_key_close=typed), lead="\n\n"
    )


_DSML = (
    _dsml("deepseek_v32", "function_calls", "deepseekv32", "deepseek_v3_2"),
    _dsml("deepseek_v4", "tool_calls", "deepseekv4"),
    _dsml("deepseek_v41", "calls", "deepseekv41", "deepseek_v4_1", prefix="｜DSML｜ "),
)


def _dsml_slips(row: ToolFormat) -> tuple[ToolFormat, ...]:
    """Return mixed DSML forms: models wrap any version's calls in any section tag, or a misspelt one."""
    tags = ("function_calls", "tool_calls", " calls", "toolcalls", "tool")
    inners = _DSML[1:]  # V3.2 writes its calls as V4 does.
    sections = [_in_section(inner, f"｜DSML｜{tag}") for inner in inners for tag in tags]
    others = [
        slip for slip in sections if (slip.section_open, slip.call_open) != (row.section_open, row.call_open)
    ]
    bare = [
        replace(inner, section_open="", bare=True) for inner in inners if inner.call_open != row.call_open
    ]
    return (*others, *bare)


_M3 = "]<]minimax[>["
_TAGGED = (
    _function(
        "qwen3_coder",
        "tool_call",
        "\n",
        *("qwen3_xml", "nemotron_nano", "nemotron_v3", "granite_toolcall_parser", "step3p5", "step5"),
    ),
    _function("mimo", "tool_call", ""),
    _function("seed_oss", "seed:tool_call", ""),
    _function("zaya", "zyphra_tool_call", "\n", "zyphra_xml", "zaya_xml"),
    _arg_key("glm45", "\n", "glm", "ling3"),
    _arg_key("glm47", "", "poolside_v1"),
    replace(hunyuan("hy_v3", ":opensource"), aliases=("hunyuan",)),
    hunyuan("hy_v4", ":opensource"),
    _with_variants(
        _in_section(_arg_key("k2_horizon", "\n", prefix="ifm|"), "ifm|tool_calls"),
        {"arguments": Envelope(), "name_close": ""},
    ),
    _invoke("minimax_m2", "minimax:tool_call"),
    *(replace(row, slips=_dsml_slips(row)) for row in _DSML),
    _with_variants(
        _invoke("dots", "dots_function_call"),
        {"arguments": Envelope(), "call_open": "", "name_close": "", "call_close": ""},
    ),
    replace(
        _invoke("step3", "", prefix="steptml:"),
        section_open="<｜tool_calls_begin｜>",
        call_open=joined("<｜tool_call_begin｜>", "function", "<｜tool_sep｜>", '<steptml:invoke name="'),
        call_close=joined("</steptml:invoke>", "<｜tool_call_end｜>"),
        section_close="<｜tool_calls_end｜>",
    ),
    ToolFormat(
        name="minicpm5",
        call_open='<function name="',
        name_close='">',
        arguments=Tagged(
            key_open='<param name="', key_close='">', value_close="</param>", gap="", cdata=True
        ),
        call_close="</function>",
        separator="\n",
    ),
    ToolFormat(
        name="minimax_m3",
        section_open=f"{_M3}<tool_call>\n",
        call_open=f'{_M3}<invoke name="',
        name_close='">',
        arguments=Nested(prefix=_M3),
        call_close=f"{_M3}</invoke>",
        separator="\n",
        section_close=f"\n{_M3}</tool_call>",
    ),
    ToolFormat(
        name="kimi_k3",
        section_open="<|open|>tools<|sep|>",
        call_open='<|open|>call tool="',
        name_close=joined(f'" index="{INDEX}"', "<|sep|>"),
        arguments=Tagged(
            key_open='<|open|>argument key="',
            key_close=joined('"', "<|sep|>"),
            typed_key_close=tuple(
                (kind, f'" type="{kind.replace("integer", "number")}"<|sep|>') for kind in JSON_TYPES
            ),
            value_close="<|close|>argument<|sep|>",
            gap="",
            escaped_attributes=True,
            whole=("<|open|>json", "<|close|>json<|sep|>"),
        ),
        call_close="<|close|>call<|sep|>",
        section_close="<|close|>tools<|sep|>",
        end_of_turn="<|close|>message<|sep|>",
        first_index=1,
        reasoning="kimi_k3",
    ),
)

# Literal syntax


def _gemma(name: str, opener: str, closer: str, quote: str, quotes_any_type: bool, end: str) -> ToolFormat:
    syntax = Literals(
        open="{", close="}", assign=":", comma=",", quote=quote, quotes_any_type=quotes_any_type
    )
    row = ToolFormat(
        name=name, call_open=joined(opener, "call:"), arguments=syntax, call_close=closer, ignored=(end,)
    )
    return _misspelt(
        row, {"call_open": joined(opener, ":")}, {"arguments": replace(syntax, open="(", close=")")}
    )


_LITERALS = (
    _array(
        "pythonic",
        "",
        aliases=("llama4_pythonic",),
        arguments=_PYTHON,
        bare=True,
        variants=(_array("pythonic", "<|python_start|>", "<|python_end|>", arguments=_PYTHON),),
    ),
    _array("lfm2", "<|tool_call_start|>", "<|tool_call_end|>", arguments=_PYTHON),
    _in_section(ToolFormat(name="olmo3", arguments=_PYTHON, separator="\n"), "function_calls", ""),
    _gemma("gemma4", "<|tool_call>", "<tool_call|>", '<|"|>', False, "<|tool_response>"),
    _gemma(
        "functiongemma",
        "<start_function_call>",
        "<end_function_call>",
        "<escape>",
        True,
        "<start_function_response>",
    ),
)

# Message frames. These rows say how a call is written; the reasoning rows say how frames are read.

_FRAMED = (
    ToolFormat(
        name="openai",
        aliases=("gpt-oss", "harmony", "openai_gptoss"),
        call_open="<|channel|>commentary to=",
        name_prefix="functions.",
        name_close=" <|constrain|>json<|message|>",
        arguments=Json(),
        separator="<|call|><|start|>assistant",
        end_of_turn="<|call|>",
        parallel=False,
        reasoning="openai_gptoss",
    ),
    ToolFormat(
        name="beam",
        call_open=" to=",
        name_close="<|channel|>analysis <|constrain|>xml<|message|>",
        arguments=Tagged(
            key_open='<rfl:parameter name="', key_close='">', padding="\n", value_close="</rfl:parameter>"
        ),
        separator="<|end|><|start|>assistant",
        end_of_turn="<|call|>",
        reasoning="beam",
    ),
    replace(
        _invoke("muse", "atem:function_calls", "muse_glimmer", "musespark", prefix="atem:"),
        frame_open=f" to={NAME}<|message|>",
        frame_separator="<|eom|><|start|>assistant",
        end_of_turn="<|eot|>",
        reasoning="muse",
    ),
    ToolFormat(
        name="inkling",
        arguments=Envelope(arguments_key="args", compact=True),
        frame_open=f"{NAME}<|content_invoke_tool_json|>",
        frame_close="<|end_message|>",
        frame_separator="<|message_model|>",
        end_of_turn="<|content_model_end_sampling|>",
        reasoning="inkling",
    ),
)

TOOL_FORMATS = (*_ENVELOPES, *_HEADERS, *_TAGGED, *_LITERALS, *_FRAMED)
