import pytest
from tokenizers import Tokenizer

from tailrace_pipeline.text import Vocabulary
from tests.unit.core.histories import END_OF_SEQUENCE


@pytest.fixture(scope="session")
def tokenizer(script_model):
    return Tokenizer.from_file(str(script_model / "tokenizer.json"))


@pytest.fixture(scope="session")
def vocabulary(script_model):
    return Vocabulary((script_model / "tokenizer.json").read_text(), [END_OF_SEQUENCE])
