"""One stack for all of these tests, with an MCP server."""

from functools import partial

import pytest

from tests.harness import Stack
from tests.harness.mcp_server import McpServer
from tests.integration.agent_apis.support import prompts, sdk, start_site


@pytest.fixture(scope="package")
def mcp():
    with McpServer() as server:
        yield server


@pytest.fixture(scope="package")
def site(broker, script_model, mcp, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("agents")) as stack:
        yield start_site(stack, script_model, mcp)


@pytest.fixture
def client(site):
    with sdk(site.gateways[0].url) as client:
        yield client


@pytest.fixture
def elsewhere(site):
    """The same team's client of the other gateway."""
    with sdk(site.gateways[1].url) as client:
        yield client


@pytest.fixture
def prompts_of(site, script_model):
    return partial(prompts, site, script_model)
