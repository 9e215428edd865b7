"""The gateway's Prometheus metrics. Anyone may read them, so no label names a team."""

from prometheus_client import Counter, Gauge

from tailrace_runtime.service.metrics import BulkHistogram

RESPONSES = Counter(
    "tailrace_http_responses",
    "HTTP responses begun. A stream that fails later counts as 200.",
    ["route", "status"],
)
REFUSALS = Counter("tailrace_refusals", "Requests that were answered with an error.", ["status", "code"])
EXPECTED_CACHED = Counter(
    "tailrace_gateway_expected_cached_tokens", "Prompt tokens that routing believed to be cached.", ["model"]
)
STREAMS = Gauge("tailrace_gateway_streams", "Streams that this gateway started, and that have not ended.")
MEMBERS = Gauge("tailrace_live_members", "Processes whose heartbeats this gateway hears.", ["role"])
READY = Gauge("tailrace_gateway_ready", "1 while this gateway would serve a request.")
START = BulkHistogram("tailrace_gateway_start_seconds", "From a request's arrival until its answer begins.")
DURATION = BulkHistogram(
    "tailrace_gateway_request_seconds", "From a request's arrival until its stream ends."
)
MIRRORS = Counter(
    "tailrace_mirrors",
    "Requests that were drawn for mirroring, by what became of them.",
    ["route", "outcome"],
)
BAD_ROUTES_FILE = Gauge("tailrace_bad_routes_file", "1 while the routes file is missing or has a mistake.")
BAD_KEYS_FILE = Gauge("tailrace_bad_keys_file", "1 while the keys file is missing or has a mistake.")
BAD_PRICES_FILE = Gauge("tailrace_bad_prices_file", "1 while the prices file is missing or has a mistake.")
BAD_MCP_SERVERS_FILE = Gauge(
    "tailrace_bad_mcp_servers_file", "1 while the file of MCP servers is missing or has a mistake."
)
MCP_CALLS = Counter("tailrace_mcp_calls", "Calls of MCP tools, by how they ended.", ["server", "outcome"])
BAD_GUARDS_FILE = Gauge("tailrace_bad_guards_file", "1 while the guards file is missing or has a mistake.")
