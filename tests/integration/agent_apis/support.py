import json
import uuid

import httpx
import openai
from tokenizers import Tokenizer

from tailrace_schemas.records.job import unpack_tokens
from tests.harness.waiting import get, wait_for

TEAMS = ("mill", "other", "guarded")
OPERATOR_HEADER = "-".join(["of", "the", "operator"])
MISBEHAVING = ("redirect", "broken", "error", "endless", "silent", "packed")
RULES = """
[card]
detect = "card"
teams = ["guarded"]

[codename]
words = ["heron"]
action = "block"
on = ["input", "output"]
teams = ["guarded"]

[token]
words = ["secret"]
on = "input"
teams = ["guarded"]
"""


def start_site(stack, model, mcp, *flags):
    """Starts two gateways and one of each other service. Each team's key is its name."""
    servers = f'[mill]\nurl = "{mcp.url}"\nheaders = {{ X-Operator = "{OPERATOR_HEADER}" }}\n'
    servers += f'[hasty]\nurl = "{mcp.url}?hasty"\ntimeout = 3\n'
    servers += f'[private]\nurl = "{mcp.url}?private"\nteams = ["other"]\n'
    for name in MISBEHAVING:
        servers += f'[{name}]\nurl = "{mcp.base}/{name}"\ntimeout = {1 if name == "silent" else 60}\n'
    stack.servers_file = stack.folder / "servers.toml"
    stack.servers_file.write_text(servers)
    (stack.folder / "guards.toml").write_text(RULES)
    (stack.folder / "keys.toml").write_text('[thrifty]\nkey = "thrifty"\ntokens_per_month = 5000')
    stack.site_flags = [
        *(*stack.files_flags, "--api-keys-file", stack.folder / "keys.toml"),
        *(part for team in TEAMS for part in ("--api-key", f"{team}={team}")),
        *("--mcp-servers-file", stack.servers_file, "--guards-file", stack.folder / "guards.toml", *flags),
    ]
    stack.add_script_engine(model, "--script-text", "The wheel turns.")
    stack.add_pipeline(), stack.add_dispatcher(*stack.site_flags)
    stack.add_gateway(*stack.site_flags), stack.add_gateway(*stack.site_flags)
    return stack.wait_ready()


def sdk(url, team="mill"):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=team, max_retries=0, timeout=90, _strict_response_validation=True
    )


def send(url, path, team="mill", method="POST", headers=(), **body):
    headers = {"Authorization": f"Bearer {team}", **dict(headers)}
    return httpx.request(method, url + path, json=body or None, headers=headers, timeout=90)


def unique():
    return f"x{uuid.uuid4().hex[:10]}"


def says(*turns, **options):
    """The arguments with which the model writes these texts, one in each turn."""
    return {"model": "m", "extra_body": {"engine_options": {"turns": list(turns), **options}}}


def mill(**fields):
    return {"type": "mcp", "server_label": "mill", "require_approval": "never"} | fields


def kinds(response):
    return [item.type for item in response.output]


def events_of(response):
    """The JSON of an httpx response's events."""
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def ended(client, response_id):
    def latest():
        response = client.responses.retrieve(response_id)
        return None if response.status in ("queued", "in_progress") else response

    return wait_for(latest, "the response to end", interval=0.1)


def answers_begun(stack):
    """How many WebSockets the first gateway has had, and how many HTTP requests that create a response."""
    lines = get(f"{stack.url}/metrics")[1].splitlines()
    series = dict(line.rsplit(" ", 1) for line in lines if line.startswith("tailrace_http_responses_total"))
    name = 'tailrace_http_responses_total{{route="/v1/responses",status="{}"}}'
    return [float(series.get(name.format(status), 0)) for status in (101, 200)]


def turn_records(stack, response_id, count):
    def found():
        records = {
            one["request_id"]: one for one in stack.values("metrics") if one["response_id"] == response_id
        }
        return list(records.values()) if len(records) >= count else None

    return wait_for(found, f"{count} metrics records", interval=0.2)


def prompts(stack, model, stream_or_response_id):
    """The text of each prompt that engines got for a stream, or for the turns of a response."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    jobs = [one for one in stack.values("requests") if "job" in one]
    mine = [
        one for one in jobs if stream_or_response_id in (one["opened"]["id"], one["opened"]["response_id"])
    ]
    whole = {}
    for one in jobs:
        start = whole[prefix["id"]][: prefix["tokens"]] if (prefix := one.get("prefix")) else []
        whole[one["opened"]["id"]] = start + unpack_tokens(one["job"]["prompts"][0]).tolist()
    return [tokenizer.decode(whole[one["opened"]["id"]], skip_special_tokens=False) for one in mine]


def database_text(stack):
    tables = {"streams": "start, result", "turns": "input, output", "steps": "events", "runs": "request"}
    return str([stack.sql(f"SELECT {columns} FROM {table}") for table, columns in tables.items()])
