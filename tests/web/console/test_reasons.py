"""The page works out why the jail goes on holding text. The pipeline's own machine is the judge of that."""

import random
import re
from importlib.resources import files

import pytest

from tailrace_pipeline.text import TokenMachine
from tailrace_runtime.formats import tool_format
from tests.text.support import as_tokens, parsing, random_calls, write_calls

DRAW = """
return arguments[0].map(({ opened, tokens, events }) => {
  const choice = new ChoiceView(0, opened);
  tokens.forEach((text, t) => choice.addToken(t, 0, text));
  events.forEach(([kind, payload], place) => choice.addEvent(kind, payload, place));
  choice.paint(tokens.length);
  return [...choice.jail.children].map((row) => row.lastChild.textContent);
});
"""
STOP, MARKER = "may begin a stop string", "may begin a marker or a call"


class Turn:
    """Its events, and the reasons that the machine has after each token."""

    def __init__(self, tokens, tool_parser="hermes", reasoning_parser="qwen3", **fields):
        options = parsing(tool_parser, reasoning_parser, **fields)
        vocabulary, ids = as_tokens(tokens)
        machine, self.reasons, events = TokenMachine(vocabulary, options, ""), [], []
        for position, token in enumerate(ids, 1):
            out = machine.feed(token)
            events += [("text", out)] if isinstance(out, str) else out
            if machine.done:
                break
            why = machine.held()[1]
            if bool(why) != bool(self.reasons and self.reasons[-1]):
                events.append(("jail", {"why": why or None, "position": position}))
            self.reasons.append(why)
        events += machine.finish("stop")
        events.append(("finish", {"reason": "stop", "stop": machine.stop_match, "tokens": position}))
        opened = {"t": 0, "choices": 1, "view": {}, "parsing": options.model_dump(exclude={"tools"})}
        opened["call_close"] = tool_format(tool_parser).call_close.strip()
        self.drawn = {"opened": opened, "tokens": tokens, "events": events}


@pytest.fixture
def spans(browser):
    """For each turn: the first token, the number of tokens and the reason of every span that is listed."""
    folder = files("tailrace_gateway.web.console") / "page"
    source = "\n".join((folder / name).read_text() for name in ("common.js", "reasons.js", "choice.js"))
    browser.get("about:blank")

    def draw(turns):
        drawn = browser.execute_script(source + DRAW, [turn.drawn for turn in turns])
        rows = [[re.fullmatch(r"(\d+) tokens? from (\d+): (.*)", row) for row in turn] for turn in drawn]
        return [[(int(row[2]), int(row[1]), row[3]) for row in turn] for turn in rows]

    return draw


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        (
            'Go| on|\n|<tool_call>|\n|{"name": "ping", "arguments": {|}}',
            " on\n\n",
            [(1, 2, STOP), (3, 2, MARKER)],
        ),
        ("Go| <|t|x| EN|D!", "x END?", [(1, 2, MARKER), (3, 2, STOP)]),
        ("Go| <|t|x| EN|D!", "x END", [(1, 2, MARKER), (3, 2, STOP)]),
        ("Go| E|N|D| on", "END!", [(1, 3, STOP)]),
    ],
    ids=["stop then call", "marker then stop", "marker then a stop that matches", "one reason"],
)
def test_a_span_for_each_reason(spans, text, stop, expected):
    assert spans([Turn(text.split("|"), stop=[stop])]) == [expected]


def test_a_stop_string_and_then_a_call(page, keyed):
    page.open(keyed.gateways[1].url).find("#example").click()
    page.send(prompt="Weather?", stop="up.\\n\\n")
    page.wait("#state", "completed")
    listed = list(zip(page.texts(".spans code"), page.texts(".spans span"), strict=True))
    place = [text for text, _ in listed].index("·up.↵")
    (_, first), (call, second) = listed[place : place + 2]
    assert first.endswith(STOP) and second.endswith(MARKER) and call.startswith("<tool_call>")


def test_the_machine_has_the_reasons_that_are_shown(spans):
    rng, turns = random.Random(1), []
    for parser in ("hermes", "mistral", "llama3_json", "qwen3_coder", "pythonic") * 20:
        calls = write_calls(tool_format(parser), random_calls(rng, 2, ["a b", "EN", "\n", "<"]))
        words = ["Hm", " ", "\n", "\n\n", "<", "</th", "<tool", " EN", "END", "[", "."]
        thought, said = ("".join(rng.choices(words, k=6)) for _ in range(2))
        tokens = re.findall(r"(?s)\w{1,4}|.", f"<think>{thought}</think>{said}{calls}")
        turns.append(Turn(tokens, parser, stop=rng.sample(["END!", "\n\n\n\nQ", "<end>", ". <"], 2)))
    judged = [
        (set(why.split("; ")), set(reasons.split("; ")))
        for turn, listed in zip(turns, spans(turns), strict=True)
        for first, count, why in listed
        for reasons in turn.reasons[first : first + count]
        if reasons
    ]
    # Text alone cannot always tell one kind of marker from another.
    wrong = sum(shown.isdisjoint(true) for shown, true in judged)
    assert len(judged) > 5000 and wrong / len(judged) < 0.02
    assert all(STOP in shown for shown, true in judged if true == {STOP})
