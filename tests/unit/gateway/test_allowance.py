"""The arithmetic of shares and limits."""

import pytest

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.allowance import Allowance, Pools
from tailrace_gateway.limits.pools import Hold, Pool, Share
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_schemas.api.teams import TeamSettings


def take_all(*shares):
    """In turns, until none gets more."""
    holds = [Hold(share) for share in shares]
    for _ in range(shares[0].pool.capacity):
        for hold in holds:
            try:
                hold.grow(1)
            except ApiError as error:
                assert error.status == 429
    return holds


@pytest.mark.parametrize(("several", "keys", "each"), [(False, 1, 1200), (True, 1, 1050), (True, 2, 560)])
def test_greedy_keys_leave_room_only_where_there_are_others(several, keys, each):
    pool = Pool("things", 1200, several)
    shares = [Share(pool) for _ in range(keys)]
    holds = take_all(*shares)
    assert [share.held for share in shares] == [each] * keys
    for hold in holds:
        hold.release()
    assert pool.held == 0


def test_a_keys_choices_can_be_limited():
    allowance = Allowance("a", TeamSettings(max_concurrent_choices=8), Pools(GatewaySettings()))
    allowance.count_choices("other model", 5)
    allowance.check_width(8, 4096)
    allowance.check_choices("m", 3, 4096)
    with pytest.raises(ApiError, match="may run 8") as for_now:
        allowance.check_choices("m", 4, 4096)
    with pytest.raises(ApiError, match="may run 8") as for_good:
        allowance.check_width(9, 4096)
    assert (for_now.value.status, for_good.value.status) == (429, 400)


def test_an_ordinary_request_costs_its_prompt_alone():
    allowance = Allowance("a", TeamSettings(tokens_per_minute=6000), Pools(GatewaySettings()))
    allowance.pay_for_request(prompt_tokens=5000, record_bytes=100_000)
    assert allowance.tokens.balance == pytest.approx(1000, abs=100)
