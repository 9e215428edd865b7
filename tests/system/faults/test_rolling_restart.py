"""SIGTERM drains any service."""

import json

from tests.system.faults.audit import assert_unharmed
from tests.system.faults.scripts import filler, make_scripts
from tests.system.faults.stacks import busiest


def test_a_rolling_restart_under_load_fails_no_request(pairs, clients):
    clients.keep_busy(make_scripts(tokens=30))
    for services in zip(pairs.engines, pairs.pipelines, pairs.gateways, strict=True):
        for service in services:
            service.terminate(wait=False)
        assert [service.wait() for service in services] == [0, 0, 0]
        for service in services:
            service.restart()
        pairs.wait_ready()
    records = assert_unharmed(clients)
    assert not any(call.reconnects for call in records)


def test_what_outlasts_an_engines_drain_moves_on(pairs, clients):
    call = clients.start(clients.rehearse([filler(200)])[0]).wait_started()
    assert busiest(pairs, "engines").terminate() == 0
    assert assert_unharmed(clients)[call]["attempts"] == 2
    frames = [json.loads(record.value) for record in pairs.records("tokens") if b'"fenced"' in record.value]
    entries = [entry for frame in frames for entry in frame["entries"]]
    assert [one["reason"] for one in entries if one["type"] == "fenced" and one["id"] == call.id] == ["left"]
