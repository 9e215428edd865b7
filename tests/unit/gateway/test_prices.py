"""The prices file."""

import pytest

from tailrace_gateway.teams.prices import read_prices
from tailrace_runtime.errors import UserError


def test_a_file_from_windows_gives_each_kind_of_token_its_price(tmp_path):
    text = (
        '["a.b"]\r\ninput = 2\r\ncached_input = 0.5\r\noutput = 8\r\nbatch = 0.5\r\n[plain]\r\ninput = 2\r\n'
    )
    (path := tmp_path / "prices.toml").write_bytes(text.encode("utf-8-sig"))
    prices = read_prices(path)
    usage = {"prompt_tokens": 3_000_000, "cached_tokens": 2_000_000, "completion_tokens": 1_000_000}
    costs = [prices[name].price(is_queued=queued).cost(usage) for name in prices for queued in (False, True)]
    assert costs == [11, 5.5, 6, 6]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "holds no price"),
        ("[qwen2.5]\ninput = 1", "in quotes"),
        ("[m]\ninput = -1", "m.input"),
        ("[m]\ninput = nan", "m.input"),
        ("[m]\ninput = 1\nouput = 2", "m.ouput"),
        ("m = 1", "m: "),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    (path := tmp_path / "prices.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_prices(path)
