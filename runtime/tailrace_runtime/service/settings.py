"""Every option of every service. The command line and the environment variables derive from these."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from tailrace_schemas.records.ids import MAX_LANES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The context length that lets vLLM take the longest one that fits its memory.
AUTO_LENGTH = -1
# Each name has two options: one ends in `_hours`, and one in `_minutes`.
RETENTIONS = ("retention", "store_retention", "metrics_retention")
BACKSTOP_HOURS = 24
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _context_length(value: Any) -> Any:
    """Parse a context length as vLLM does: `32k` is 32,000 and `32K` is 32,768."""
    text = str(value).strip()
    if text.lower() == "auto":
        return AUTO_LENGTH
    if text in ("0", "1"):
        raise ValueError("a context has at least 2 tokens")
    short = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmgKMG])", text)
    return int(Decimal(short[1]) * _MULTIPLES[short[2]]) if short else value


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _database_url(url: SecretStr | None) -> SecretStr | None:
    if url and not re.match(r"sqlite:///(?!:memory:).|postgres(ql)?://", url.get_secret_value()):
        raise ValueError("it must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME")
    return url


JsonOption: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_from_json)]
FilesUrl: TypeAlias = Annotated[str | None, Field(pattern=r"^(file:///|s3://).")]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), allow_inf_nan=False)


class KafkaSettings(Settings):
    kafka: str = Field(default="127.0.0.1:9092", description="Brokers, as HOST:PORT[,HOST:PORT].")
    kafka_wait: float = Field(default=60, gt=0, description="Seconds to wait at start for Kafka and topics.")
    kafka_security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        default="PLAINTEXT", description="How to connect to the brokers."
    )
    kafka_ca_file: Path | None = Field(default=None, description="CA certificates (default: the system's).")
    kafka_cert_file: Path | None = Field(default=None, description="Client certificate, for mutual TLS.")
    kafka_key_file: Path | None = Field(default=None, description="The client certificate's key.")
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = Field(
        default="PLAIN", description="SASL mechanism."
    )
    kafka_username: str | None = Field(default=None, description="SASL user.")
    kafka_password: SecretStr | None = Field(default=None, description="SASL password.")
    kafka_oauth_token_url: str | None = Field(
        default=None,
        pattern=r"^https?://[^/@\s]+(/\S*)?$",
        description="OIDC token endpoint, for OAUTHBEARER.",
    )
    kafka_oauth_client_id: str | None = Field(default=None, description="The client id at that endpoint.")
    kafka_oauth_client_secret: SecretStr | None = Field(default=None, description="The OIDC client secret.")
    kafka_oauth_scope: str | None = Field(default=None, description="The scope to ask for.")
    kafka_oauth_extension: list[Annotated[str, Field(pattern=r"^[A-Za-z]+=[ -~]+$")]] = Field(
        default=[], description="SASL extensions to send with the token, each NAME=VALUE."
    )
    kafka_aws_region: str | None = Field(
        default=None,
        pattern=r"^[a-z0-9-]+$",
        description="Sign OAUTHBEARER tokens for AWS MSK's IAM in this region.",
    )
    max_unsent_bytes: int = Field(
        default=64 << 20,
        ge=1024,
        description="Most bytes to buffer while Kafka does not accept writes.",
    )
    prefix: str = Field(
        default="tailrace", pattern=r"^[A-Za-z0-9._-]{1,200}$", description="Prefix of topic and group names."
    )
    lanes: int = Field(default=8, ge=1, le=MAX_LANES, description="Partitions of new topics.")
    replication_factor: int | None = Field(
        default=None, ge=1, description="Replicas of new topics (default: 3, or fewer with fewer brokers)."
    )
    retention_hours: float = Field(
        default=1, ge=0, description="How long a new cluster's log keeps a stream after its end."
    )
    metrics_retention_hours: float = Field(default=2160, gt=0, description="New metrics topic's retention.")
    store_retention_hours: float = Field(
        default=720, gt=0, description="How long stored and resumable streams can be read."
    )
    retention_minutes: float | None = Field(default=None, ge=0, description="Replaces --retention-hours.")
    metrics_retention_minutes: float | None = Field(
        default=None, gt=0, description="Replaces --metrics-retention-hours."
    )
    store_retention_minutes: float | None = Field(
        default=None, gt=0, description="Replaces --store-retention-hours."
    )

    @model_validator(mode="after")
    def _minutes_to_hours(self) -> Self:
        """Convert retentions given in minutes to hours, so that other code reads only the hours."""
        for name in RETENTIONS:
            if (minutes := getattr(self, f"{name}_minutes")) is not None:
                object.__setattr__(self, f"{name}_hours", minutes / 60)
        return self

    @property
    def backstop_hours(self) -> float:
        """Return how long Kafka itself keeps the records of new stream topics, if nothing trims them."""
        return max(self.retention_hours, BACKSTOP_HOURS)

    @property
    def named_retentions(self) -> list[str]:
        return [name for name in RETENTIONS if {f"{name}_hours", f"{name}_minutes"} & self.model_fields_set]


class DatabaseSettings(KafkaSettings):
    database_url: Annotated[SecretStr | None, AfterValidator(_database_url)] = Field(
        default=None,
        description="sqlite:///PATH or postgresql://… (default with Kafka on this machine: a SQLite file).",
    )


class ServiceSettings(KafkaSettings):
    log_level: Literal["debug", "info", "warning", "error"] = Field(default="info", description="Log level.")
    log_format: Literal["text", "json"] = Field(default="text", description="Log format.")
    heartbeat_timeout: float = Field(
        default=5, ge=1, description="Seconds of silence after which an engine or gateway counts as dead."
    )
    engine_wait: float = Field(
        default=30, ge=0, description="Seconds that a request waits while its model has no engine."
    )
    drain_timeout: float = Field(
        default=30, ge=0, description="Seconds that running streams get to finish after SIGTERM."
    )


class WorkerSettings(ServiceSettings):
    status_host: str = Field(default="127.0.0.1", description="Address of /health, /ready and /metrics.")
    status_port: int = Field(default=0, ge=0, le=65535, description="Status port (default: any free).")


class PipelineSettings(WorkerSettings, DatabaseSettings):
    max_attempts: int = Field(default=3, ge=1, description="Engine deaths after which a request fails.")
    static_membership: bool = Field(
        default=True, description="After a kill and a restart, take the dead worker's lanes at once."
    )


class StreamSettings(ServiceSettings, DatabaseSettings):
    """Settings of the services that start streams: gateways and dispatchers."""

    api_key: list[SecretStr] = Field(default=[], description="API keys, each KEY or NAME=KEY.")
    api_keys_file: Path | None = Field(default=None, description="TOML file of named keys and their limits.")
    admin_key: SecretStr | None = Field(default=None, description="The operator's secret.")
    prices_file: Path | None = Field(default=None, description="TOML file of prices by model.")
    oidc_issuer: str | None = Field(
        default=None, pattern=r"^https?://[^/@\s]+(/\S*)?$", description="Accept this issuer's JWTs as keys."
    )
    oidc_audience: str | None = Field(default=None, description="The `aud` that those tokens must have.")
    oidc_team_claim: str = Field(default="team", description="Their claim that names the team.")
    guards_file: Path | None = Field(default=None, description="TOML file of rules for input and output.")
    mcp_servers_file: Path | None = Field(default=None, description="TOML file of the MCP servers to allow.")
    routes_file: Path | None = Field(default=None, description="TOML file of aliases, weights and mirrors.")
    shared_limits: bool = Field(default=False, description="Count a key's limits across all gateways.")
    files_url: FilesUrl = Field(
        default=None, description="Store for files and batches: file:///FOLDER or s3://BUCKET/PREFIX."
    )
    allowed_media_domains: list[str] = Field(
        default=[], description="Hosts from which images are fetched. Without any, only data: URLs work."
    )
    max_images: int = Field(default=64, ge=0, description="Most images in one prompt.")
    max_image_bytes: int = Field(default=20 << 20, ge=1, description="Largest image file.")
    max_image_pixels: int = Field(default=1 << 25, ge=1, le=1 << 26, description="Largest image, in pixels.")
    request_timeout: float = Field(default=3600, gt=0, description="A stream's deadline, in seconds.")
    max_concurrent_requests: int = Field(default=4096, ge=1, description="Most open requests; then 429.")
    max_body_bytes: int = Field(default=32 << 20, ge=1024, description="Largest request body.")
    max_held_bytes: int | None = Field(
        default=None,
        ge=1 << 20,
        description="Memory for all requests and answers (default: 32 largest bodies, at least 1 GiB).",
    )
    routing: Literal["soonest", "conversation", "round-robin"] = Field(
        default="soonest",
        description="Pick the engine with the soonest first token, by a conversation's hash, or in turn.",
    )
    split_prefill_tokens: int = Field(
        default=1024, ge=1, description="Fewest uncached prompt tokens that go to a prefill engine."
    )
    trust_special_tokens: bool = Field(
        default=False, description="Let the text of users and tools open and close turns of the prompt."
    )

    @model_validator(mode="after")
    def _check_timeout(self) -> Self:
        if self.request_timeout >= (backstop_s := self.backstop_hours * 3600):
            raise ValueError(
                f"--request-timeout must be shorter than Kafka keeps records, {backstop_s:g} s, "
                "or streams could not recover; raise --retention-hours"
            )
        return self

    @model_validator(mode="after")
    def _check_issuer(self) -> Self:
        if bool(self.oidc_issuer) != bool(self.oidc_audience):
            raise ValueError("--oidc-issuer and --oidc-audience need each other")
        return self

    @property
    def asks_for_keys(self) -> bool:
        return bool(self.api_key or self.api_keys_file or self.admin_key or self.oidc_issuer)


class GatewaySettings(StreamSettings):
    host: str = Field(default="127.0.0.1", description="Address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="Port to listen on.")
    workers: int = Field(default=1, ge=1, le=64, description="Processes that share the port.")
    allowed_origins: list[str] = Field(default=[], description="Origins that browsers may call from, or *.")
    keep_alive: float = Field(default=15, gt=0, description="Seconds of quiet before a keep-alive event.")
    stall_timeout: float = Field(
        default=60, gt=0, description="Seconds after which a client that reads nothing is disconnected."
    )


class DispatcherSettings(StreamSettings, WorkerSettings):
    queued_models: list[str] = Field(
        default=[], description="Model names for which work may be queued before any engine has served them."
    )


class EngineSettings(WorkerSettings):
    model: str = Field(default=DEFAULT_MODEL, description="A Hugging Face name, or a folder.")
    engine: Literal["auto", "vllm", "transformers", "upstream", "script"] = Field(
        default="auto", description="`auto` is vllm where vLLM and a GPU are present, else transformers."
    )
    role: Literal["both", "prefill", "decode"] = Field(
        default="both", description="A prefill engine reads long prompts, and hands them to decode engines."
    )
    served_model_name: list[str] = Field(default=[], description="Names for clients (default: --model).")
    model_version: str | None = Field(
        default=None,
        pattern=r"^[^\x00-\x1f]{1,200}$",
        description="Streams move only between engines of one version (default: a hash of the weights).",
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        default="auto", description="`auto` is pooling for sentence-transformers' models and classifiers."
    )
    harmless_labels: list[str] = Field(
        default=[], description="A classifier's labels that flag no text (default: safe, ok and the like)."
    )
    lora_modules: list[str] = Field(default=[], description="Adapters to serve, each NAME=PATH.")
    mm_processor_kwargs: JsonOption = Field(default={}, description="JSON: options of the image processor.")
    revision: str | None = Field(default=None, description="Branch, tag or commit of the model.")
    tokenizer: str | None = Field(default=None, description="Where the tokenizer is, if not with the model.")
    tokenizer_revision: str | None = Field(
        default=None, description="Branch, tag or commit of the tokenizer."
    )
    tokenizer_mode: str = Field(
        default="auto", description="As in vLLM: `mistral`, `deepseek_v32`, `deepseek_v4`, `kimi_k3` or `hf`."
    )
    hf_token: SecretStr | None = Field(default=None, description="Hugging Face token (default: HF_TOKEN).")
    download_dir: str | None = Field(default=None, description="Model folder (default: the HF cache).")
    tool_call_parser: str | None = Field(
        default=None, description="Tool format, or `none` (default: read from the chat template)."
    )
    reasoning_parser: str | None = Field(
        default=None, description="Reasoning format, or `none` (default: read from the chat template)."
    )
    chat_template: str | None = Field(default=None, description="A Jinja file, or the template itself.")
    default_chat_template_kwargs: JsonOption = Field(
        default={}, description="JSON: variables of the chat template, for requests that do not set them."
    )
    generation_config: str = Field(
        default="auto",
        description="Sampling defaults: `auto` for the model's, `vllm` for neutral ones, or a folder.",
    )
    override_generation_config: JsonOption = Field(
        default={}, description="JSON: sampling defaults to change. `max_new_tokens` caps all answers."
    )
    max_model_len: Annotated[
        Annotated[int, Field(ge=AUTO_LENGTH)] | None, BeforeValidator(_context_length)
    ] = Field(default=None, description="Context length, such as 8192, 32K or auto (default: the model's).")
    max_logprobs: int = Field(default=20, ge=-1, description="Most alternatives for a token; -1 for 1,024.")
    max_num_seqs: int | None = Field(default=None, ge=1, description="Largest batch.")
    max_held_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Tokens in the cache of transformers (default: by free memory), or of upstream.",
    )
    max_queue: int = Field(default=4096, ge=1, description="Most choices running or waiting; then 429.")
    progress_timeout: float = Field(
        default=60, gt=0, description="Seconds with work and no progress after which the engine exits."
    )
    grammar_timeout: float = Field(
        default=30,
        gt=0,
        description="Seconds that an idle vLLM may compile a grammar; then its request fails.",
    )
    frame_interval: float = Field(
        default=1 / 32, ge=0, le=1, description="Seconds between a busy engine's frames of tokens."
    )
    dtype: str = Field(default="auto", description="Data type of the weights.")
    trust_remote_code: bool = Field(default=False, description="Run code that comes with the model.")
    upstream_url: str | None = Field(default=None, description="The `vllm serve` that `upstream` uses.")
    upstream_api_key: SecretStr | None = Field(default=None, description="The upstream server's API key.")
    script_text: str | None = Field(default=None, description="What the script engine says by default.")
    script_cache_tokens: int = Field(default=0, ge=0, description="Size of the script engine's prefix cache.")
    script_prefill_chunk: int | None = Field(
        default=None, ge=1, description="The script engine's steps wait while it reads this many tokens."
    )
    script_prefill_rate: float | None = Field(
        default=None, gt=0, description="Prompt tokens that the script engine reads in a second."
    )
    engine_args: list[str] = Field(
        default=[], description="More options for vLLM. Flags that Tailrace does not know are added to them."
    )
