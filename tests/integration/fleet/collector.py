"""Receives spans over OTLP's HTTP protocol, as a collector does."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.harness import wait_for


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies, self.spans = [], []
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": 50,
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def trace(self, trace_id, *names):
        """Its spans by name, once those are among them."""

        def complete():
            found = {span.name: span for span in self.spans if span.trace_id == trace_id}
            return found if set(names) <= set(found) else None

        return wait_for(complete, f"the spans {names}")

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = _plain(batch.resource.attributes)["service.name"]
            self.server.spans += [_read(span, service) for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def _read(span, service):
    return SimpleNamespace(
        name=span.name,
        service=service,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        failed=span.status.code == span.status.STATUS_CODE_ERROR,
        attributes=_plain(span.attributes),
    )


def _plain(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}
