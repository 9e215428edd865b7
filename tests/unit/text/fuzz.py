"""A fuzz target for the text machines. It needs `pip install atheris`:

    python -m tests.unit.text.fuzz -runs=1000000 -max_len=24

Add what it finds to test_rules.py.
"""

import sys
from inspect import isfunction

from tailrace_pipeline.text import TextMachine, TokenMachine
from tailrace_runtime.formats import reasoning_formats, tool_formats
from tests.unit.text.support import as_tokens, fragments, parsing, run, write_calls

REASONING = [None, *(row.name for row in reasoning_formats())]


def check(data):
    """Five bytes choose formats, options and cuts. Each other is a marker, a fragment or a character."""
    if len(data) < 5:
        return
    tools = tool_formats()
    tool, reasoning, flags = tools[data[0] % len(tools)], REASONING[data[1] % len(REASONING)], data[2]
    pieces = fragments(tool.name, reasoning)
    text = "".join(pieces[byte % len(pieces)] if byte < 224 else chr(byte * 7 % 256) for byte in data[5:])
    if flags & 32:
        # Starting from inside a good call gets to the arguments sooner.
        call = write_calls(tool, [("note", {"count": 1, "place": {"grid": [2]}, "text": "a"})])
        cut = data[-1] % len(call)
        text = call[:cut] + text + (call[cut:] if flags & 64 else "")
    options = parsing(
        tool.name,
        reasoning,
        starts_in_reasoning=bool(flags & 1),
        parallel_tool_calls=not flags & 2,
        stop=["STOP", "\n\n"] if flags & 4 else [],
        include_stop_str_in_output=bool(flags & 8),
    )
    finish = "length" if flags & 16 else "stop"
    result = run(TextMachine(options), [text], finish)
    # Only two cuts for each input, since trying all would leave time for few inputs.
    first, second = sorted(len(text) * byte // 255 for byte in data[3:5])
    chunks = [chunk for chunk in (text[:first], text[first:second], text[second:]) if chunk]
    if flags & 128:
        vocabulary, ids = as_tokens(chunks)
        assert run(TokenMachine(vocabulary, options, ""), ids, finish) == result
    else:
        assert run(TextMachine(options), chunks, finish) == result
    if not (result["tool_calls"] or reasoning or options.stop or tool.reasoning):
        assert result["content"] == text


if __name__ == "__main__":
    import atheris

    for name, module in list(sys.modules.items()):
        if name.startswith("tailrace_pipeline.text."):
            owners = [module, *(item for item in vars(module).values() if isinstance(item, type))]
            for function in {item for owner in owners for item in vars(owner).values() if isfunction(item)}:
                if function.__module__ == name:
                    atheris.instrument_func(function)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
