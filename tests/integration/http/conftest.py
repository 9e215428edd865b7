import pytest

from tests.harness.browsers import open_browser


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser
