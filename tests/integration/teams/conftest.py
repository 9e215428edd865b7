import pytest

from tests.harness import Stack
from tests.integration.replay.conftest import cli  # noqa: F401
from tests.integration.storage.conftest import erase, script_model  # noqa: F401
from tests.integration.teams.support import start_site


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def site(request, broker, script_model, tmp_path_factory):  # noqa: F811
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    with Stack(broker, tmp_path_factory.mktemp("teams"), "--lanes", 2, database_url=url) as stack:
        yield start_site(stack, script_model, gateways=2)
