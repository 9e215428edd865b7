"""Drivers and generators shared by the tests of the text machines and by the fuzzer."""

import json
from functools import cache

from tailrace_pipeline.text import TextMachine, TokenMachine, Vocabulary, fold
from tailrace_runtime.formats import (
    CALL_ID,
    INDEX,
    NAME,
    Envelope,
    Json,
    Nested,
    Tagged,
    markers_of,
    reasoning_in_force,
    slips_of,
    tool_format,
)
from tailrace_schemas.records.job import Parsing, Tool

INTEGERS = {"type": "array", "items": {"type": "integer"}}
PLACE = {"type": "object", "properties": {"label": {"type": "string"}, "grid": INTEGERS}}
PROPERTIES = {
    "text": {"type": "string"},
    "port": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "rows": {"type": "array", "items": INTEGERS},
    "place": PLACE,
    "places": {"type": "array", "items": PLACE},
    "cursor": {"type": ["string", "null"]},
}
TOOLS = [
    Tool(name="note", parameters={"type": "object", "properties": PROPERTIES}),
    Tool(name="shelf-look_up", parameters={"type": "object", "properties": PROPERTIES}),
    Tool(name="ping"),
]
HARD_STRINGS = [
    *(
        "",
        " ",
        "\n",
        "  indented\n",
        "\ttab",
        "null",
        "true",
        "17",
        "007",
        '{"k": 1}',
        "[1, 2",
        "}}",
        ")]",
        ";",
    ),
    *('"', "'", "\\", "\\n", '\\"', "&amp;", "a < b & c", "é水🧭", "\u2028", "\x00", "```", "key=value, x:y"),
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call> ",
        "</parameter> x",
        "</arg_value> x",
        "[TOOL_CALLS]",
    ),
]


def parsing(tool_parser=None, reasoning_parser=None, **fields):
    return Parsing(tool_parser=tool_parser, reasoning_parser=reasoning_parser, **{"tools": TOOLS, **fields})


def run(machine, items, finish="stop", pieces=None):
    """The folded result, and everything else that must not depend on chunking."""
    pieces = [] if pieces is None else pieces
    for item in items:
        out = machine.feed(item)
        if isinstance(out, str):
            assert out and not machine.holding and not machine.done
            out = [("text", out)]
        assert machine.holding == bool(machine.held()) == bool(machine.why_holding())
        pieces += out
        if machine.done:
            finish = "stop"
            break
    pieces += machine.finish(finish)
    assert all(payload for _, payload in pieces)
    json.dumps(pieces, ensure_ascii=False).encode()
    result = fold(pieces, machine.finish_reason)
    assert machine.tool_calls == len(result["tool_calls"])
    ids = [payload["id"] for kind, payload in pieces if kind == "call"]
    return {**result, "ids": ids, "malformed": machine.malformed_calls, "stop": machine.stop_match}


def as_tokens(chunks):
    """A vocabulary with one token for each distinct chunk, and the chunks' ids."""
    ids = {chunk: number for number, chunk in enumerate(dict.fromkeys(chunks))}
    pieces = {str(number): chunk for chunk, number in ids.items()}
    decoder = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "never"}
    vocabulary = Vocabulary.from_subset(
        {"v": 1, "pieces": pieces, "special": [], "eos": [], "decoder": decoder}
    )
    return vocabulary, [ids[chunk] for chunk in chunks]


def parse(options, text, finish="stop", splits=None):
    """Parses the text whole, by characters, as tokens, and split in two at each place. All must agree."""
    whole = run(TextMachine(options), [text], finish)
    for cut in range(1, len(text)) if splits is None else splits:
        assert run(TextMachine(options), [text[:cut], text[cut:]], finish) == whole, cut
    assert run(TextMachine(options), text, finish) == whole
    for size in (1, 4):
        vocabulary, ids = as_tokens([text[at : at + size] for at in range(0, len(text), size)])
        # Recovery feeds the same tokens to a machine whose vocabulary has met fewer, or more, of them.
        cold, warm = [], []
        for pieces in (cold, warm):
            assert run(TokenMachine(vocabulary, options, ""), ids, finish, pieces) == whole, size
        assert cold == warm
    return whole


def calls_of(result):
    return [(call["name"], json.loads(call["arguments"])) for call in result["tool_calls"]]


