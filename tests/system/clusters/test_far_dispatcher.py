"""A dispatcher that is further from Kafka than the engines are."""

import json

from tests.harness import Stack, get, wait_for
from tests.integration.api.helpers import openai_client, says
from tests.integration.dispatch.batches import finished, is_queued


def usage(gateway):
    return json.loads(get(f"{gateway.url}/console/usage")[1])


def test_a_response_that_ends_before_its_dispatcher_listens_leaves_the_queue(distant, script_model, tmp_path):
    """Its events go to the lane of the gateway that queued it. One of the two is not the dispatcher's."""
    with Stack(distant, tmp_path, "--lanes", 2) as stack:
        stack.add_script_engine(script_model), stack.add_pipeline(), stack.add_gateway(), stack.add_gateway()
        stack.add_dispatcher("--kafka", distant.far)
        stack.wait_ready()
        wait_for(lambda: all(usage(gateway)["has_dispatcher"] for gateway in stack.gateways))
        distant.round_trip_s = 0.2
        for gateway in stack.gateways:
            with openai_client(gateway.url) as client:
                made = client.responses.create(model="m", input="Hi", background=True, **says("Yes."))
                assert finished(client, made).output_text == "Yes."
            wait_for(lambda made=made: not is_queued(stack, made.id))
