"""What each kind of rule hides, and what it leaves alone."""

import json
import random
import string
import tomllib

import pytest
import re2

from tailrace_runtime.guards.detectors import entropy
from tests.unit.guards.support import CARD, DETECTORS, answer, chain_of, redacted, rules_of


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


KEY = "\n".join(
    ["-----BEGIN RSA PRIVATE" + " KEY-----", *[noise(64)] * 70, "Ab==", "-----END RSA PRIVATE KEY-----"]
)
HIDDEN = {
    "card": [
        *(
            CARD,
            CARD.replace(" ", ""),
            CARD.replace(" ", "-"),
            CARD.replace(" ", "\u202f"),
            "3782 822463 10005",
        ),
        *(
            "5018" + "00000009",
            "2223003122003222",
            "".join(chr(0xFF10 + int(one)) for one in CARD[::1] if one != " "),
        ),
    ],
    "email": ["ann@example.com", "o'brien+x@mail.example.co.uk", "zoë@bücher.example", "иван@пример.рф"],
    "iban": ["GB82WEST12345698765432", "de89 3704 0044 0532 0130 00", "BE68 5390 0754 7034"],
    "ssn": ["078-05-1120", "078 05 1120", "078\u201105\u20111120"],
    "ip": ["192.0.2.17", "2001:db8::8a2e:370:7334", "fe80::1", "2001:0db8:85a3:0000:0000:8a2e:0370:7334"],
    "secret": [
        *("AKIA" + noise(16, string.ascii_uppercase), "ghp_" + noise(36), "sk-proj-" + noise(60), KEY),
        f"eyJ{noise(20)}.eyJ{noise(30)}.{noise(43)}",
    ],
}
KEPT = [
    *(CARD[:-1] + "2", "0." + CARD.replace(" ", ""), "a9f" + CARD.replace(" ", "") + "bc", "1798780149511"),
    *("+447700677662", "GB82WEST12345698765431", "000-12-3456", "2270-66-1551", "123-45-67890", "1.2.3.4.5"),
    *(
        "999.1.1.1",
        "std::cout",
        "a[1::2]",
        "11:34:35",
        "00:1a:2b:3c:4d:5e",
        "@decorator",
        "me@localhost",
        "v1.2.3.4",
    ),
    *(
        "password = get_password()",
        "token = self._next_token",
        "https://user:${PASSWORD}@host/",
        "task-" + "a" * 40,
    ),
    "-----BEGIN PRIVATE" + " KEY----- begins such a file.",
]


@pytest.fixture(scope="module")
def detectors():
    return rules_of(DETECTORS)


@pytest.mark.parametrize(
    ("name", "value"), [(name, one) for name in HIDDEN for one in HIDDEN[name]], ids=lambda one: one[:8]
)
def test_a_detector_hides_it_in_any_sentence(detectors, name, value):
    for sentence in ("{0}", "It is {0}.", "**{0}**, or ({0}) and", "号码是{0}。", "'{0}' {0}\n"):
        assert redacted(detectors, sentence.format(value)) == sentence.format(f"[{name}]")


@pytest.mark.parametrize("text", KEPT)
def test_a_detector_leaves_it_alone(detectors, text):
    assert redacted(detectors, f"See {text} here.") == f"See {text} here."


@pytest.mark.parametrize(
    "sentence",
    ['"api_key": "{}"', "DB_PASSWORD={}\n", "Authorization: Bearer {}", "redis://me:{}@cache:6379"],
)
def test_a_secret_is_known_by_its_context(detectors, sentence):
    assert redacted(detectors, sentence.format(noise(24))) == sentence.format("[secret]")


def test_a_card_between_other_numbers(detectors):
    assert redacted(detectors, f"2024 {CARD} 12/29 123") == "2024 [card] 12/29 123"


def test_presidios_labelled_texts(detectors, shared):
    lines = [json.loads(line) for line in (shared / "guards/presidio.jsonl").read_text().splitlines()]
    hidden, changed = [], []
    for line in lines:
        text, got = line["text"], answer(detectors, [("text", line["text"])])["content"]
        expected = text
        for kind, start, end in sorted(line["spans"], key=lambda span: -span[1]):
            expected = f"{expected[:start]}[{kind}]{expected[end:]}"
        hidden += [got == expected] * len(line["spans"])
        changed += [] if line["spans"] else [got != text]
    assert sum(hidden) >= 0.99 * len(hidden) > 100 and sum(changed) < 0.01 * len(changed)


