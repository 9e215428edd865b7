"""TLS, SASL, and no right that `tailrace topics` does not list."""

import pytest

from tests.harness import Stack, run
from tests.harness.ports import free_port
from tests.integration.dispatch.batches import ended, line, submit, texts
from tests.system.stack.support import ask, client


def test_each_service_works_with_only_the_printed_acls(secured, script_model, tmp_path):
    too_early = run("pipeline", "--kafka-wait", 3, env=secured.login("pipeline"))
    assert too_early.returncode == 2
    assert "`tailrace topics --create`" in too_early.stderr.splitlines()[-1]

    with Stack(secured.sasl, tmp_path, prefix="tailrace") as stack:
        engine = stack.add_script_engine(script_model, env=secured.login("engine"))
        stack.add_pipeline(env=secured.login("pipeline"))
        stack.add_gateway(*stack.files_flags, env=secured.login("gateway"))
        stack.add_dispatcher(*stack.files_flags, env=secured.login("dispatcher"))
        assert run("topics", "--create", env=secured.login("admin")).returncode == 0
        answer = ask(stack.wait_ready().url, "Under lock and key.")
        assert answer.choices[0].message.content == "Under lock and key."
        assert Stack(secured, tmp_path, prefix="tailrace").metrics_record(answer.id)["status"] == "completed"

        # Storing, and moving a stream to another engine, use topics that a plain request does not.
        text = "one two three four five six seven eight " * 4
        with client(stack.url) as sdk:
            options = {"engine_options": {"text": text, "step_ms": 50}}
            events = sdk.responses.create(model="m", input="Go", stream=True, extra_body=options)
            next(event for event in events if event.type == "response.output_text.delta")
            engine.restart()
            done = [*events][-1].response
            assert sdk.responses.retrieve(done.id).output_text == text
            assert texts(sdk, ended(sdk, submit(sdk, [line("a")]))) == {"a": "a"}
        assert [service.terminate() for service in stack.pipelines] == [0]
    for service in stack.services:
        assert "secret" not in service.log and "Authoriz" not in service.log


def test_mutual_tls(secured):
    flags = [
        "--kafka",
        secured.mutual_tls,
        "--kafka-security-protocol",
        "SSL",
        "--prefix",
        "mutual",
        "--lanes",
        1,
    ]
    flags += ["--kafka-ca-file", secured.folder / "broker.crt"]
    anonymous = run("topics", "--create", *flags)
    assert (anonymous.returncode, anonymous.stderr.count("\n")) == (2, 1), anonymous.stderr
    assert "wants a client certificate" in anonymous.stderr
    flags += [
        "--kafka-cert-file",
        secured.folder / "client.crt",
        "--kafka-key-file",
        secured.folder / "client.key",
    ]
    assert "mutual.tokens (exists" in run("topics", "--create", *flags).stdout


@pytest.mark.parametrize(
    ("user", "change", "sentence"),
    [
        ("gateway", {"TAILRACE_KAFKA_PASSWORD": "not-the-secret"}, "refused the login"),
        ("pipeline", {"TAILRACE_KAFKA_PASSWORD": "not-the-secret"}, "refused the login"),
        ("gateway", {"TAILRACE_KAFKA_CA_FILE": None}, "is not trusted"),
    ],
    ids=["plain", "scram", "certificate"],
)
def test_a_refused_connection_gets_one_sentence(secured, user, change, sentence):
    result = run("up", "--port", free_port(), "--engine", "script", env=secured.login(user) | change)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert sentence in result.stderr and "secret" not in result.stderr
