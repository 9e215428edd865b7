"""Reading a guards file."""

import pytest

from tailrace_runtime.errors import UserError
from tests.unit.guards.support import rules_of

URL = 'moderation_url = "http://127.0.0.1:1/v1/moderations"'


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("pattern = '(a'", "missing )"),
        (r"pattern = '(a)\1'", "invalid escape"),
        ("pattern = 'a(?=b)'", "invalid perl operator"),
        (r"pattern = '\d*'", "matches the empty text"),
        ("pattern = 'a(|b)*'", "prefers to match nothing"),
        (f"pattern = '{'(' * 60}a{')' * 60}'", "nested"),
        ('detect = "cards"', "detect: Input should be 'card'"),
        ('detect = "card"\npattern = "a"', "exactly one of"),
        ('action = "block"', "exactly one of"),
        ('detect = "card"\naction = "drop"', "action: Input should be 'redact'"),
        ('detect = "card"\nteam = ["a"]', "team: Extra inputs"),
        ('detect = "card"\nteams = []', "teams: "),
        ('words = ["a", " "]', "words: "),
        ('detect = "loop"\non = ["input"]', "on: Input should be 'output'"),
        ('detect = "loop"\nmin_count = 1', "min_count must be at least 2"),
        ('gitleaks = "absent.toml"', "No such file"),
        ('gitleaks = "bad.toml"', "broken: missing ]"),
        ('gitleaks = "extending.toml"', "[extend]"),
        ('moderation_url = "http://me:secret@127.0.0.1/"', "api_key_env"),
        (f"{URL}\nthreshold = 2", "threshold: "),
        ('stage = "absent"', "'absent' is not installed"),
    ],
)
def test_a_bad_rule_is_refused_with_its_name_and_the_cause(table, cause):
    others = {"bad": "[[rules]]\nid = 'broken'\nregex = '[a'", "extending": "[extend]\nuseDefault = true"}
    with pytest.raises(UserError) as refusal:
        rules_of(f'[good]\ndetect = "ip"\n[mine]\n{table}', **others)
    assert "The rule 'mine'" in str(refusal.value) and cause in str(refusal.value)


def test_files_as_people_save_them():
    clean = '[a]\ndetect = "card"\naction = "block"\non = ["input"]\n[b]\nwords = ["é"]\n'
    loose = '\n\n[a]\ndetect = "Card"\naction = "BLOCK"\non = "Input"\n\n[b]\nwords = "é"'.replace(
        "\n", "\r\n"
    )
    hashes = {rules_of(text).hash for text in (clean, loose.encode("utf-8-sig"), loose.encode("utf-16"))}
    assert len(hashes) == 1


def test_rules_apply_by_side_team_and_model():
    rules = rules_of(
        '[a]\ndetect = "ip"\nteams = ["x"]\n[b]\ndetect = "ip"\nmodels = ["m"]\non = ["input", "output"]'
    )
    cases = [("output", "x", "m"), ("output", "y", "n"), ("output", None, "m"), ("input", "x", None)]
    assert ["".join(rule.name for rule in rules.applying(*case)) for case in cases] == ["ab", "", "b", "b"]
