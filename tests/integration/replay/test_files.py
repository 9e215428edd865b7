"""Replay with no broker, on the recordings of the real model that the project ships."""

import gzip
import json
import random
import stat
import tracemalloc

import pytest

from tailrace.analytics.output import replacing
from tailrace.recordings import player
from tests.harness import run
from tests.integration.replay.traffic import EXAMPLES

PLAIN, STOP, CALL = (EXAMPLES / f"{name}.jsonl" for name in ("plain-text", "stop-string", "tool-call"))
ALL = b"".join(file.read_bytes() for file in (PLAIN, STOP, CALL))


def answers(result):
    return [json.loads(line) for line in result.lines]


def edited(tmp_path, *streams):
    (file := tmp_path / "edited.jsonl").write_text("".join(json.dumps(stream) + "\n" for stream in streams))
    return file


def test_the_shipped_recordings_still_give_their_answers():
    """Never record these again: they show that the format's first version stays readable."""
    checked = run("replay", EXAMPLES, "--check", env={"TAILRACE_KAFKA": "not a broker"})
    assert (checked.returncode, checked.stdout, checked.stderr) == (
        0,
        "",
        "Checked 3 streams: none changed.\n",
    )


def test_answers_as_text_and_as_json(cli):
    assert cli("replay", CALL).lines[1:] == ['[call get_weather] {"city": "Lisbon"}', "[finish: tool_calls]"]
    (stopped,) = answers(cli("replay", STOP, "--json"))
    assert stopped["content"] == "One, two, three, four, five, six, "
    assert (stopped["finish_reason"], stopped["usage"]["completion_tokens"]) == ("stop", 15)
    assert len(run("replay", "-", "--json", input=ALL.decode()).stdout.splitlines()) == 3


def test_alternatives_show_as_a_diff(cli):
    checked = cli("replay", EXAMPLES, "--check", "--tool-call-parser", "none")
    assert checked.code == 1 and "3 streams: 1 changed" in checked.err
    assert checked.lines[0].startswith(f"--- {CALL}, line 1 ")
    assert any(line.startswith('-choice 0 call "get_weather"') for line in checked.lines)
    assert any(line.startswith('+choice 0 content: "<tool_call>') for line in checked.lines)
    assert answers(cli("replay", STOP, "--json", "--stop", "three"))[0]["content"] == "One, two, "
    unstopped = cli("replay", STOP, "--json", "--stop", "")
    assert "seven, eight" in unstopped.out and "ran out" in unstopped.err
    assert answers(unstopped)[0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("api", "last"),
    [
        ("chat", "[DONE]"),
        ("completions", "[DONE]"),
        ("responses", "response.completed"),
        ("messages", "_stop"),
    ],
)
def test_any_api_renders_any_stream(cli, api, last):
    events = cli("replay", PLAIN, "--api", api).out.split("\n\n")[:-1]
    assert last in events[-1] and any('" wheel"' in event for event in events)


def test_explain_shows_the_jail(cli):
    lines = cli("replay", STOP, "--explain").lines
    held = next(place for place, line in enumerate(lines) if 'jail holds "four,"' in line)
    assert "may begin a stop string" in lines[held]
    assert "jail lets go after" in lines[held + 1] and "four, five" in lines[held + 1]
    assert 'finish stop at "seven, eight"' in lines[-1]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + ALL.replace(b"\n", b"\r\n\r\n"),
        ALL.decode().encode("utf-16"),
        ALL.rstrip(),
        b"".join(gzip.compress(b"\xef\xbb\xbf" + line) for line in ALL.splitlines(keepends=True)),
    ],
    ids=["windows", "utf-16", "no last newline", "joined gzips"],
)
def test_files_as_people_save_them(cli, tmp_path, saved):
    (file := tmp_path / "saved").write_bytes(saved)
    assert cli("replay", file, "--check").err == "Checked 3 streams: none changed.\n"


