import pytest

from tests.harness import Stack, wait_for
from tests.integration.api.helpers import anthropic_client, http_client, openai_client
from tests.integration.kinds.samples import EMBEDDER, RERANKER, SEER, make_adapter, make_classifier

MOST_IMAGE_BYTES, MOST_PIXELS = 100_000, 1_000_000


@pytest.fixture(scope="package")
def mixed(broker, script_model, tmp_path_factory):
    """A `script` engine of each kind, with the small files of real models."""
    folder = tmp_path_factory.mktemp("mixed")
    with Stack(broker, folder, "--lanes", 2) as stack:
        stack.add_script_engine(script_model, "--lora-modules", f"tuned={make_adapter(folder / 'tuned', 1)}")
        for name, model in {"embedder": EMBEDDER, "reranker": RERANKER, "seer": SEER}.items():
            stack.add_engine("--engine", "script", "--model", model, "--served-model-name", name)
        guard = [*make_classifier(folder / "guard"), "--harmless-labels", "ok", "spam"]
        stack.add_engine("--engine", "script", *guard, "--served-model-name", "guard")
        limits = ["--max-images", 4, "--max-image-bytes", MOST_IMAGE_BYTES, "--max-image-pixels", MOST_PIXELS]
        stack.add_gateway(*stack.files_flags, *limits, "--allowed-media-domains", "127.0.0.1")
        stack.add_pipeline(), stack.add_dispatcher(*stack.files_flags)
        stack.wait_ready()
        with http_client(stack.url) as stack.http, openai_client(stack.url) as stack.openai:
            stack.anthropic = anthropic_client(stack.url)
            wait_for(lambda: len(stack.openai.models.list().data) == 6, "all the models")
            yield stack
