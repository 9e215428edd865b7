"""How Tailrace treats the options of vLLM's HTTP server, which it replaces."""

# These options switch on what is always on here, or tune a log or a page that does not exist.
HARMLESS = frozenset(
    {
        "anthropic-disabled-thinking-effort",
        "api-server-count",
        "chat-template-content-format",
        "disable-access-log-for-endpoints",
        "disable-fastapi-docs",
        "disable-uvicorn-access-log",
        "enable-auto-tool-choice",
        "enable-flash-late-interaction",
        "enable-log-deltas",
        "enable-log-outputs",
        "enable-offline-docs",
        "enable-prompt-tokens-details",
        "enable-request-id-headers",
        "enable-server-load-tracking",
        "enable-tokenizer-info-endpoint",
        "exclude-tools-when-tool-choice-none",
        "fingerprint-mode",
        "fingerprint-value",
        "h11-max-header-count",
        "h11-max-incomplete-event-size",
        "log-error-stack",
        "max-log-len",
        "trust-request-mm-kwargs",
        "uvicorn-log-level",
    }
)

_REFUSED = {
    "Give it to `tailrace gateway` or `tailrace up`: an engine serves no clients.": (
        *("host", "port", "api-key", "allowed-origins"),
    ),
    "Let a proxy in front of the gateway do that.": (
        *(
            "ssl-keyfile",
            "ssl-certfile",
            "ssl-ca-certs",
            "ssl-cert-reqs",
            "ssl-ciphers",
            "enable-ssl-refresh",
        ),
        *("root-path", "middleware", "uds"),
    ),
    "Use --allowed-origins, which allows every method and header, and no cookies.": (
        *("allow-credentials", "allowed-methods", "allowed-headers"),
    ),
    "Run `vllm serve --headless` itself on the other nodes, or attach to it with --engine upstream.": (
        "headless",
    ),
    "Run one engine for each replica: the gateway balances them.": (
        *("data-parallel-supervisor-port", "dp-supervisor-probe-interval-s"),
        *("dp-supervisor-probe-timeout-s", "dp-supervisor-probe-failure-threshold"),
    ),
    "Add a format through the `tailrace.formats` entry point: see docs/parsing.md.": ("tool-parser-plugin",),
    "Use --keep-alive.": ("sse-keep-alive-interval",),
    "Ask for that in each request.": (
        *("return-tokens-as-token-ids", "enable-force-include-usage", "tool-strict-level"),
    ),
    "Each request's timings are on the metrics topic.": ("enable-per-request-metrics",),
    "Tailrace has nothing like it.": (
        *("trust-request-chat-template", "reasoning-effort-map", "response-role", "tool-server"),
        *(
            "cohere-is-reasoning-model",
            "cohere-format",
            "tokens-only",
            "enable-scale-out",
            "grpc",
            "grpc-port",
        ),
    ),
}


def why_refused(name: str) -> str | None:
    """Return advice on what to do instead of a refused option. `name` has no leading dashes."""
    return next((advice for advice, names in _REFUSED.items() if name in names), None)