@pytest.mark.parametrize(
    ("damaged", "message", "intact"),
    [
        (ALL[:-100], "line 3: the line is cut off", 2),
        (gzip.compress(ALL)[:-30], "line 3: the file is cut off", 2),
        (ALL.replace(b"\n", b"\n{oops\n", 1), "line 2: the line is cut off, or not JSON", 3),
        (ALL.replace(b"wheel", b"wh\xffel"), "line 1: the line is not UTF-8", 2),
        (ALL.replace(b'"v":1', b'"v":2', 1), "line 1: the stream has version 2", 2),
        (ALL.replace(b'"entries"', b'"entry"', 1), "line 1: Recording.entries: Field required", 2),
        (b'{"request_id": "x"}\n' + ALL, "line 1: the line is not a stream", 3),
        (b"\n", "holds no stream", 0),
    ],
    ids=["cut", "cut gzip", "not json", "not utf-8", "newer", "field", "other file", "empty"],
)
def test_damage_is_named_and_the_rest_plays(cli, tmp_path, damaged, message, intact):
    (file := tmp_path / "damaged.jsonl").write_bytes(damaged)
    result = cli("replay", file, "--json")
    assert (result.code, len(result.lines)) == (2, intact) and message in result.err


def test_no_damage_to_a_stream_harms_the_next(cli, tmp_path):
    rng, streams = random.Random(1), []
    for _ in range(400):
        streams.append(node := json.loads(rng.choice([STOP, CALL]).read_bytes()))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
                break
            node = node[key]
        node[key] = rng.choice([None, "x", -1, 7, 1e300, [], {}, [[]], True])
    file = edited(tmp_path, *streams, json.loads(PLAIN.read_bytes()))
    for flags in ([], ["--explain"], ["--sse"], ["--api", "responses"], ["--check", "--json"]):
        result = cli("replay", file, *flags)
        assert result.code == 2 and " mechanical" in result.out


def test_an_edited_vocabulary_serves_only_its_own_stream(cli, tmp_path):
    original, changed = (json.loads(PLAIN.read_bytes()) for _ in range(2))
    pieces = changed["vocabulary"]["pieces"]
    pieces.update({token: "\x1b[2J" for token, piece in pieces.items() if piece.endswith("wheel")})
    file = edited(tmp_path, changed, original | {"a_later_field": 1})
    assert [answer["changed"] for answer in answers(cli("replay", file, "--check", "--json"))] == [
        True,
        False,
    ]
    assert "A water\\u001b[2J is" in cli("replay", file).out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tool-call-parser", "hermez"], "The known ones are"),
        (["--speed", "2"], "--speed needs --kafka"),
        (["--explain", "--json"], "--explain goes with none"),
        (["--id", "chatcmpl-other"], "no file has this stream"),
        ([EXAMPLES / "missing.jsonl"], "No such file"),
    ],
)
def test_bad_options_are_named(cli, flags, cause):
    result = cli("replay", PLAIN, *flags)
    assert result.code == 2 and cause in result.err


def test_memory_does_not_grow_with_the_file(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(player, "BATCH_CHARACTERS", 100_000)
    line = json.dumps(json.loads(STOP.read_bytes()) | {"view": {"padding": "x" * 20_000}}) + "\n"
    monkeypatch.setattr(player.Vocabulary, "from_subset", once(player.Vocabulary.from_subset))
    (file := tmp_path / "long.jsonl").write_text(line * 400)
    cli("replay", STOP, "--check")
    tracemalloc.start()
    try:
        assert "400 streams: none changed" in cli("replay", file, "--check").err
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 4
    finally:
        tracemalloc.stop()


def once(load):
    """Loading a vocabulary is slow while allocations are traced."""
    loaded = []

    def load_once(subset):
        loaded[:] = loaded or [load(subset)]
        return loaded[0]

    return load_once


def test_an_output_file_is_replaced_whole_or_not_at_all(tmp_path):
    (file := tmp_path / "out").write_text("old")
    file.chmod(0o600)
    (link := tmp_path / "link").symlink_to(file)
    with pytest.raises(KeyboardInterrupt), replacing(link) as out:
        out.write(b"half")
        raise KeyboardInterrupt
    assert file.read_text() == "old" and sorted(tmp_path.iterdir()) == [link, file]
    with replacing(link) as out:
        out.write(b"new")
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode), link.is_symlink()) == ("new", 0o600, True)
