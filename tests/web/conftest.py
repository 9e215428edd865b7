import pytest

from tests.web.browsers import open_browser


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser
