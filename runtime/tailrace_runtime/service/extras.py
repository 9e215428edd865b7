"""Builds the command that installs an optional part of Tailrace."""

import importlib.metadata
import json
import shlex
from urllib.parse import unquote, urlsplit


def install_command(extra: str) -> str:
    """Return a command that installs an extra from Tailrace's own source, since no package index has it."""
    try:
        origin = json.loads(importlib.metadata.distribution("tailrace").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    if "vcs_info" in origin:
        # The pip that comes with Python 3.11 refuses a URL without a host behind a name.
        url = url.replace("file:///", "file://localhost/", 1)
        target = [f"tailrace[{extra}] @ {origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"]
    elif url.startswith("file:"):
        editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        target = [*editable, f"{unquote(urlsplit(url).path)}[{extra}]"]
    else:
        target = [f"tailrace[{extra}] @ {url}" if url else f"PATH_TO_TAILRACE[{extra}]"]
    if extra != "vllm":
        return shlex.join(["pip", "install", *target])
    # Faust caps click below what vLLM needs, and works with the newer one. Only uv can overrule that.
    install = shlex.join(["uv", "pip", "install", "--override", "overrides.txt", *target])
    return f"echo 'click>=8.4.2' > overrides.txt && {install}"
