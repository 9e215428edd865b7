"""SmolLM2's tokenizer dressed like Qwen: a hermes tools template, tag tokens and a long context."""

import json
import os
from pathlib import Path

from huggingface_hub import hf_hub_download

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n# Tools\n<tools>"
    "{% for t in tools %}\n{{ t | tojson }}{% endfor %}\n</tools>\n"
    'Return calls as <tool_call>\n{"name": <name>, "arguments": <args>}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% endif %}"
    "{% if m.tool_calls %}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

files = {
    name: json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", f"{name}.json")).read_text())
    for name in ("tokenizer", "tokenizer_config", "generation_config", "config")
}
for token_id, tag in enumerate(["<tool_call>", "</tool_call>", "<think>", "</think>"], 49152):
    token = {
        "content": tag,
        **dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False),
    }
    files["tokenizer"]["added_tokens"].append({"id": token_id, **token})
    files["tokenizer_config"]["added_tokens_decoder"][str(token_id)] = token
files["config"].update(max_position_embeddings=131072, vocab_size=49156)
files["tokenizer_config"].update(model_max_length=131072, chat_template=TEMPLATE)

folder = Path(os.environ["PEERS_DIR"], "model")
folder.mkdir(parents=True, exist_ok=True)
for name, content in files.items():
    (folder / f"{name}.json").write_text(json.dumps(content))
