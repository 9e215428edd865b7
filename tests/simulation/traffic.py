"""The simulated clients. Each makes one request, and notes in a `Call` what it was told."""

import asyncio
import json
from dataclasses import dataclass, field

import orjson

from tests.simulation.scripts import Script, make_script
from tests.simulation.sockets import request
from tests.simulation.tool_loops import follow_loop, loop_script

CHAT = "/v1/chat/completions"
SCRIPTS = 300
BATCH_LINES = 20
# The keys that a chunk and its delta may have. Any other would be a leak.
CHUNK_KEYS = {"id", "object", "created", "model", "choices", "usage", "system_fingerprint", "service_tier"}
DELTA_KEYS = {"role", "content", "reasoning_content", "reasoning", "tool_calls", "refusal"}


@dataclass(eq=False)
class Call:
    name: str
    kind: str
    script: Script
    began: float
    ended: float | None = None
    # The gateway that got the request, and the stream's id if the client learned it.
    gateway: str | None = None
    id: str | None = None
    # This is `completed`, an error's code, `hung up`, or `broken` for a connection that broke.
    outcome: str | None = None
    # A resumable request got an error with this code, and its client then asked for the stream all the same.
    first_error: str | None = None
    text: dict = field(default_factory=dict)
    finishes: list = field(default_factory=list)
    usage: dict | None = None
    # What the client itself found wrong, such as an event that came twice.
    complaints: list = field(default_factory=list)
    events: int = 0
    # These are a tool loop's items.
    output: list = field(default_factory=list)

    def take_events(self, body):
        for event in body.split(b"\n\n")[:-1]:
            if event.startswith(b"id: "):
                number, _, event = event.partition(b"\n")
                if int(number[4:]) != self.events:
                    self.complaints.append(f"event {number} came in place of {self.events}")
                self.events += 1
            if event == b"data: [DONE]":
                self.outcome = self.outcome or "completed"
            elif event.startswith(b"data: "):
                self.take_chunk(orjson.loads(event[6:]))

    def take_chunk(self, chunk):
        if self.outcome:
            self.complaints.append("an event came after the last")
        if "error" in chunk:
            self.outcome = chunk["error"]["code"]
            self.id = self.id or chunk["error"].get("stream_id")
            return
        self.id, self.usage = chunk["id"], chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            delta = choice.get("delta") or choice.get("message") or {}
            if not (chunk.keys() <= CHUNK_KEYS and delta.keys() <= DELTA_KEYS):
                self.complaints.append(f"a chunk has fields that are not the API's: {chunk}")
            pieces = [(name, delta.get(name)) for name in ("content", "reasoning_content")]
            pieces += [item for call in delta.get("tool_calls") or () for item in call["function"].items()]
            for name, piece in pieces:
                if piece:
                    self.text[choice["index"], name] = self.text.get((choice["index"], name), "") + piece
            if choice.get("finish_reason"):
                self.finishes.append(choice["finish_reason"])

    def take_whole(self, body):
        self.take_chunk(body)
        self.outcome = self.outcome or "completed"

    def take_line(self, line):
        """Takes a line of a batch's results, or an answer to a submission."""
        body = (line.get("response") or {}).get("body") or {"error": line["error"]}
        if self.outcome is None:
            self.take_whole(body)
        elif self.kind == "batch line" or (body.get("id") != self.id and "error" not in body):
            self.complaints.append(f"it got a second answer: {body}")


def _code_of(error):
    """The Responses API has one code for all errors of the server, so only the message tells them apart."""
    known = {"Kafka has lost": "events_lost", "was given up": "too_many_attempts"}
    known |= {"budget cannot be checked": "budget_unavailable", "did not start in time": "not_started"}
    return next((code for words, code in known.items() if words in error["message"]), error["message"])


