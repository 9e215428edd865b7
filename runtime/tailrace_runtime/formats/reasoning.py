"""What each model family writes when it reasons."""

from dataclasses import replace
from typing import Any

from tailrace_runtime.formats.rows import Frames, ReasoningFormat


def _think(name: str, *aliases: str, padded: bool = False, **fields: Any) -> ReasoningFormat:
    opener, closer = ("<think>\n", "\n</think>\n\n") if padded else ("<think>", "</think>")
    return ReasoningFormat(name=name, aliases=aliases, open=opener, close=closer, **fields)


def hunyuan(name: str, suffix: str) -> ReasoningFormat:
    """Return Hunyuan's reasoning format, whose tags end in a suffix that depends on the checkpoint."""
    return ReasoningFormat(
        name=name,
        open=f"<think{suffix}>",
        close=f"</think{suffix}>",
        other_opens=("<think>",),
        other_closes=("</think>",),
    )


def _cohere(name: str, wrapper: str) -> ReasoningFormat:
    return ReasoningFormat(
        name=name,
        open="<|START_THINKING|>",
        close="<|END_THINKING|>",
        answer_open=f"<|START_{wrapper}|>",
        answer_close=f"<|END_{wrapper}|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    )


_CHANNELS = Frames(
    start="<|start|>",
    role="assistant",
    fields=("<|channel|>", "<|constrain|>"),
    bodies=("<|message|>",),
    ends=("<|end|>", "<|call|>", "<|return|>"),
    reasoning=("analysis",),
    content=("user", "all"),
)
_harmony = ReasoningFormat(
    name="openai_gptoss",
    aliases=("gpt-oss", "openai", "harmony"),
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant",
    answer_open="<|channel|>final<|message|>",
    frames=replace(_CHANNELS, functions="functions."),
)

REASONING_FORMATS = (
    _think("qwen3", "qwen3-thinking", "mimo", "olmo3", "ripple", "zaya", padded=True),
    _think("deepseek_r1", padded=True),
    _think("deepseek_v3", "deepseek_v31", "deepseek_v3_1", "deepseek_v32", "deepseek_v3_2", "holo2"),
    _think("deepseek_v4", "deepseek_v41"),
    _think("glm45", "glm47", "poolside_v1", "ling3"),
    _think("kimi_k2", "kimi_k25"),
    _think("minimax_m2", "minimax", padded=True),
    _think("minimax_m2_append_think", "minimax-append-think", splits=False),
    _think("nemotron_v3", "nemotron_3", "granite_thinking_parser", padded=True),
    _think("nemotron_deci", "nemotron_nano", padded=True),
    _think("step3", "step3p5", "step5", padded=True),
    _think(
        "minicpmv",
        padded=True,
        ignored=tuple(f"<{bar}reserved_{number}{bar}>" for number in range(12, 16) for bar in ("", "|")),
    ),
    _think("granite33", answer_open="<response>", answer_close="</response>"),
    _think("ernie45", padded=True, answer_open="<response>\n", answer_close="\n</response>"),
    _think("hunyuan_a13b", padded=True, answer_open="<answer>\n", answer_close="\n</answer>"),
    ReasoningFormat(name="minimax_m3", open="<mm:think>", close="</mm:think>", lone_close=True),
    ReasoningFormat(name="mistral", open="[THINK]", close="[/THINK]"),
    ReasoningFormat(name="gemma4", open="<|channel>thought\n", close="\n<channel|>"),
    ReasoningFormat(name="kimi", open="◁think▷", close="◁/think▷"),
    ReasoningFormat(name="plamo3", open="<|plamo:begin_think:plamo|>", close="<|plamo:end_think:plamo|>"),
    ReasoningFormat(name="seed_oss", open="<seed:think>", close="</seed:think>"),
    ReasoningFormat(
        name="apertus", aliases=("apertus2509",), open="<|inner_prefix|>", close="<|inner_suffix|>"
    ),
    _cohere("cohere_command3", "RESPONSE"),
    _cohere("cohere_command4", "TEXT"),
    replace(hunyuan("hy_v3", ":opensource"), aliases=("hunyuan",)),
    hunyuan("hy_v4", ":opensource"),
    ReasoningFormat(
        name="k2_horizon",
        open="<ifm|think>\n",
        close="</ifm|think>",
        other_opens=("<ifm|think_fast>", "<ifm|think_faster>"),
        other_closes=("</ifm|think_fast>", "</ifm|think_faster>"),
    ),
    ReasoningFormat(
        name="granite",
        open="Here is my thought process:",
        close="Here is my response:",
        other_opens=("Here's my thought process:",),
        other_closes=("Here's my response:",),
    ),
    ReasoningFormat(
        name="kimi_k3",
        open="<|open|>think<|sep|>",
        close="<|close|>think<|sep|>",
        other_closes=("<|open|>response<|sep|>",),
        answer_open="<|open|>response<|sep|>",
        answer_close="<|close|>response<|sep|>",
        ignored=(
            "<|open|>response<|sep|>",
            "<|close|>response<|sep|>",
            "<|close|>message<|sep|>",
            "<|end_of_msg|>",
        ),
    ),
    _harmony,
    replace(_harmony, name="beam", aliases=(), frames=_CHANNELS),
    ReasoningFormat(
        name="muse",
        aliases=("muse_glimmer", "musespark"),
        open=" to=self<|message|>",
        close="<|eom|><|start|>assistant",
        answer_open=" to=user<|message|>",
        frames=Frames(
            start="<|start|>",
            role="assistant",
            bodies=("<|message|>",),
            ends=("<|eom|>", "<|eot|>"),
            reasoning=("self",),
            content=("user", "commentary", "developer"),
            names_call=False,
        ),
    ),
    ReasoningFormat(
        name="inkling",
        open="<|content_thinking|>",
        close="<|end_message|><|message_model|>",
        answer_open="<|content_text|>",
        answer_close="<|end_message|>",
        frames=Frames(
            start="<|message_model|>",
            bodies=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
            ends=("<|end_message|>", "<|content_model_end_sampling|>"),
            reasoning=("<|content_thinking|>",),
            call_body="<|content_invoke_tool_json|>",
            names_call=False,
        ),
    ),
)
