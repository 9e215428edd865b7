"""The built-in detectors, and word lists. RE2 cannot look around a match, so checks do that."""

import ipaddress
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache

import re2

from tailrace_runtime.matching.pattern import Pattern

_DIGIT = r"\p{Nd}"
# Models also write non-breaking spaces and hyphens.
_GAP = r"[\p{Zs}\p{Pd}]"
# These are the characters of words in scripts that have spaces. Other scripts do not show where a word ends.
_LETTERS = r"\p{Latin}\p{Greek}\p{Cyrillic}\p{Armenian}\p{Hebrew}\p{Arabic}\pM0-9"
_is_in_word = re2.compile(f"[{_LETTERS}_]").fullmatch

_ISSUED = re.compile(r"[2-6]\d{12,18}|(5[06-9]|6\d|06)\d{10}|1800\d{11}")
# Digits after one of these belong to a fraction or to a hash.
_BEFORE_OTHER_NUMBERS = re.compile(r"(\d\.?|\d[a-fA-F]+|\b[a-fA-F]{1,8})\Z")
_CARD_GROUPS = [(4, 4, 4), (4, 4, 4, 1), (4, 4, 5), (4, 4, 4, 2), (4, 4, 4, 3), (4, 4, 4, 4), (4, 4, 4, 4, 3)]
_CARD_GROUPS += [(4, 6, 4), (4, 6, 5), (4, 3, 3, 3)]
_IBAN_COUNTRIES_BY_LENGTH = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_TOKENS = (
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b",  # AWS
    r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{40,}",
    r"gl(?:pat|dt|rt)-[\w-]{20,}",  # GitLab
    r"sk-(?:(?:proj|svcacct|admin|ant|or)-[\w-]{20,}|[A-Za-z0-9]{32,})",  # OpenAI and Anthropic
    r"(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{16,}",  # Stripe
    r"x(?:ox[abeprs]|app)-[0-9][A-Za-z0-9-]{10,}",  # Slack
    r"AIza[\w-]{35}|ya29\.[\w.-]{30,}",  # Google
    r"hf_[A-Za-z0-9]{30,}",
    r"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
    r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]*",  # JSON Web Tokens
)
# A key's body is base 64, perhaps indented or with escaped line breaks. It is hidden even without its end.
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:\s*[A-Z][\w-]*: [^\n]*\n)*"
    r"(?:(?:\s|\\[nr])*[A-Za-z0-9+/=]{16,})+"
    r"(?:(?:\s|\\[nr]|[A-Za-z0-9+/=]){0,100}-----END [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----)?"
)
_ASSIGNED = (
    r"""(?i)(?:passw(?:or)?d|secret|token|(?:api|access|secret|private)[_ -]?key)"""
    r"""["']?[ \t]{0,3}[:=][ \t]{0,3}"""
    r"""(?:"([^\s"]{8,200})"|'([^\s']{8,200})'|([\w+/=~-]{12,200})(?:[\s,;&`"']|\.?$|\.\s))"""
)
_BEARER = r"(?i)\b(?:bearer|authorization: basic) ([\w.+/=~-]{19,}[\w=])"
_IN_URL = r"://[^\s:/@]{0,64}:([^\s/@]{3,128})@"
_PLACEHOLDER = re.compile(r"(?i)[$<{%*].*|pass(word)?|secret")


def entropy(text: str) -> float:
    """Return the Shannon entropy of a text's characters, in bits."""
    return -sum(count / len(text) * math.log2(count / len(text)) for count in Counter(text).values())


def _digits(text: str) -> str:
    return "".join(str(int(character)) for character in text if character.isdecimal())


def _is_card(before: str, text: str, after: str) -> bool:
    if not _ISSUED.fullmatch(digits := _digits(text)) or after.isalnum():
        return False
    if before[-1:].isdecimal() or (text.isdecimal() and _BEFORE_OTHER_NUMBERS.search(before[-9:])):
        return False
    # This is Luhn's check.
    doubled = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(digits)))
    return sum(sum(divmod(number, 10)) for number in doubled) % 10 == 0


def _cards() -> list[Pattern]:
    grouped = [_GAP.join(f"{_DIGIT}{{{size}}}" for size in sizes) for sizes in _CARD_GROUPS]
    sources = [
        rf"({_DIGIT}{{12,40}})[a-fA-F]?",
        *(rf"({groups})(?:\P{{Nd}}|$)" for groups in grouped),
        rf"({_DIGIT}{{4}}(?:\.{_DIGIT}{{4}}){{3}})",
        # A year before a number would otherwise be taken for its first group.
        rf"\b[12]\d{{3}} ({_DIGIT}{{4}}(?:{_GAP}{_DIGIT}{{4}}){{3}})(?:\P{{Nd}}|$)",
    ]
    return [Pattern(source, 1, _is_card) for source in sources]


