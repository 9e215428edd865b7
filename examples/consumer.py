"""Adds up each API key's tokens from the metrics topic. It needs only `pip install aiokafka`.

python examples/consumer.py 127.0.0.1:9092 usage.db

Records can come twice: after a crash of Tailrace, and after a crash of this program between storing a batch
and committing its offsets. The table's primary key makes both harmless.
"""

import argparse
import asyncio
import contextlib
import json
import sqlite3
import sys

from aiokafka import AIOKafkaConsumer

TABLE = (
    "CREATE TABLE IF NOT EXISTS usage (request_id PRIMARY KEY, key_name, prompt_tokens, completion_tokens)"
)
INSERT = "INSERT OR IGNORE INTO usage VALUES (:request_id, :key_name, :prompt_tokens, :completion_tokens)"
TOTALS = "SELECT key_name, count(*), sum(prompt_tokens), sum(completion_tokens) FROM usage GROUP BY key_name"


def store(db: sqlite3.Connection, value: bytes) -> None:
    record = json.loads(value)
    if record["v"] != 1:
        raise ValueError(f"version {record['v']}")
    if not (record["replayed"] or record.get("mirror_of")):
        db.execute(INSERT, record)


async def consume(kafka: str, topic: str, group: str, db: sqlite3.Connection) -> None:
    consumer = AIOKafkaConsumer(
        topic, bootstrap_servers=kafka, group_id=group, auto_offset_reset="earliest", enable_auto_commit=False
    )
    async with consumer:
        while True:
            if not (batches := await consumer.getmany(timeout_ms=1000)):
                continue
            with db:
                for message in (message for batch in batches.values() for message in batch):
                    try:
                        store(db, message.value)
                    except (ValueError, LookupError, TypeError, sqlite3.ProgrammingError) as error:
                        print(f"Skipping {message.partition}/{message.offset}: {error!r}", file=sys.stderr)
            await consumer.commit()
            for key, requests, prompt, completion in db.execute(TOTALS):
                print(f"{key or '(no key)'}: {requests} requests, {prompt} + {completion} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kafka", help="HOST:PORT")
    parser.add_argument("database", help="An SQLite file.")
    parser.add_argument("--topic", default="tailrace.metrics")
    parser.add_argument("--group", default="usage-example")
    args = parser.parse_args()
    with contextlib.closing(sqlite3.connect(args.database)) as db, contextlib.suppress(KeyboardInterrupt):
        db.execute(TABLE)
        asyncio.run(consume(args.kafka, args.topic, args.group, db))
