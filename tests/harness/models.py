"""The models that tests use."""

import json
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT_CONTEXT = 131072
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def make_script_model(folder, context=SCRIPT_CONTEXT):
    """A folder without weights: SmolLM2's tokenizer, plus a token for each tag and a fuller template."""
    files = {
        name: _read(f"{name}.json")
        for name in ("tokenizer", "tokenizer_config", "generation_config", "config")
    }
    size = files["config"]["vocab_size"]
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    for token_id, tag in enumerate(TAGS, size):
        files["tokenizer"]["added_tokens"].append({"id": token_id, "content": tag, **switches})
        files["tokenizer_config"]["added_tokens_decoder"][str(token_id)] = {"content": tag, **switches}
    template = Path(__file__).with_name("script_model.jinja").read_text()
    files["config"].update(max_position_embeddings=context, vocab_size=size + len(TAGS))
    files["tokenizer_config"].update(model_max_length=context, chat_template=template)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _read(name):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(SMALL_MODEL, name)
    path = cached if isinstance(cached, str) else hf_hub_download(SMALL_MODEL, name)
    return json.loads(Path(path).read_bytes())
