"""`tailrace backup` and `restore`."""

import stat

from tests.harness import get, run
from tests.integration.api.helpers import openai_client, unique
from tests.integration.dispatch.batches import ended, finished, line, submit, texts, with_answers
from tests.integration.storage.support import holders, respond, rows_with


def test_a_backup_moves_a_cluster_to_postgresql_and_a_receipt_erases_again(
    new_stack, postgres, script_model, tmp_path
):
    site, secret, backup, receipt = new_stack, unique(), tmp_path / "backup.zip", tmp_path / "receipt.json"
    common, names = ["--retention-minutes", 0, "--lanes", 1], [f"The line {number}" for number in range(12)]

    def start(*flags):
        services = (
            site.add_pipeline(*common),
            site.add_gateway(*common, *flags),
            site.add_dispatcher(*common, *flags),
        )
        site.wait_ready()
        return services

    def tailrace(*arguments, code=0):
        result = run(*arguments, *site.kafka_flags, *site.database_flags, timeout=180)
        assert result.returncode == code, result.stderr
        return result.stderr

    site.add_script_engine(script_model, *common, "--max-num-seqs", 2)
    services = start(*site.files_flags)
    with openai_client(site.url) as client:
        last = respond(client, "Second.", previous_response_id=respond(client, "First."))
        hers = respond(client, secret, user="zoe")
        shared = ended(client, submit(client, [line("hers", text=secret, user="zoe"), line("his")]))
        queued = respond(client, "Queued.", background=True)
        batch = with_answers(client, submit(client, [line(name, step_ms=60) for name in names]), 2)
        tailrace("backup", "-o", backup)
        tailrace("erase", "--user", "zoe", "--receipt", receipt)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert "is not empty" in tailrace("restore", backup, code=2)
    (cut := tmp_path / "cut.zip").write_bytes(backup.read_bytes()[:-100])
    assert "is damaged" in tailrace("restore", cut, "--replace", code=2)
    assert [service.terminate() for service in services] == [0, 0, 0]

    site.database_flags, files = ["--database-url", postgres.new_database()], tmp_path / "new files"
    assert "with --files-url" in tailrace("restore", backup, code=2)
    tailrace("restore", backup, "--files-url", files.as_uri())
    start("--files-url", files.as_uri())
    assert get(f"{site.url}/v1/responses/{hers}")[0] == 200
    tailrace("erase", "--apply", receipt)
    assert not holders(files, secret) and not rows_with(site, secret)

    # This time the backup is PostgreSQL's, and goes into the database that is in use.
    with openai_client(site.url) as client:
        tailrace("backup", "-o", backup)
        client.responses.delete(last)
        tailrace("restore", backup, "--replace")
        assert len(client.responses.input_items.list(last).data) == 3
        assert finished(client, client.responses.retrieve(queued)).output_text == "Queued."
        assert texts(client, shared) == {"his": "his"}
        assert texts(client, ended(client, batch)) == {name: name for name in names}
