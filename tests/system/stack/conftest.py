import pytest

from tests.harness.stack import PARSER_FLAGS, SCRIPT_FLAGS


@pytest.fixture(scope="session")
def script_flags(script_model):
    return ["--model", script_model, *SCRIPT_FLAGS, *PARSER_FLAGS]
