import pytest


@pytest.fixture(scope="session")
def script_model(tiny_model):
    """These tests start many processes, and none of them depends on the tokenizer."""
    return tiny_model
