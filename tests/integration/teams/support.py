import json
import time
import uuid

import httpx
import openai

from tests.harness.waiting import wait_for

ADMIN_KEY = "-".join(["sk", "operator", "secret"])
# A token of `m` costs a tenth of a cent as input, and a cent as output.
PRICES = "[m]\ninput = 1000\ncached_input = 100\noutput = 10_000\nbatch = 0.5\n"
KEYS = 'filed = "sk-filed"\n[thrifty]\nkey = "sk-thrifty"\ntokens_per_month = 300\n'


def admin_client(url, key=ADMIN_KEY):
    return openai.OpenAI(
        base_url=f"{url}/v1",
        admin_api_key=key,
        api_key="unused",
        max_retries=0,
        _strict_response_validation=True,
    ).admin.organization


def get(url, path, key=ADMIN_KEY, **query):
    return httpx.get(
        url + path, params=query, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=30
    )


def post(url, path, key=ADMIN_KEY, **body):
    return httpx.post(
        url + path, json=body, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=30
    )


class Team:
    """A new team with one key."""

    def __init__(self, site, cents=None, **settings):
        self.site, self.began = site, int(time.time())
        projects = site.admin.projects
        self.name = projects.create(name=f"team-{uuid.uuid4().hex[:8]}", extra_body={"settings": settings}).id
        self.account = projects.service_accounts.create(self.name, name="app")
        self.key = self.account.api_key.value
        self.sdk = openai.OpenAI(base_url=f"{site.url}/v1", api_key=self.key, max_retries=0)
        if cents is not None:
            self.set_budget(cents)

    def set_budget(self, cents):
        self.site.admin.projects.spend_limit.update(
            self.name, currency="USD", interval="month", threshold_amount=cents
        )

    def rows(self, count=1, **filters):
        """Waits until the operator's list has at least this many of the team's requests."""

        def found():
            rows = get(self.site.url, "/admin/requests", team=self.name, limit=1000, **filters).json()["data"]
            return rows if len(rows) >= count else None

        return wait_for(found, f"{count} requests with {filters}", interval=0.1)

    def records(self):
        mine = (one for one in self.site.values("metrics") if one["key_name"] == self.name)
        return list({one["request_id"]: one for one in mine}.values())


def completion(tokens=5, prompt="Hello", step_ms=0, **fields):
    """The arguments for a completion of exactly this many tokens."""
    script = {"engine_options": {"step_ms": step_ms}}
    return {"model": "m", "prompt": prompt, "max_tokens": tokens, "extra_body": script} | fields


def start_batch(sdk, lines, **fields):
    body = {"model": "m", "prompt": "Hello", **fields}
    text = "".join(
        json.dumps({"custom_id": str(n), "url": "/v1/completions", "body": body}) + "\n" for n in range(lines)
    )
    file = sdk.files.create(file=("lines.jsonl", text.encode()), purpose="batch")
    return sdk.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h").id


def tokens_of(records):
    return sum(record["prompt_tokens"] + record["completion_tokens"] for record in records)


def start_site(stack, model, *flags, gateways=1):
    """Starts one of each service. The model `free` has no price."""
    for name, text in (("prices", PRICES), ("keys", KEYS)):
        (stack.folder / f"{name}.toml").write_text(text)
    stack.keys_flags = ["--api-keys-file", stack.folder / "keys.toml", *stack.files_flags]
    stack.gateway_flags = [
        *stack.keys_flags,
        "--admin-key",
        ADMIN_KEY,
        "--prices-file",
        stack.folder / "prices.toml",
        *flags,
    ]
    stack.add_script_engine(model, "--served-model-name", "m", "free")
    stack.add_pipeline()
    stack.add_dispatcher(*stack.keys_flags)
    for _ in range(gateways):
        stack.add_gateway(*stack.gateway_flags)
    stack.admin = admin_client(stack.wait_ready().url)
    return stack