class Traffic:
    def __init__(self, network, gateways, tokenizer):
        self._log, self._scheduler, self._rng = network.log, network.scheduler, network.scheduler.rng
        self._gateways, self._tokenizer = gateways, tokenizer
        self._scripts = [
            make_script(self._rng, tokenizer, is_guarded=network.is_guarded) for _ in range(SCRIPTS)
        ]
        self._plain_scripts = [make_script(self._rng, tokenizer, "text") for _ in range(SCRIPTS // 10)]
        self.calls, self._submitted, self._tasks, self._answers_read = [], {}, set(), {}
        self.has_sent_all = False

    @property
    def is_idle(self):
        return not (self._tasks or any(call.outcome is None for call in self._submitted.values()))

    async def run(self, streams, seconds, only_loops):
        kinds = {
            self._streamed: 56,
            self._unstreamed: 18,
            self._resumable: 12,
            self._hanging_up: 4,
            self._background: 3,
            self._tool_loop: 2,
            self._submission: 6,
            self._batch: 0.25,
        }
        kinds = {self._tool_loop: 1} if only_loops else kinds
        self._reading = asyncio.create_task(self._read_answers())
        # Requests come in small bursts, which the engines' steps then share.
        bursts = int(seconds * 5)
        for burst in range(1, bursts + 1):
            wanted = max(streams * burst // bursts - len(self.calls), 0)
            for client in self._rng.choices(list(kinds), list(kinds.values()), k=wanted):
                task = asyncio.create_task(client())
                self._tasks.add(task)
                task.add_done_callback(self._tasks.remove)
            await asyncio.sleep(self._rng.uniform(0, 0.4))
        self.has_sent_all = True

    def _new_call(self, kind, scripts=None):
        script = self._rng.choice(scripts or self._scripts)
        self.calls.append(Call(f"call-{len(self.calls)}", kind, script, self._scheduler.now))
        return self.calls[-1]

    async def _post(self, call, path, body, headers=None, **behaviour):
        """Like a load balancer, it passes over gateways that take no request."""
        headers = {"X-Request-Id": call.name, **(headers or {})}
        while True:
            if (gateway := self._rng.choice(self._gateways)).process.accept:
                call.gateway, call.began = gateway.name, self._scheduler.now
                response = await request(gateway.process, "POST", path, body, headers, **behaviour)
                if not (response.status == 503 and b"The gateway is not ready" in response.body):
                    call.id = response.headers.get("Tailrace-Stream-Id")
                    return response
            await asyncio.sleep(0.3)

    async def _until_answered(self, method, path, body=b"", headers=None):
        """Tries again as an SDK would, but without a limit."""
        while True:
            response = await request(self._rng.choice(self._gateways).process, method, path, body, headers)
            if response.is_whole and response.status not in (0, 503):
                return response
            await asyncio.sleep(0.5)

    def _end(self, call, response, otherwise="broken"):
        # A client that hangs up may have had all of an error already.
        if response.status not in (0, 200) and response.body.endswith(b"}"):
            call.take_whole(response.json())
        call.outcome, call.ended = call.outcome or otherwise, self._scheduler.now
        if call.outcome == "broken" and response.is_whole:
            call.complaints.append("the answer ended with neither a finish nor an error")

    def _streamed_body(self, call):
        return call.script.chat(stream=True, stream_options={"include_usage": True})

    async def _streamed(self):
        call, slow_for_s = self._new_call("streamed"), self._rng.choice([0, 0, 0, 2])
        response = await self._post(call, CHAT, self._streamed_body(call), slow_for_s=slow_for_s)
        call.take_events(response.body)
        self._end(call, response)

    async def _hanging_up(self):
        call = self._new_call("streamed")
        response = await self._post(
            call, CHAT, self._streamed_body(call), hang_up_after_s=self._rng.random() ** 3
        )
        call.take_events(response.body)
        self._end(call, response, "hung up")

    async def _unstreamed(self):
        call = self._new_call("unstreamed")
        response = await self._post(call, CHAT, call.script.chat())
        if response.status == 200 and response.is_whole:
            call.take_whole(response.json())
        self._end(call, response)

    async def _resumable(self):
        call, rng = self._new_call("resumable"), self._rng
        patience_s = rng.choice([None, rng.uniform(0.05, 2)])
        headers = {"Tailrace-Resumable": "true"}
        response = await self._post(
            call, CHAT, self._streamed_body(call), headers, hang_up_after_s=patience_s
        )
        call.take_events(response.body)
        if not call.id:
            self._end(call, response, "hung up" if patience_s else "broken")
            return
        if response.status == 503 and response.body.endswith(b"}"):
            call.first_error = response.json()["error"]["code"]
        while not call.outcome and response.status in (0, 200, 503):
            await asyncio.sleep(rng.random())
            last = {"Last-Event-ID": call.events - 1} if call.events else {}
            patience_s = rng.choice([None, None, rng.uniform(0.05, 2)])
            server = rng.choice(self._gateways).process
            response = await request(
                server, "GET", f"/v1/streams/{call.id}", b"", last, hang_up_after_s=patience_s
            )
            call.take_events(response.body)
        self._end(call, response)

    async def _background(self):
        call = self._new_call("background", self._plain_scripts)
        body = {"model": "m", "input": "Go", "background": True, **call.script.fields}
        response = await self._post(call, "/v1/responses", body)
        while response.status == 200 and response.is_whole:
            answer = response.json()
            call.id = answer["id"]
            if answer["status"] not in ("queued", "in_progress"):
                call.outcome = _code_of(answer["error"]) if answer["error"] else answer["status"]
                texts = [part["text"] for item in answer["output"] for part in item["content"]]
                call.text, call.finishes = {(0, "content"): "".join(texts)}, ["stop"]
                call.usage = {"completion_tokens": (answer["usage"] or {}).get("output_tokens")}
                break
            await asyncio.sleep(min(self._scheduler.now - call.began + 1, 8))
            response = await self._until_answered("GET", f"/v1/responses/{call.id}")
        self._end(call, response)

    async def _tool_loop(self):
        script = loop_script(self._rng, self._tokenizer, f"call-{len(self.calls)}")
        call = self._new_call(self._rng.choice(["loop", "queued loop"]), [script])
        answer = await follow_loop(call, self._gateways, self._rng)
        call.outcome, call.ended = (
            _code_of(answer["error"]) if answer["error"] else answer["status"],
            self._scheduler.now,
        )
        call.output, call.finishes = answer.get("output", []), ["stop"]
        call.usage = {"completion_tokens": (answer.get("usage") or {}).get("output_tokens")}

    def _line(self, call):
        return json.dumps({"custom_id": call.name, "url": CHAT, "body": call.script.chat()}).encode()

    async def _submission(self):
        call = self._new_call("submission")
        self._submitted[call.name] = call
        self._rng.choice(self._log.topics["tailrace.submissions"]).append([(None, self._line(call), 0, ())])

    async def _read_answers(self):
        while True:
            await asyncio.sleep(1)
            for partition in self._log.topics["tailrace.answers"]:
                for record in partition.records[self._answers_read.get(partition, 0) :]:
                    line = orjson.loads(record.value)
                    call = self._submitted[line["custom_id"]]
                    call.take_line(line)
                    call.ended = call.ended or self._scheduler.now
                self._answers_read[partition] = len(partition.records)

    async def _batch(self):
        calls = {call.name: call for call in (self._new_call("batch line") for _ in range(BATCH_LINES))}
        fields = {
            b'name="purpose"': b"batch",
            b'name="file"; filename="a"': b"\n".join(map(self._line, calls.values())),
        }
        form = b"".join(
            b"--X\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % item for item in fields.items()
        )
        headers = {"Content-Type": "multipart/form-data; boundary=X"}
        file = (await self._until_answered("POST", "/v1/files", form + b"--X--\r\n", headers)).json()
        wanted = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
        batch = (await self._until_answered("POST", "/v1/batches", wanted)).json()
        while batch["status"] not in ("completed", "failed", "expired"):
            await asyncio.sleep(3)
            batch = (await self._until_answered("GET", f"/v1/batches/{batch['id']}")).json()
        for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            for line in (await self._until_answered("GET", f"/v1/files/{file_id}/content")).body.splitlines():
                calls[(line := json.loads(line))["custom_id"]].take_line(line)
        for call in calls.values():
            # A batch that was created twice may exist twice. Only the one that the client knows counts.
            call.gateway, call.ended = batch["id"], self._scheduler.now
            call.outcome = call.outcome or f"no result in a {batch['status']} batch"
