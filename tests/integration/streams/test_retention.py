from tests.harness import Stack, get, wait_for
from tests.harness.calls import call, session


async def test_a_stored_response_expires(stack, broker, tmp_path):
    async with session(stack.url) as client:
        _, answer = await call(
            client, "POST", "/v1/responses", {"model": "m", "input": "Hi.", "max_output_tokens": 16}
        )
    path = f"/v1/responses/{answer['id']}"
    with Stack(broker, tmp_path, prefix=stack.prefix) as beside:
        forgetful = beside.add_gateway("--store-retention-hours", "0.001")
        beside.wait_ready()
        wait_for(lambda: get(forgetful.url + path)[0] == 404, "the response to expire")
    assert get(stack.url + path)[0] == 200
