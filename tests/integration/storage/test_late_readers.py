"""Readers who join a stored stream just as it ends."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.harness import wait_for
from tests.integration.storage.support import respond
from tests.system.faults.stacks import frozen


def test_one_who_catches_only_a_repeated_event_gets_the_rest_from_the_database(site):
    made = respond(site.ann, "Whole.")
    ((ended_ms, result),) = site.sql("SELECT ended_ms, result FROM streams WHERE id = :id", id=made)
    set_result = "UPDATE streams SET ended_ms = :t, result = :result WHERE id = :id"

    def entry_types():
        entries = (entry for frame in site.values("tokens") for entry in frame["entries"])
        return [entry["type"] for entry in entries if entry.get("id") == made]

    site.sql(set_result, t=None, result=None, id=made)
    with ThreadPoolExecutor(1) as pool:
        with frozen(site.pipelines[0]):
            opening = pool.submit(site.ann.responses.retrieve, made, stream=True)
            wait_for(lambda: "watched" in entry_types(), "the gateway to ask the pipeline")
            repeat = json.dumps({"v": 1, "events": [[made, 0, 0, "start", None]]}).encode()
            for lane in range(2):
                site.produce("clean", repeat, partition=lane)
            events = opening.result()
            site.sql(set_result, t=ended_ms, result=result, id=made)
        *_, last = events
    assert (last.type, last.response.output_text) == ("response.completed", "Whole.")
