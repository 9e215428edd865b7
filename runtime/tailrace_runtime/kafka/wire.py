"""The two requests of every engine step, packed directly. A test holds them to aiokafka's encoding."""

import struct
from collections.abc import Iterator

# API key and version.
PRODUCE = (0, 7)
FETCH = (1, 11)
# Where an answer's body begins, after its size and correlation id.
BODY = 8
ACK_TIMEOUT_MS = 10_000

_SHORT, _INT, _TWO_INTS = struct.Struct(">h"), struct.Struct(">i"), struct.Struct(">ii")
_PRODUCE_START = struct.Struct(">hhii")
_PRODUCED = struct.Struct(">ihqqq")
_FETCH_START, _FETCH_END = struct.Struct(">iiiibiii"), struct.Struct(">iiiqqiih")
_FETCHED_START, _FETCHED_PARTITION = struct.Struct(">ihii"), struct.Struct(">iihqqqi")


def string(text: str) -> bytes:
    data = text.encode()
    return _SHORT.pack(len(data)) + data


def produce_request(batches: dict[str, list[tuple[int, bytes]]]) -> bytes:
    """With acks=all, outside any transaction."""
    parts = [_PRODUCE_START.pack(-1, -1, ACK_TIMEOUT_MS, len(batches))]
    for topic, lanes in batches.items():
        parts += string(topic), _INT.pack(len(lanes))
        for lane, batch in lanes:
            parts += _TWO_INTS.pack(lane, len(batch)), batch
    return b"".join(parts)


def produced(answer: bytes) -> Iterator[tuple[str, int, int, int]]:
    """Topic, partition, error code and first offset."""
    at = BODY + 4
    for _ in range(_INT.unpack_from(answer, BODY)[0]):
        name_end = at + 2 + _SHORT.unpack_from(answer, at)[0]
        topic, at = answer[at + 2 : name_end].decode(), name_end + 4
        for _ in range(_INT.unpack_from(answer, name_end)[0]):
            lane, error_code, offset, _, _ = _PRODUCED.unpack_from(answer, at)
            at += _PRODUCED.size
            yield topic, lane, error_code, offset


def fetch_request(topic: str, lane: int, offset: int, wait_ms: int, max_bytes: int) -> bytes:
    """Of one partition, as a consumer, with no fetch session, epoch or rack."""
    start = _FETCH_START.pack(-1, wait_ms, 1, max_bytes, 0, 0, -1, 1)
    return start + string(topic) + _FETCH_END.pack(1, lane, -1, offset, -1, max_bytes, 0, 0)


def fetched(answer: bytes) -> tuple[int, int, bytes]:
    """Error code, the partition's end, and record batches. The end is -1 if a quota held them back."""
    _, error_code, _, topics = _FETCHED_START.unpack_from(answer, BODY)
    if error_code or not topics:
        return error_code, -1, b""
    at = BODY + _FETCHED_START.size
    at += 2 + _SHORT.unpack_from(answer, at)[0]
    _, _, error_code, end, _, _, aborted = _FETCHED_PARTITION.unpack_from(answer, at)
    # Past the aborted transactions, the preferred replica and the size of the batches.
    return error_code, end, answer[at + _FETCHED_PARTITION.size + 16 * max(aborted, 0) + 8 :]
