"""The tables. A change here needs a migration in `migrations/versions`.

A `LargeBinary` column holds JSON. Prompts and answers go only into such columns, since PostgreSQL's text
cannot hold every character. Times are seconds since 1970 if their names end in `_at`.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

# Its one row says whose database this is, and which file store goes with it.
installation = Table(
    "installation",
    metadata,
    Column("database_id", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    # The cluster whose topics from earlier releases have been imported.
    Column("imported_from", Text),
    # The file store has a marker object of this name once `has_files` is true.
    Column("files_id", Text, nullable=False),
    Column("files_url", Text),
    Column("has_files", Boolean, nullable=False),
)

streams = Table(
    "streams",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_ms", BigInteger, nullable=False, index=True),
    Column("ended_ms", BigInteger),
    Column("has_begun", Boolean, nullable=False),
    # A background response with `store: false` is removed soon after its end.
    Column("is_temporary", Boolean, nullable=False),
    # These two are digests: of its API key's name, and of its users' names. Imported rows may lack the users.
    Column("owner", Text, nullable=False),
    Column("users", Text),
    Column("batch_id", Text),
    # A `Start`, and then the stream's runs.
    Column("start", LargeBinary, nullable=False),
    Column("result", LargeBinary),
    Index("ix_streams_batch_id", "batch_id", sqlite_where=text("batch_id IS NOT NULL")),
    Index(
        "ix_streams_temporary",
        "ended_ms",
        sqlite_where=text("is_temporary = 1"),
        postgresql_where=text("is_temporary"),
    ),
)

# The items of stored responses. A turn outlives its row in `streams` for as long as another continues it.
turns = Table(
    "turns",
    metadata,
    Column("id", Text, primary_key=True),
    Column("previous_id", Text, index=True),
    # If the conversation was truncated, it begins with this item of that turn.
    Column("first_turn", Text),
    Column("first_item", Integer),
    # Its input has items that truncation never drops.
    Column("has_lasting_items", Boolean, nullable=False),
    # A deleted turn has neither. The output is filled in by the first turn that continues this one.
    Column("input", LargeBinary),
    Column("output", LargeBinary),
)

# A conversation is a chain of turns. Those that were added as plain items have no stream.
conversations = Table(
    "conversations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("users", Text, nullable=False),
    # Each change raises the version, and is refused if another has come first.
    Column("version", BigInteger, nullable=False),
    Column("changed_ms", BigInteger, nullable=False, index=True),
    Column("last_turn", Text, index=True),
    # This response follows `last_turn`. It counts only once it has ended without an error.
    Column("response_id", Text),
    Column("metadata", LargeBinary, nullable=False),
)

# The stored responses of several steps that have not ended.
runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    # The process that runs it raised the epoch when it took it, and each of its writes checks that.
    Column("holder", Text, index=True),
    Column("epoch", BigInteger, nullable=False),
    Column("is_queued", Boolean, nullable=False),
    Column("deadline_ms", BigInteger, nullable=False),
    # A `Failure` with which it is to end, as after a cancellation.
    Column("failure", LargeBinary),
    # A `RunRequest`, if the run is to outlive its process.
    Column("request", LargeBinary),
)

# The steps of those runs. A turn of the model has its stream's id from the start, and its events at its end.
steps = Table(
    "steps",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("stream_id", Text),
    # Readers get the stream's text as it is written, unless it is a summary.
    Column("is_shown", Boolean, nullable=False),
    Column("events", LargeBinary),
)

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    # These two are digests: of the team and the header, and of the request. A deleted answer has no request.
    Column("id", Text, primary_key=True),
    Column("request", Text),
    Column("created_ms", BigInteger, nullable=False, index=True),
    # The id of the stream or the batch.
    Column("answer_id", Text, nullable=False, index=True),
    # The stream is stored for this key alone, and goes with it.
    Column("owns_answer", Boolean, nullable=False),
)

# Its one row has the secret with which `compaction` items are encrypted.
compaction_key = Table(
    "compaction_key",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("secret", Text, nullable=False),
)

deleted_streams = Table(
    "deleted_streams",
    metadata,
    Column("id", Text, primary_key=True),
    Column("deleted_ms", BigInteger, nullable=False, index=True),
    # With these, `tailrace erase` still finds the stream's records in the log.
    Column("owner", Text),
    Column("users", Text),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("expires_at", BigInteger, nullable=False, index=True),
    Column("path", Text, nullable=False),
    # A `StoredFile`.
    Column("file", LargeBinary, nullable=False),
    Index("ix_files_owner", "owner", "id"),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("api", Text, nullable=False),
    Column("expires_at", BigInteger, nullable=False, index=True),
    Column("cancelled_at", BigInteger),
    Column("has_ended", Boolean, nullable=False),
    # The object with its requests while it runs, and with a message batch's results afterwards.
    Column("input_path", Text),
    Column("results_path", Text),
    # A `StoredBatch` and a `BatchState`.
    Column("batch", LargeBinary, nullable=False),
    Column("state", LargeBinary, nullable=False),
    Index("ix_batches_owner", "owner", "id"),
)

# The lines of a batch that are done. When it ends, only those that name a user stay, without their results.
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("is_error", Boolean, nullable=False),
    # These two are digests.
    Column("custom_id", Text),
    Column("users", Text),
    Column("result", LargeBinary),
)

# Objects of the file store that no other row names, and that are to be removed.
garbage = Table(
    "garbage",
    metadata,
    Column("path", Text, primary_key=True),
    Column("remove_at", BigInteger, nullable=False, index=True),
    # Until then a stalled writer may still create the object, so the row stays.
    Column("forget_at", BigInteger, nullable=False),
    # The object is being written, and its writer may still publish it.
    Column("is_pending", Boolean, nullable=False),
)

# One row for each lane of the queue. Only the dispatcher that set the `epoch` may write the lane's progress.
leases = Table(
    "leases",
    metadata,
    Column("lane", Integer, primary_key=True, autoincrement=False),
    Column("epoch", BigInteger, nullable=False),
    # This is the highest `version` in the lane's `work`.
    Column("version", BigInteger, nullable=False),
)

work = Table(
    "work",
    metadata,
    Column("id", Text, primary_key=True),
    Column("lane", Integer, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("is_cancelled", Boolean, nullable=False),
    # A `QueueEntry`.
    Column("entry", LargeBinary, nullable=False),
    Index("ix_work_lane", "lane", "version"),
)

# A dispatcher claims a stream's id here before it starts the stream.
claims = Table(
    "claims",
    metadata,
    Column("request", Text, primary_key=True),
    Column("stream_id", Text, primary_key=True),
    Column("lane", Integer, nullable=False),
    Column("opens_by_ms", Double, nullable=False),
)

# A `Progress` for each partition of submissions, and of `metrics`.
progress = Table(
    "progress",
    metadata,
    Column("source", Text, primary_key=True),
    Column("progress", LargeBinary, nullable=False),
)

served_models = Table("served_models", metadata, Column("name", Text, primary_key=True))

# Archived teams stay, so that their names are never used again.
teams = Table(
    "teams",
    metadata,
    Column("name", Text, primary_key=True),
    Column("created_at", BigInteger, nullable=False),
    Column("archived_at", BigInteger),
    # A `TeamSettings`.
    Column("settings", LargeBinary, nullable=False),
)

service_accounts = Table(
    "service_accounts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("team", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("team", Text, nullable=False),
    Column("account_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    # The secret's SHA-256, and its last characters.
    Column("hash", Text, nullable=False),
    Column("ending", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
)

# The prices that a gateway has read from its file. Each is a `PriceEntry`.
prices = Table(
    "prices", metadata, Column("model", Text, primary_key=True), Column("price", LargeBinary, nullable=False)
)

# Its one row gets a new random `token` with each change to the four tables above.
teams_version = Table(
    "teams_version",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("token", Text, nullable=False),
)

# The monthly limits of any team, also one from a keys file.
budgets = Table(
    "budgets",
    metadata,
    Column("team", Text, primary_key=True),
    Column("tokens", BigInteger),
    Column("cost", Double),
)

# What the streams that ended in a month have spent. A month is written like 2027-01, in UTC.
spending = Table(
    "spending",
    metadata,
    Column("team", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("cost", Double, nullable=False),
)

# One row for each request. Here and below, the team is empty for a caller who had no key.
usage = Table(
    "usage",
    metadata,
    Column("id", Text, primary_key=True),
    Column("team", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("started_ms", BigInteger, nullable=False),
    # The row comes from a metrics record, and has been added to `usage_hours` and `spending`.
    Column("is_counted", Boolean, nullable=False),
    Column("is_batch", Boolean, nullable=False),
    # A row may stand for a flood of like refusals.
    Column("requests", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("model", "api", "key_id")),
    *(Column(name, Text) for name in ("user_digest", "batch_id", "x_request_id", "code", "message")),
    *(Column(f"{kind}_tokens", BigInteger, nullable=False) for kind in ("prompt", "cached", "completion")),
    *(Column(name, Double) for name in ("cost", "ttft_ms", "duration_ms")),
    # An open stream has this much of its team's budget. If it is still open at its expiry, it has been lost.
    Column("held_tokens", BigInteger, nullable=False),
    Column("held_cost", Double, nullable=False),
    Column("expires_ms", BigInteger),
    Index("ix_usage_started", "started_ms"),
    Index("ix_usage_team", "team", "started_ms"),
    Index("ix_usage_status", "status", "started_ms"),
    Index("ix_usage_user", "user_digest", "started_ms"),
)

# The sums of the counted rows of `usage`, by the hour of their start. They outlive those rows.
usage_hours = Table(
    "usage_hours",
    metadata,
    Column("started_ms", BigInteger, primary_key=True, autoincrement=False),
    *(Column(name, Text, primary_key=True) for name in ("team", "model", "api", "key_id")),
    Column("is_batch", Boolean, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in ("requests", "failed", "unpriced")),
    *(Column(f"{kind}_tokens", BigInteger, nullable=False) for kind in ("prompt", "cached", "completion")),
    Column("cost", Double, nullable=False),
)

# Names are kept apart from `usage`, so that they can be erased.
user_names = Table(
    "user_names", metadata, Column("digest", Text, primary_key=True), Column("name", Text, nullable=False)
)

# What operators have changed, cancelled and read.
audit = Table(
    "audit",
    metadata,
    Column("id", Text, primary_key=True),
    Column("action", Text, nullable=False),
    Column("details", LargeBinary, nullable=False),
)
