"""Log lines, as text or JSON. Pass `extra={"fields": {...}}`; values are always quoted."""

import json
import logging
import sys
from datetime import UTC, datetime

from tailrace_runtime.service.settings import ServiceSettings

# These loggers report every step of a rebalance or an election, at levels up to error.
_CHATTY = ("aiokafka", "faust", "mode", "tailrace_pipeline.faust.app", "tailrace_pipeline.topology")


class _Formatter(logging.Formatter):
    def __init__(self, role: str, as_json: bool) -> None:
        super().__init__()
        self._role, self._as_json = role, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"time": time, "level": level, "service": self._role, "message": message, **fields}
            return json.dumps({**line, "exception": trace} if trace else line, default=str)
        text = f"{time} {level} {self._role}: {message}"
        if fields:
            text += " " + json.dumps(fields, default=str)
        return f"{text}\n{trace}" if trace else text


def configure_logs(role: str, settings: ServiceSettings) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(role, settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for name in ("tailrace", "tailrace_agents", "tailrace_gateway", "tailrace_pipeline", "tailrace_runtime"):
        logging.getLogger(name).setLevel(settings.log_level.upper())
    # Their lines may quote a tool's result or a credential. A call that fails says why in its own item.
    for name in ("mcp", "client", "httpx2"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.INFO if settings.log_level == "debug" else logging.CRITICAL)
