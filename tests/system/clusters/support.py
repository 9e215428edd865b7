import json

from tests.harness import get, wait_for
from tests.system.stack.support import client


def start(stack, model):
    stack.add_gateway(), stack.add_pipeline(), stack.add_script_engine(model)
    return stack.wait_ready()


def why_not_ready(service):
    return json.loads(get(f"{service.url}/ready")[1]).get("reason", "")


def wait_blamed(service, topic):
    wait_for(lambda: topic in why_not_ready(service), f"/ready to name {topic}", interval=0.2)


def assert_none_restarted(stack):
    assert not [service.log for service in stack.services if service.returncode is not None]


def store(url, text):
    """Returns the id of a stored response."""
    with client(url) as sdk:
        return sdk.responses.create(model="m", input="Go.", extra_body={"engine_options": {"text": text}}).id


def stored_text(url, response_id):
    """Or the status, if that is not 200."""
    status, body = get(f"{url}/v1/responses/{response_id}", timeout=60)
    return json.loads(body)["output"][0]["content"][0]["text"] if status == 200 else status


def delete(url, response_id):
    with client(url) as sdk:
        sdk.responses.delete(response_id)