def test_words_are_whole_and_in_any_letter_case():
    rules = rules_of(
        '[w]\nwords = ["heron", "new york", "york city", "кот", "café", "水", "c++"]\nreplacement = "*"'
    )
    text = "Heron herons HERON,heron; New\nYork City; Кот скот который; cafés Café; 喝水了 C++."
    assert redacted(rules, text) == "* herons *,*; *; * скот который; cafés *; 喝*了 *."


def test_a_flag_counts_and_holds_nothing():
    chain = chain_of(rules_of('[f]\ndetect = "card"\naction = "flag"'))
    assert all(chain.feed([("text", character)]) == [("text", character)] for character in CARD)
    chain.finish("stop")
    assert chain.hits == {"f": 1}


def test_only_what_may_become_a_match_is_held():
    chain = chain_of(rules_of("[p]\npattern = '(?i)project\\s+heron'"))
    tokens = ["The", " pro", "blem", " with", " Project", " X"]
    assert [chain.feed_content(token) or "" for token in tokens] == [
        "The",
        " ",
        "problem",
        " with",
        " ",
        "Project X",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"n": 4111111111111111, "m": 1}', '{"n": "[card]", "m": 1}'),
        ('{"n": -4111111111111111.5}', '{"n": "-[card].5"}'),
        (r'{"n": "\u00e9 \u0034111 1111\u00201111 1111\n"}', r'{"n": "\u00e9 [card]\n"}'),
        ('{"a": "id=1", "b": "2"}', r'{"a": "\"\\", "b": "2"}'),
        ('{"password": "hunter2hunter"}', '{"password": "[secret]"}'),
        ('{"ann@example.com": true}', '{"[email]": true}'),
    ],
)
def test_arguments(arguments, expected):
    rules = rules_of(DETECTORS + "[greedy]\npattern = 'id=.*'\nreplacement = '\"\\'")
    call = ("call", {"index": 0, "id": "functions.id=7:0", "name": "id=7"})
    got = answer(rules, [call, *(("arguments", character) for character in arguments)])
    assert got["tool_calls"] == [{"name": '"\\', "arguments": expected}]


GITLEAKS = r"""
[[rules]]
id = "by-keyword"
regex = '\b([a-f0-9]{16})\b'
keywords = ["Acme"]
entropy = 2.5
[[rules]]
id = "second-group"
regex = '(login|token)=(\w{8})'
secretGroup = 2
[[rules]]
id = "only-a-path"
path = '\.p12$'
"""


def test_a_gitleaks_rule_needs_its_keyword_and_entropy():
    rules, value = rules_of('[g]\ngitleaks = "leaks.toml"', leaks=GITLEAKS), "0123456789abcdef"
    assert redacted(rules, f"ACME has {value}. login=abcdefgh") == "ACME has [g]. login=[g]"
    for text in (value, f"acme {'ab' * 8}", f"acme {'. ' * 200}{value}", f"{value} acme"):
        assert redacted(rules, text) == text


def test_gitleaks_own_rules_equal_re2_with_their_unchanged_patterns(shared):
    file = shared / "guards/gitleaks.toml"
    rules, published = rules_of(f"[g]\ngitleaks = '{file}'"), tomllib.loads(file.read_text())["rules"]
    rng, found = random.Random(1), 0
    patterns = [(re2.compile(rule["regex"]), rule) for rule in published]
    for rule in published:
        values = (
            noise(rng.choice([16, 20, 24, 32, 36, 40, 64]), alphabet)
            for alphabet in ("abcdef0123456789", string.ascii_letters)
        )
        text = f"my_{rule['keywords'][0]}_x = '{next(values)}'\né {rule['keywords'][-1]}{next(values)} end"
        hidden = set()
        for pattern, other in patterns:
            for match in pattern.finditer(text):
                groups = (number for number in range(1, pattern.groups + 1) if match[number])
                group = other.get("secretGroup") or next(groups, 0)
                has_keyword = any(keyword in text[: match.end()].lower() for keyword in other["keywords"])
                if has_keyword and entropy(match[group]) > other.get("entropy", -1):
                    hidden.update(range(*match.span(group)))
        found += bool(hidden)
        shown = "".join(character for place, character in enumerate(text) if place not in hidden)
        assert redacted(rules, text).replace("[g]", "") == shown, rule["id"]
    assert found >= 25
