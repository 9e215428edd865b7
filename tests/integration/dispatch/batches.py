"""Making batches with OpenAI's SDK, and reading what became of them."""

import json
import time
from collections import defaultdict

from tests.harness import wait_for
from tests.harness.calls import CHAT, chat

ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url=CHAT, body=None, **fields):
    """Unless it is told otherwise, the engine answers with the line's `custom_id`."""
    body = body or chat(**{"text": custom_id, **fields})
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def endless_line(custom_id):
    return line(custom_id, text=None, step_ms=200, max_tokens=5000)


def unfinishable_lines():
    """One that runs without end, and many that wait for an engine."""
    return [endless_line("endless"), *(line(f"later-{number}", model="later") for number in range(40))]


def jsonl(lines):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in lines).encode()


def submit(client, content, endpoint=CHAT, **fields):
    """`content` is a file's bytes, or its lines."""
    content = content if isinstance(content, bytes) else jsonl(content)
    file = client.files.create(file=("requests.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def until(client, batch, condition):
    def look():
        return now if condition(now := client.batches.retrieve(batch.id)) else None

    return wait_for(look, "the batch to get on")


def ended(client, batch):
    return until(client, batch, lambda now: now.status in ENDED)


def with_answers(client, batch, count):
    return until(client, batch, lambda now: now.request_counts.completed >= count)


def finished(client, response):
    """A background response, once it has ended."""

    def look():
        now = client.responses.retrieve(response.id)
        return None if now.status in ("queued", "in_progress") else now

    return wait_for(look, "the response to end")


def results(client, file_id):
    """By `custom_id`, none of which may come twice."""
    lines = client.files.content(file_id).content.splitlines() if file_id else []
    found = {result["custom_id"]: result for result in map(json.loads, lines)}
    assert len(found) == len(lines)
    return found


def said(result):
    assert result["error"] is None and result["response"]["status_code"] == 200, result
    return result["response"]["body"]["choices"][0]["message"]["content"]


def texts(client, batch):
    return {name: said(result) for name, result in results(client, batch.output_file_id).items()}


def billed(stack, batch_id):
    """The ids of the completed streams of each line, as the metrics topic has them now."""
    streams = defaultdict(set)
    for record in stack.values("metrics"):
        if record["batch_id"] == batch_id and record["status"] == "completed":
            streams[record["custom_id"]].add(record["request_id"])
    return streams


def assert_billed_once(stack, batch_id, answers):
    wanted = {name: {result["response"]["request_id"]} for name, result in answers.items()}
    wait_for(lambda: len(billed(stack, batch_id)) >= len(wanted), "the metrics records")
    assert billed(stack, batch_id) == wanted


def make_overdue(stack, work_id):
    """As if 24 hours had passed. A dispatcher sees that when it next starts."""
    ((entry,),) = stack.sql("SELECT entry FROM work WHERE id = :id", id=work_id)
    overdue = json.dumps(json.loads(entry) | {"expires": time.time() * 1000}).encode()
    stack.sql("UPDATE work SET entry = :entry WHERE id = :id", entry=overdue, id=work_id)


def is_queued(stack, work_id):
    return bool(stack.sql("SELECT 1 FROM work WHERE id = :id", id=work_id))
