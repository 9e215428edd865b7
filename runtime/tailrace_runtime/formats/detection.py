"""Reads a model's formats from its chat template, and the state of its reasoning from a prompt."""

import re
from collections.abc import Iterable

from tailrace_runtime.formats.registry import added_formats, reasoning_in_force, tool_format
from tailrace_runtime.formats.rows import ReasoningFormat, ToolFormat

# The first row whose strings are all present wins. Order matters: many families write `<tool_call>`.
TOOL_SIGNATURES = (
    ("kimi_k3", "<|open|>", "<|sep|>"),
    ("inkling", "<|content_invoke_tool_json|>"),
    ("muse", "atem:invoke"),
    ("plamo3", "<|plamo:begin_tool_request"),
    ("beam", "rfl:parameter"),
    ("openai", "<|channel|>", "<|message|>"),
    ("gemma4", "<|tool_call>"),
    ("functiongemma", "<start_function_call>"),
    ("minimax_m3", "]<]minimax[>["),
    ("minimax_m2", "<minimax:tool_call>"),
    ("deepseek_v41", "｜DSML｜ invoke"),
    ("deepseek_v32", "｜DSML｜", "function_calls"),
    ("deepseek_v4", "｜DSML｜"),
    ("deepseek_v3", "<｜tool▁sep｜>", "```json"),
    ("deepseek_v31", "<｜tool▁sep｜>"),
    ("step3", "steptml:invoke"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("k2_horizon", "<ifm|tool_call"),
    ("minicpm5", "<param name="),
    ("hy_v3", "<tool_sep"),
    ("hy_v4", "<tool_calls", "<arg_key"),
    ("glm45", "</arg_key>\n<arg_value>"),
    ("glm47", "<arg_key>"),
    ("seed_oss", "<seed:tool_call>"),
    ("zaya", "<zyphra_tool_call>"),
    ("dots", "<dots_function_call>"),
    ("qwen3_coder", "<function=", "<parameter="),
    ("mistral_v11", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ("mistral", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral_v3", "[TOOL_CALLS]"),
    ("nemotron_deci", "<TOOLCALL>"),
    ("cohere_command4", "<|START_ACTION|>", "<|START_TEXT|>"),
    ("cohere_command3", "<|START_ACTION|>"),
    ("apertus", "<|tools_prefix|>"),
    ("lfm2", "<|tool_call_start|>"),
    ("internlm", "<|action_start|>"),
    ("gigachat3", "<|role_sep|>"),
    ("granite", "<|tool_call|>", "<|start_of_role|>"),
    ("phi4_mini_json", "functools["),
    ("longcat", "<longcat_tool_call>"),
    ("olmo3", "<function_calls>", "<functions>"),
    ("granite-20b-fc", "<function_call>"),
    ("jamba", "<tool_calls>"),
    ("hermes", "<tool_call>"),
    ("pythonic", "[func_name1("),
    ("llama3_json", "<|start_header_id|>", '"parameters"'),
    ("llama3_json", "<|header_start|>", '"parameters"'),
)
REASONING_SIGNATURES = (
    ("minimax_m3", "<mm:think>"),
    ("mistral", "[THINK]"),
    ("gemma4", "<|channel>thought"),
    ("kimi", "◁think▷"),
    ("seed_oss", "<seed:think>"),
    ("plamo3", "<|plamo:begin_think"),
    ("cohere_command4", "<|START_THINKING|>"),
    ("apertus", "<|inner_prefix|>"),
    ("k2_horizon", "<ifm|think"),
    ("granite", "Here is my thought process"),
    ("granite33", "<think>", "<response>", "<|start_of_role|>"),
    ("ernie45", "<think>", "<response>"),
    ("hunyuan_a13b", "<think>", "<answer>"),
)
# Plain `<think>` reasoning takes the name and padding of the family that the tool format identifies.
THINK_BY_TOOLS = {
    "deepseek_v3": "deepseek_r1",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v4",
    "glm45": "glm45",
    "glm47": "glm45",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
    "nemotron_deci": "nemotron_deci",
    "step3": "step3",
}
PROMPT_TAIL = 4096


def detect_formats(template_source: str, rendered_sample: str = "") -> tuple[str | None, str | None]:
    """Return the names of the tool format and the reasoning format.

    Templates often assemble their tags from pieces, so a rendered sample call is more reliable evidence.
    """
    text = template_source.replace("\\n", "\n") + "\n" + rendered_sample
    tools = _first(text, (*_added(ToolFormat), *TOOL_SIGNATURES))
    if tools in ("hy_v3", "hy_v4"):
        tools += _hunyuan_suffix(template_source, rendered_sample)
        return tools, tools
    reasoning = tool_format(tools).reasoning if tools else None
    think = THINK_BY_TOOLS.get(tools or "")
    others = () if think else REASONING_SIGNATURES
    plain = [(think or "qwen3", marker) for marker in ("<think>", "</think>")]
    return tools, reasoning or _first(text, (*_added(ReasoningFormat), *others, *plain))


def reasoning_state(
    reasoning_parser: str | None, tool_parser: str | None, prompt: str, continued: str = ""
) -> tuple[bool, bool]:
    """Return whether the output starts inside reasoning, and whether it may contain reasoning at all.

    `continued` is the text of the assistant's message that the model must continue, if any.
    """
    row = reasoning_in_force(reasoning_parser, tool_parser)
    if row is None:
        return False, False
    if written := continued.strip():
        before = prompt.rstrip().removesuffix(written)[-PROMPT_TAIL:].rstrip()
        opened = written.startswith(row.openers) or before.endswith(row.openers)
        closers = (*row.frames.ends, row.frames.start) if row.frames else row.closers
        is_open = opened and not any(closer in written for closer in closers)
        return is_open, is_open
    tail = prompt[-PROMPT_TAIL:].rstrip()
    if tail.endswith(row.openers):
        return True, True
    # In a framed format every prompt ends with the closer, so the closer does not rule reasoning out.
    closers = () if row.frames else row.closers
    answer = (row.answer_open.strip(),) if row.answer_open else ()
    return False, not tail.endswith((*closers, *answer))


def _added(kind: type[ToolFormat | ReasoningFormat]) -> list[tuple[str, ...]]:
    return [(row.name, *row.signature) for row in added_formats() if isinstance(row, kind) and row.signature]


def _first(text: str, signatures: Iterable[tuple[str, ...]]) -> str | None:
    return next((name for name, *strings in signatures if all(string in text for string in strings)), None)


def _hunyuan_suffix(source: str, sample: str) -> str:
    """Return the suffix of the format's name: empty for `:opensource`, and `:` if tags have no suffix."""
    tag = r"<tool_calls(:[\w.-]+)?>"
    found = (
        re.search(tag, sample) or re.search(tag, source) or re.search(r"""=\s*['"](:[\w.-]+)['"]""", source)
    )
    suffix = (found[1] if found else None) or ":"
    return "" if suffix == ":opensource" else suffix
