import pytest

from tests.harness import Stack
from tests.harness.browsers import open_browser
from tests.integration.console.pages import Page
from tests.integration.console.support import KEYS, client


@pytest.fixture(scope="package")
def keyed(broker, script_model, tmp_path_factory):
    """A stack whose first gateway has API keys and files, and whose second has neither."""
    with Stack(broker, tmp_path_factory.mktemp("console")) as stack:
        keys = [part for name, key in KEYS.items() for part in ("--api-key", f"{name}={key}")]
        stack.add_script_engine(script_model, "--drain-timeout", "0")
        stack.add_pipeline()
        stack.add_dispatcher(*keys, *stack.files_flags)
        stack.add_gateway(*keys, *stack.files_flags)
        stack.add_gateway()
        yield stack.wait_ready()


@pytest.fixture(scope="package")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = Page(browser)
    page.emulate(1280, 1120, "light")
    yield page
    # Script errors and breaches of the page's policy. Answers such as 401 count as `network`.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def ann(keyed):
    with client(keyed.url, "ann") as http:
        yield http


@pytest.fixture
def bob(keyed):
    with client(keyed.url, "bob") as http:
        yield http
