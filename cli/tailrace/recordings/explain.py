"""Shows, token by token, what the jail and the guards held, why, and when it was released."""

from collections.abc import Iterator
from typing import Any

from tailrace.analytics.output import count
from tailrace.recordings.answers import quote
from tailrace.recordings.player import Player
from tailrace_pipeline.core.choice import StagedChoice
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.tokens import StepRow

TOKEN_COLUMN = 20
# Only this much of the end of the held text is shown, so that the output stays linear in size.
SHOWN_CHARACTERS = 60


def explain(player: Player) -> Iterator[str]:
    opened, request = player.recording.opened, player.recording.request
    parsing = opened.parsing
    yield (
        f"tool parser: {parsing.tool_parser or 'none'}; "
        f"reasoning parser: {parsing.reasoning_parser or 'none'}; "
        f"tools: {quote([tool.name for tool in parsing.tools])}; stop: {quote(parsing.stop)}"
    )
    if guarding := opened.guarding:
        yield f"guards: {quote(guarding.rules)}; hits in the input: {quote(guarding.input_hits)}"
    yield from (f"prompt: {quote(prompt)}" for prompt in (request.prompts if request else ()))
    yield f"{'ms':>9} {'choice':>6} {'id':>6} {'token':<{TOKEN_COLUMN}} effect"
    yield from filter(None, map(_describe_event, player.events))
    jailed_at: dict[int, float] = {}
    for entry in player.entries():
        for part in _token_by_token(entry):
            if player.stream:
                yield from _explain(player, part, jailed_at)


def _token_by_token(entry: dict[str, Any]) -> list[dict[str, Any]]:
    if entry["type"] != "step":
        return [entry]
    row = StepRow(*entry["rows"][0])
    return [
        {**entry, "rows": [[row.id, row.attempt, row.choice, position, [token]]]}
        for position, token in enumerate(row.tokens, row.position)
    ]


def _explain(player: Player, entry: dict[str, Any], jailed_at: dict[int, float]) -> Iterator[str]:
    stream, t = player.stream, entry["t"]
    assert stream is not None
    row = StepRow(*entry["rows"][0]) if entry["type"] == "step" else None
    choice = stream.choices[row.choice] if row and row.choice < len(stream.choices) else None
    had = len(choice.tokens) if choice else 0
    effects = list(filter(None, map(_describe_event, player.apply(entry))))
    for index in list(jailed_at):
        if stream.choices[index].held_since is None:
            effects.insert(0, f"jail lets go after {max(t - jailed_at.pop(index), 0):.1f} ms")
    if row and choice:
        if len(choice.tokens) == had:
            why = "a stale attempt" if row.attempt != stream.attempt else "a repeat, or out of turn"
            effects.append(f"ignored: {'the choice has finished' if choice.finished else why}")
        elif choice.held_since is not None:
            jailed_at.setdefault(choice.index, t)
            held, why = choice.machine.held(), choice.machine.why_holding()
            cut = "…" if len(held) > SHOWN_CHARACTERS else ""
            effects.append(f"jail holds {cut}{quote(held[-SHOWN_CHARACTERS:])}: {why}")
        if isinstance(choice, StagedChoice) and (waiting := choice.machine.chain.held) and not choice.is_over:
            effects.append(f"guards hold {count(waiting, 'character')}")
        token = quote(player.vocabulary.token_bytes(row.tokens[0]).decode(errors="backslashreplace"))
        what = f"{choice.index:>6} {row.tokens[0]:>6} {token:<{TOKEN_COLUMN}}"
    else:
        reason = f": {entry['reason']}" if "reason" in entry else ""
        if entry["type"] == "verdict":
            effects.insert(
                0, f"{quote(entry.get('rule'))} got {quote(entry.get('error') or entry.get('answer'))}"
            )
        what = f"{entry.get('choice', '')!s:>6} {'':>6} {'(' + entry['type'] + reason + ')':<{TOKEN_COLUMN}}"
    yield f"{t - stream.opened.t:9.1f} {what} {' | '.join(effects)}".rstrip()


def _describe_event(event: Event) -> str | None:
    _, kind, payload = event
    if kind in ("text", "reasoning", "arguments"):
        return f"{kind} {quote(payload)}"
    if kind == "call":
        return f"call {payload['name']}"
    if kind == "guard":
        return f"guard {quote(payload['rule'])}: {payload['action']}"
    if kind == "finish":
        return f"finish {payload['reason']}" + (
            "" if payload["stop"] is None else f" at {quote(payload['stop'])}"
        )
    return f"error {payload['code']}" if kind == "error" else None
