"""Changes a stack's routes, and finds mirrors."""

import json
import re

from tests.harness import get, wait_for
from tests.harness.calls import CHAT, chat

ROUTES = """
[m]
targets = { "m@v1" = 95, "m@v2" = 5 }

[shadowed]
targets = { "m@v1" = 1 }
mirror = { target = "next" }

[twins]
targets = { "m@v1" = 1 }
mirror = { target = "m@v2" }

[orphan]
targets = { "m@v1" = 1 }
mirror = { target = "absent" }

[even]
targets = { "m@v1" = 1, next = 1 }

[half-down]
targets = { absent = 99, "m@v2" = 1, "m@v1" = 0 }

[down]
targets = { "m@v9" = 1 }
"""


def change_routes(site, text):
    """Returns once the gateway has read the file."""
    gateway = site.gateways[0]
    before = gateway.log.count(" routes from ")
    (site.folder / "routes.toml").write_text(text)
    wait_for(lambda: gateway.log.count(" routes from ") > before, "the new routes")


def ask(http, model, key="ann", prompt="Hello.", **fields):
    return http.post(CHAT, json=chat(prompt, model=model, **fields), headers={"x-api-key": key})


def answer_id(http, model, key="ann", **fields):
    return ask(http, model, key, **fields).raise_for_status().json()["id"]


def job_of(site, request_id):
    """A stream's record in `requests`."""
    values = (
        json.loads(record.value) for record in site.records("requests") if request_id.encode() in record.value
    )
    return next(one for one in values if one.get("opened", {}).get("id") == request_id)


def drawn(site, route, outcome):
    series = f'tailrace_mirrors_total{{outcome="{outcome}",route="{route}"}} '
    found = re.search(re.escape(series) + r"(\S+)", get(f"{site.url}/metrics")[1])
    return float(found[1]) if found else 0
