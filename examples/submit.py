"""Asks questions through Kafka, with no HTTP and nothing of Tailrace's: `pip install confluent-kafka`.

python examples/submit.py --kafka 127.0.0.1:9092 --model MODEL "What is a weir?" "And a sluice?"
"""

import argparse
import json
import uuid

from confluent_kafka import Consumer, Producer, TopicPartition

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--kafka", default="127.0.0.1:9092")
parser.add_argument("--prefix", default="tailrace")
parser.add_argument("--model", required=True)
parser.add_argument("questions", nargs="+")
args = parser.parse_args()

# Start at the answers' present end, before anything is asked.
answers = f"{args.prefix}.answers"
consumer = Consumer({"bootstrap.servers": args.kafka, "group.id": "example", "enable.auto.commit": False})
partitions = consumer.list_topics(answers, timeout=10).topics[answers].partitions
ends = {number: consumer.get_watermark_offsets(TopicPartition(answers, number))[1] for number in partitions}
consumer.assign([TopicPartition(answers, number, end) for number, end in ends.items()])

waiting = {str(uuid.uuid4()): question for question in args.questions}
producer = Producer({"bootstrap.servers": args.kafka, "enable.idempotence": True})
for custom_id, question in waiting.items():
    body = {"model": args.model, "messages": [{"role": "user", "content": question}], "max_tokens": 64}
    line = {"custom_id": custom_id, "url": "/v1/chat/completions", "body": body}
    producer.produce(f"{args.prefix}.submissions", json.dumps(line))
producer.flush()

while waiting:
    if (record := consumer.poll(1)) is None or record.error():
        continue
    answer = json.loads(record.value())
    # It may be another's, or a repeat.
    if (question := waiting.pop(answer["custom_id"], None)) is None:
        continue
    if answer["error"]:
        print(f"{question}\n  failed: {answer['error']['message']}")
    else:
        print(f"{question}\n  {answer['response']['body']['choices'][0]['message']['content']}")
consumer.close()
