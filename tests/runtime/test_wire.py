"""The directly packed requests, against aiokafka's encoding of the same."""

from aiokafka.protocol.fetch import FetchRequest, FetchRequest_v11, FetchResponse_v11
from aiokafka.protocol.produce import ProduceRequest_v7, ProduceResponse_v7

from tailrace_runtime.kafka import wire

HEADER = bytes(wire.BODY)


def test_produce():
    batches = {"a.tokens": [(0, b"one"), (7, b"")], "b": [(1023, b"three")]}
    expected = ProduceRequest_v7(None, -1, wire.ACK_TIMEOUT_MS, list(batches.items()))
    assert wire.produce_request(batches) == expected.encode()

    answer = ProduceResponse_v7(
        [("a", [(0, 0, 1 << 40, -1, 0), (7, 6, -1, -1, 0)]), ("bb", [(2, 0, 5, 9, 9)])], 3
    )
    assert list(wire.produced(HEADER + answer.encode())) == [
        ("a", 0, 0, 1 << 40),
        ("a", 7, 6, -1),
        ("bb", 2, 0, 5),
    ]


def test_fetch():
    expected = FetchRequest(500, 1, 4096, 0, [("a.clean", [(3, 1 << 40, 4096)])]).build(FetchRequest_v11)
    assert wire.fetch_request("a.clean", 3, 1 << 40, 500, 4096) == expected.encode()

    for aborted in (None, [], [(1, 2), (3, 4)]):
        answer = FetchResponse_v11(0, 0, 0, [("a.clean", [(3, 6, 99, 98, 1, aborted, -1, b"batches")])])
        assert wire.fetched(HEADER + answer.encode()) == (6, 99, b"batches")
    throttled = FetchResponse_v11(250, 0, 0, [])
    assert wire.fetched(HEADER + throttled.encode()) == (0, -1, b"")
