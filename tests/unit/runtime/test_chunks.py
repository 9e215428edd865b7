import random

from tailrace_runtime.kafka.chunks import CHUNK_BYTES, Assembler, RawRecord, split


def join(parts):
    records = [RawRecord(part.key, part.value, at, 0, part.headers) for at, part in enumerate(parts)]
    return [(message.key, message.value) for message in Assembler().add_all(records)]


def test_parts_are_joined_in_any_order_with_repeats_and_neighbours():
    rng = random.Random(1)
    values = {b"a": rng.randbytes(2 * CHUNK_BYTES + 5), b"b": rng.randbytes(CHUNK_BYTES + 5)}
    parts = [part for key, value in values.items() for part in split(key, value)]
    parts.append(parts[0])
    for _ in range(20):
        rng.shuffle(parts)
        assert dict(join(parts)) == values


def test_two_cuts_of_one_value_share_neither_parts_nor_keys():
    value = random.Random(2).randbytes(CHUNK_BYTES + 5)
    usual, smaller = list(split(b"k", value)), list(split(b"k", value, CHUNK_BYTES - 100))
    assert join([usual[0], smaller[1], smaller[0]]) == [(b"k", value)]
    assert not {part.key for part in usual} & {part.key for part in smaller}
