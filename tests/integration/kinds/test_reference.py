"""The API reference's examples for models that do not generate."""

from tests.integration.api.reference import examples


def test_the_examples_work_as_offered(mixed):
    bodies = examples(mixed.http.get("/openapi.json").json(), lambda group: group.startswith("Embeddings"))
    assert len(bodies) >= 5
    for path, body in bodies.items():
        answer = mixed.http.post(path, json=body)
        assert answer.status_code == 200, (path, answer.text)
