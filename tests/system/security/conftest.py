import json

import pytest

from tests.harness import run
from tests.harness.secured import SecuredBroker


@pytest.fixture(scope="package")
def secured(tmp_path_factory):
    """Each service's user has the printed ACLs, for the prefixes `tailrace` and `oauth`."""
    with SecuredBroker(tmp_path_factory.mktemp("secured")) as broker:
        broker.wait_ready()
        for prefix in ("tailrace", "oauth"):
            printed = run("topics", "--json", "--prefix", prefix, env=broker.login("admin")).stdout
            for user in ("gateway", "pipeline", "engine", "dispatcher"):
                broker.grant(user, json.loads(printed)["acls"][user])
        yield broker
