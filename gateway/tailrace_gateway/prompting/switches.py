"""Maps a request's hints about reasoning onto the variables that its template has."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.conversation import Conversation
from tailrace_gateway.prompting.template import RESERVED, ChatTemplate

# Each variable has one value for thinking off and one for on. None leaves the template's default.
_ON_OFF: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, None),
}
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")
_OFF_LEVELS = ("none", "no_think")


class Switches:
    def __init__(self, template: ChatTemplate, probe: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        """Detect the switches. `probe` holds the variables of a conversation that the template can render.

        `defaults` are the operator's values. A request's hints and its own variables both override them.
        """
        self._defaults = {name: value for name, value in defaults.items() if name not in RESERVED}

        def render(**switch: Any) -> str | None:
            with suppress(ApiError):
                return template.render(**probe, add_generation_prompt=True, **switch)
            return None

        self._on_off = {name: values for name, values in _ON_OFF.items() if name in template.variables}
        self._verbosity = "verbosity" in template.variables
        self._effort = next((name for name in _EFFORT_VARIABLES if name in template.variables), None)
        self._levels: list[str] = []
        self._off_level: str | None = None
        self._off_by_default = False
        if self._effort:
            known = (
                level for level in _LEVELS + _OFF_LEVELS if level in _USUAL_LEVELS or template.names(level)
            )
            accepted = {level: text for level in known if (text := render(**{self._effort: level}))}
            self._levels = [level for level in _LEVELS if level in accepted]
            self._off_level = next((level for level in _OFF_LEVELS if level in accepted), None)
            self._off_by_default = self._off_level is not None and accepted[self._off_level] == render()
        # Some templates look for a word in the messages instead.
        self._off_word = "/no_think" if not self._on_off and template.names("/no_think") else None

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        explicit = conversation.template_kwargs
        thinking = _thinking(conversation)
        variables = dict(self._defaults)
        is_explicit = bool(explicit.keys() & self._on_off.keys())
        if is_explicit or thinking is not None:
            variables = {name: value for name, value in variables.items() if name not in self._on_off}
        # A template may have two names for one switch. If the request sets either, hints must set neither.
        if thinking is not None and not is_explicit:
            for name, (off, on) in self._on_off.items():
                value = on if thinking else off
                if value is not None:
                    variables[name] = value
        if self._effort and (level := self._level(thinking, conversation.reasoning_effort)):
            variables[self._effort] = level
        if self._verbosity and conversation.verbosity:
            variables["verbosity"] = conversation.verbosity
        return variables | explicit

    def instruction(self, conversation: Conversation) -> str | None:
        """Return any text to add to the system prompt."""
        return self._off_word if _thinking(conversation) is False else None

    def _level(self, thinking: bool | None, wanted: str | None) -> str | None:
        if thinking is False:
            if self._on_off or self._off_level:
                return self._off_level
            wanted = _LEVELS[0]
        elif thinking and wanted not in _LEVELS and self._off_by_default:
            wanted = "medium"
        if wanted not in _LEVELS:
            return None
        rank = _LEVELS.index(wanted)
        # Pick the nearest supported level, and the higher one in a tie.
        return min(reversed(self._levels), key=lambda level: abs(_LEVELS.index(level) - rank), default=None)


def _thinking(conversation: Conversation) -> bool | None:
    if conversation.thinking is None and conversation.reasoning_effort:
        return conversation.reasoning_effort != "none"
    return conversation.thinking
