"""The parts of the Responses API's input that need a model with vision, or a dispatcher."""

from tests.integration.api.helpers import ASK, FLAT_TIDE, call, says
from tests.integration.kinds.samples import circle, data_url


def test_an_image_is_counted_as_the_response_would_count_it(mixed):
    parts = [{"type": "input_image", "image_url": data_url(circle("red"))}]
    request = {"model": "seer", "input": [{"role": "user", "content": parts}]}
    used = mixed.openai.responses.create(**request, **says("Red.")).usage.input_tokens
    assert mixed.openai.responses.input_tokens.count(**request).input_tokens == used


def test_a_queued_response_has_the_tools_that_its_items_add(mixed):
    items = [*ASK, {"type": "additional_tools", "role": "developer", "tools": [FLAT_TIDE]}]
    queued = mixed.openai.responses.create(model="m", input=items, background=True, **says(call(port="Cork")))
    *_, last = mixed.openai.responses.retrieve(queued.id, stream=True)
    assert [item.type for item in last.response.output] == ["function_call"]