def random_calls(rng, most=3, strings=HARD_STRINGS):
    def text():
        return "".join(rng.choices(strings, k=rng.randint(1, 3)))

    def integers():
        return [rng.choice([0, -7, 2**53 + 1, -(10**30)]) for _ in range(rng.randint(0, 3))]

    def place():
        return {"grid": integers(), "label": text()}

    makers = {
        "text": text,
        "port": text,
        "count": lambda: rng.choice([0, -1, 2**64 + 1, 10**40]),
        "ratio": lambda: rng.choice([0.1, -2.5e-07, 1e300, 3]),
        "flag": lambda: rng.random() < 0.5,
        "rows": lambda: [integers() for _ in range(rng.randint(0, 3))],
        "place": lambda: rng.choice([place(), {}]),
        "places": lambda: [place() for _ in range(rng.randint(0, 2))],
    }
    return [
        (
            rng.choice(TOOLS[:2]).name,
            {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(0, 4))},
        )
        for _ in range(rng.randint(1, most))
    ]


def write_calls(row, calls):
    """Calls as the row says that the model writes them."""
    written = []
    for index, (name, arguments) in enumerate(calls, row.first_index):
        closer = row.name_close.replace(INDEX, str(index)).replace(CALL_ID, "a1B2c3D4e")
        if isinstance(row.arguments, Envelope):
            body = _envelope(row.arguments, index, name, arguments)
        else:
            body = row.name_prefix + name + row.name_suffix + closer + _arguments(row.arguments, arguments)
        call = row.call_open + body + row.call_close
        if row.frame_open:
            call = (
                row.frame_open.replace(NAME, name)
                + row.section_open
                + call
                + row.section_close
                + row.frame_close
            )
        written.append(call)
    if row.frame_open:
        return row.frame_separator.join(written) + row.end_of_turn
    return row.section_open + row.separator.join(written) + row.section_close + row.end_of_turn


def _envelope(syntax, index, name, arguments):
    members = (
        {syntax.name_key: name, syntax.arguments_key: arguments} if syntax.name_key else {name: arguments}
    )
    return json.dumps({syntax.index_key: str(index), **members} if syntax.index_key else members)


def _arguments(syntax, arguments):
    if isinstance(syntax, Json):
        return json.dumps(arguments, ensure_ascii=False)
    if isinstance(syntax, Nested):
        return _nested(syntax, arguments)
    if isinstance(syntax, Tagged):
        return "".join(_tagged(syntax, key, value) for key, value in arguments.items())
    members = (key + syntax.assign + _literal(syntax, value) for key, value in arguments.items())
    return syntax.open + syntax.comma.join(members) + syntax.close


def _tagged(tags, key, value):
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    key_close = dict(tags.typed_key_close).get(kinds[type(value)], tags.key_close)
    text = value if isinstance(value, str) else json.dumps(value)
    return tags.key_open + key + key_close + tags.padding + text + tags.padding + tags.value_close + tags.gap


def _nested(tags, value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    children = value.items() if isinstance(value, dict) else [(tags.item, item) for item in value]
    return "".join(
        f"{tags.prefix}<{key}>{_nested(tags, child)}{tags.prefix}</{key}>" for key, child in children
    )


def _literal(syntax, value):
    if syntax.quote is None:
        return repr(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(syntax, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_literal(syntax, item) for item in value) + "]"
    return syntax.quote + value + syntax.quote if isinstance(value, str) else json.dumps(value)


@cache
def fragments(tool_parser, reasoning_parser):
    """What text that is nearly right is made of."""
    found = [
        *"{}[]()\"',:;=\\\n <>",
        "note",
        "ping",
        "text",
        "count",
        "place",
        "rows",
        "cursor",
        "null",
        "12",
        "é",
    ]
    found += [
        '"name"',
        '"arguments"',
        '"note"',
        '{"name": "note", "arguments": ',
        "\\u00",
        "\\N{",
        " to=",
        "final",
    ]
    found += ["STOP", "ST", "analysis", "\n\n", "<![CDATA[", "]]>", "\\ud800", "'''", "item"]
    row = tool_format(tool_parser)
    for spelling in (row, *row.variants, *slips_of(row)):
        for value in (*vars(spelling).values(), *vars(spelling.arguments).values()):
            if isinstance(value, str) and value:
                found += [value, *markers_of(value)]
    if reasoning := reasoning_in_force(reasoning_parser, tool_parser):
        found += [*reasoning.openers, *reasoning.closers, reasoning.answer_open, reasoning.answer_close]
        if frames := reasoning.frames:
            found += [frames.start, *frames.fields, *frames.bodies, *frames.ends]
    return sorted(set(found) - {""})