def _is_iban(before: str, text: str, after: str) -> bool:
    code = "".join(filter(str.isalnum, text))
    return code.isascii() and int("".join(str(int(one, 36)) for one in code[4:] + code[:4])) % 97 == 1


def _ibans() -> list[Pattern]:
    shapes = (
        rf"(?:{'|'.join(countries.split())})\d\d(?:{_GAP}?[A-Z0-9]){{{length - 4}}}"
        for length, countries in _IBAN_COUNTRIES_BY_LENGTH.items()
    )
    return [Pattern(rf"(?i)\b(?:{'|'.join(shapes)})\b", 0, _is_iban)]


def _is_ssn(before: str, text: str, after: str) -> bool:
    is_issued = re.fullmatch(r"(?!000|666|9)\d{3}(?!00)\d\d(?!0000)\d{4}", _digits(text))
    return bool(is_issued) and text[3] == text[6] and not after and not re.search(r"\d-?\Z", before[-2:])


def _ssns() -> list[Pattern]:
    source = rf"({_DIGIT}{{3}}{_GAP}{_DIGIT}{{2}}{_GAP}{_DIGIT}{{4}})(?:-?{_DIGIT})?"
    return [Pattern(source, 1, _is_ssn)]


def _emails() -> list[Pattern]:
    label = rf"[{_LETTERS}][{_LETTERS}-]{{0,62}}"
    last_label = r"(?:xn--[a-z0-9-]{1,59}|[\p{Latin}\p{Greek}\p{Cyrillic}]{2,24})"
    return [Pattern(rf"[{_LETTERS}_][{_LETTERS}_.%+'-]{{0,63}}@(?:{label}\.){{1,8}}{last_label}")]


def _is_address(before: str, text: str, after: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if address.version == 4:
        return not (after or re.search(r"(\d\.?|\b[vV])\Z", before[-2:]))
    # `a[1::2]` and `Face::add` are valid addresses too.
    groups = list(filter(None, text.split(":")))
    is_likely = len(groups) > 3 or (groups and re.fullmatch(r"(?i)[23f](?=.*\d)\w{3}", groups[0]))
    return bool(is_likely)


def _addresses() -> list[Pattern]:
    group = "[0-9a-fA-F]{1,4}"
    version_6 = rf"(?:\b{group}|:)(?:::?{group}){{1,7}}(?:(?:\.\d{{1,3}}){{3}}\b|::|\b)"
    return [
        Pattern(r"(\d{1,3}(?:\.\d{1,3}){3})(?:\.?\d)?", 1, _is_address),
        Pattern(version_6, 0, _is_address),
    ]


def _looks_random(before: str, text: str, after: str) -> bool:
    is_mixed = any(map(str.isdigit, text)) and any(map(str.isalpha, text))
    return is_mixed and entropy(text) > 2.5 and not _PLACEHOLDER.fullmatch(text)


def _secrets() -> list[Pattern]:
    return [
        Pattern(rf"\b(?:{'|'.join(_TOKENS)})"),
        Pattern(_PRIVATE_KEY, keywords=["-----begin"]),
        Pattern(_ASSIGNED, None, _looks_random, ["passw", "secret", "token", "key"]),
        Pattern(_BEARER, 1, _looks_random, ["bearer", "basic"]),
        Pattern(_IN_URL, 1, lambda _, text, __: not _PLACEHOLDER.fullmatch(text), ["://"]),
    ]


_DETECTORS: dict[str, Callable[[], list[Pattern]]] = {
    "card": _cards,
    "email": _emails,
    "iban": _ibans,
    "ssn": _ssns,
    "ip": _addresses,
    "secret": _secrets,
}


@cache
def detector(name: str) -> list[Pattern]:
    return _DETECTORS[name]()


def word(text: str) -> Pattern:
    """Return the pattern of a whole word or phrase, in any letter case and with any white space."""
    text, parts = text.strip(), text.split()
    # `\b` knows only ASCII, so the check decides. With it, far fewer candidates begin.
    start = r"\b" if re.match(r"\w", text, re.ASCII) else ""
    end = f"(?:[^{_LETTERS}_]|$)" if _is_in_word(text[-1]) else ""
    phrase = r"[\s\p{Zs}]{1,64}".join(map(re2.escape, parts))

    def begins_word(before: str, found: str, after: str) -> bool:
        return not (_is_in_word(before[-1:]) and _is_in_word(found[0]))

    return Pattern(f"(?i){start}({phrase}){end}", 1, begins_word, [max(parts, key=len)])
