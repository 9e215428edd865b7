"""Models, pictures and adapters for the kinds of work that are not plain text."""

import base64
import io
import json

from PIL import Image, ImageDraw

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MULTI_LABEL_CLASSIFIER = "unitary/toxic-bert"
LABELS = ["OK", "toxic", "self-harm", "Spam"]
SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "New York is famous for its museums.",
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Paris.",
]


def circle(colour="red", size=(256, 256), file_format="PNG"):
    picture, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), min(size) / 3, fill=colour)
    picture.save(file, file_format)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def chat_image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def messages_image(content):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(content).decode()}
    return {"type": "image", "source": source}


def asking(*parts):
    """A user's message, in which a string stands for a text part."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def job_of(stack, answer_id):
    jobs = (value for value in stack.values("requests") if value["type"] == "generate")
    return next(value["job"] for value in jobs if value["opened"]["id"] == answer_id)


def make_adapter(folder, seed, hidden_size=576, layers=(0, 15, 29), rank=4):
    """Random, in PEFT's files. By default it fits SmolLM2-135M."""
    import numpy
    from safetensors.numpy import save_file

    draw, weights = numpy.random.default_rng(seed).normal, {}
    for layer in layers:
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        weights[f"{name}.lora_A.weight"] = draw(0, 0.1, (rank, hidden_size)).astype("float32")
        weights[f"{name}.lora_B.weight"] = draw(0, 0.1, (hidden_size, rank)).astype("float32")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    config |= {"target_modules": ["o_proj"], "layers_to_transform": list(layers)}
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def make_classifier(folder):
    """A multi-label classifier without weights, which reads 64 tokens. It takes the reranker's tokenizer."""
    config = {"architectures": ["BertForSequenceClassification"], "max_position_embeddings": 64}
    config |= {"id2label": dict(enumerate(LABELS)), "problem_type": "multi_label_classification"}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return ["--model", folder, "--tokenizer", RERANKER]
