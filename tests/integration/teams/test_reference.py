"""The API reference, where it concerns teams."""

import httpx

from tests.harness import wait_for
from tests.integration.api.reference import examples
from tests.integration.teams.support import ADMIN_KEY, get, post


def test_the_operators_examples_work_as_offered(site):
    document = get(site.url, "/openapi.json", None).json()
    bodies = examples(document, lambda group: group.startswith("Operator"))
    assert len(bodies) >= 9
    made = {}
    for template, body in bodies.items():
        parameters = document["paths"][template]["post"]["parameters"]
        # Only the id of an account or a key has no example. It comes from the answer that made it.
        kind = template.partition("/{id}")[0].rpartition("/")[2]
        path = template.format(**{one["name"]: one.get("example") or made[kind] for one in parameters})
        answer = post(site.url, path, **body)
        assert answer.status_code == 200, (path, answer.text)
        made[template.rpartition("/")[2]] = answer.json().get("id")


def test_the_document_asks_for_a_key_once_there_is_a_team(new_stack):
    plain, operators = new_stack.add_gateway(), new_stack.add_gateway("--admin-key", ADMIN_KEY)

    def allows_no_key():
        return {} in get(plain.url, "/openapi.json", None).json()["security"]

    def is_available(gateway):
        try:
            return get(gateway.url, "/available", None).is_success
        except httpx.TransportError:
            return False

    wait_for(lambda: is_available(plain) and is_available(operators), "the gateways")
    assert allows_no_key()
    assert post(operators.url, "/v1/organization/projects", name="first").status_code == 200
    wait_for(lambda: not allows_no_key(), "the document to ask for a key")
    assert get(plain.url, "/v1/models", None).status_code == 401
