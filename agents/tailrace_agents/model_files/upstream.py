"""Asks a running `vllm serve` about its model."""

import http.client
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from urllib.parse import urlsplit

from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

_TIMEOUT = 10
_MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class UpstreamModel:
    names: list[str]
    root: str
    max_model_len: int | None
    # The path from which the server has loaded each adapter, by name.
    adapters: dict[str, str]


def upstream_url(settings: EngineSettings) -> str:
    """Return the server's root URL. The option may also lack a scheme, or end with `/v1`."""
    if not settings.upstream_url:
        raise UserError("The upstream engine needs --upstream-url, such as http://127.0.0.1:8001.")
    url = settings.upstream_url.strip()
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError("--upstream-url must look like http://HOST:PORT.")
    if "@" in parts.netloc:
        raise UserError("--upstream-url takes no credentials: use --upstream-api-key.")
    return url


def upstream_headers(settings: EngineSettings) -> dict[str, str]:
    key = settings.upstream_api_key
    return {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}


def ask_upstream(settings: EngineSettings) -> UpstreamModel:
    """Fetch the model that --model names, or else the first, as adapters follow their base. This blocks."""
    url = upstream_url(settings)
    request = urllib.request.Request(f"{url}/v1/models")
    for name, value in upstream_headers(settings).items():
        request.add_unredirected_header(name, value)
    # Bypass any proxy, as the streams do.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=_TIMEOUT) as response:
            models = json.loads(response.read(_MAX_BYTES))["data"]
        chosen = next((model for model in models if model["id"] == settings.model), models[0])
        base = next((model for model in models if model["id"] == chosen.get("parent")), chosen)
        same = [model["id"] for model in models if model.get("root") and model["root"] == chosen.get("root")]
        names = list(dict.fromkeys([chosen["id"], *same]))
        adapters = {model["id"]: str(model.get("root")) for model in models if model.get("parent") in names}
        return UpstreamModel(names, base.get("root") or base["id"], base.get("max_model_len"), adapters)
    except urllib.error.HTTPError as error:
        advice = ": check --upstream-api-key" if error.code in (401, 403) else ""
        raise UserError(f"The upstream at {url} answered {error.code} for /v1/models{advice}.") from None
    except (OSError, http.client.HTTPException) as error:
        reason = first_line(getattr(error, "reason", error))
        raise UserError(f"Cannot reach the upstream at {url}: {reason}.") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"The server at {url} lists no model as `vllm serve` would.") from None
