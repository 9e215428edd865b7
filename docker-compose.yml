# docker compose up: Kafka, PostgreSQL, a gateway, a pipeline, a dispatcher, a CPU engine, and monitoring. See docs/compose.md.
name: tailrace

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *hardened
  build: { context: ., dockerfile: deploy/Dockerfile, target: services }
  init: true
  # Any TAILRACE_<OPTION> in .env reaches every service.
  env_file: [{ path: .env, required: false }]
  depends_on:
    kafka: { condition: service_healthy }
  # Longer than --drain-timeout, so that running streams finish.
  stop_grace_period: 40s

x-worker-environment: &worker-environment
  TAILRACE_KAFKA: kafka:9092
  TAILRACE_STATUS_HOST: 0.0.0.0
  TAILRACE_STATUS_PORT: "9400"
  # These are for gateways alone, also when .env has them. An empty variable counts as unset.
  TAILRACE_ADMIN_KEY: ""
  TAILRACE_PRICES_FILE: ""
  TAILRACE_OIDC_ISSUER: ""
  TAILRACE_OIDC_AUDIENCE: ""
  TAILRACE_OIDC_TEAM_CLAIM: ""

# For gateways, pipelines and dispatchers. Engines have no way to the database.
x-storing: &storing
  <<: *service
  networks: [default, database]
  depends_on:
    kafka: { condition: service_healthy }
    postgres: { condition: service_healthy }

x-database-environment: &database-environment
  TAILRACE_DATABASE_URL: ${TAILRACE_DATABASE_URL:-postgresql://tailrace@postgres:5432/postgres}

# For gateways and dispatchers.
x-streams-environment: &streams-environment
  <<: *database-environment
  TAILRACE_API_KEY: ${TAILRACE_API_KEY:-}
  TAILRACE_FILES_URL: ${TAILRACE_FILES_URL:-file:///home/tailrace/files}
  TAILRACE_SHARED_LIMITS: ${TAILRACE_SHARED_LIMITS:-true}

x-files: &files files:/home/tailrace/files
# TAILRACE_GUARDS_FILE=/guards/guards.toml in .env turns the rules in this folder on.
x-guards: &guards ${GUARDS_FOLDER:-./examples}:/guards:ro
# Likewise TAILRACE_ROUTES_FILE=/routes/routes.toml.
x-routes: &routes ${ROUTES_FOLDER:-./examples}:/routes:ro
# TAILRACE_MCP_SERVERS_FILE=/mcp/servers.toml in .env allows the MCP servers that this folder's file lists.
x-mcp: &mcp ${MCP_FOLDER:-./examples/agent}:/mcp:ro

x-worker-health: &worker-health
  test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9400/ready', timeout=4)"]
  interval: 5s
  timeout: 5s
  retries: 6
  # The first start downloads the model.
  start_period: 30m

services:
  kafka:
    <<: *hardened
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      # With Kafka's defaults, trimmed text would stay on the disk for six more minutes.
      KAFKA_LOG_RETENTION_CHECK_INTERVAL_MS: "5000"
      KAFKA_LOG_SEGMENT_DELETE_DELAY_MS: "1000"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: "1"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: "1"
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/9092"]
      interval: 2s
      timeout: 5s
      retries: 15
      start_period: 2m
    stop_grace_period: 30s

  postgres:
    <<: *hardened
    image: postgres:17
    user: postgres
    # It has no password, so it publishes no port and is on a network of its own.
    networks: [database]
    environment:
      POSTGRES_USER: tailrace
      POSTGRES_DB: postgres
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, -q, -h, 127.0.0.1, -p, "5432"]
      interval: 2s
      timeout: 5s
      retries: 15
      start_period: 2m
    stop_grace_period: 30s

  gateway:
    <<: *storing
    command: [gateway]
    environment:
      TAILRACE_KAFKA: kafka:9092
      TAILRACE_HOST: 0.0.0.0
      TAILRACE_PORT: "8000"
      TAILRACE_ADMIN_KEY: ${TAILRACE_ADMIN_KEY:-}
      <<: *streams-environment
    volumes:
      - *files
      - *guards
      - *routes
      - *mcp
      # TAILRACE_PRICES_FILE=/prices/prices.toml in .env turns the prices in this folder on.
      - ${PRICES_FOLDER:-./examples}:/prices:ro
    ports:
      - ${TAILRACE_HOST:-127.0.0.1}:${TAILRACE_PORT:-8000}:8000
    healthcheck:
      <<: *worker-health
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ready', timeout=4)"]

  pipeline:
    <<: *storing
    command: [pipeline]
    environment:
      <<: [*worker-environment, *database-environment]
    healthcheck:
      <<: *worker-health
      start_period: 2m

  dispatcher:
    <<: *storing
    command: [dispatcher]
    environment:
      <<: [*worker-environment, *streams-environment]
    volumes: [*files, *guards, *routes, *mcp]
    healthcheck:
      <<: *worker-health
      start_period: 2m

  engine: &engine
    <<: *service
    build: { context: ., dockerfile: deploy/Dockerfile, target: engine-cpu }
    command: [engine]
    environment:
      <<: *worker-environment
      TAILRACE_MODEL: ${TAILRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - models:/home/tailrace/.cache
    healthcheck: *worker-health

  # Both start only with `--profile rag`. See docs/embeddings.md.
  embedder: &rag-engine
    <<: *engine
    profiles: [rag]
    # So that Prometheus finds it.
    networks: { default: { aliases: [engine] } }
    environment:
      <<: *worker-environment
      TAILRACE_MODEL: ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      HF_TOKEN: ${HF_TOKEN:-}

  reranker:
    <<: *rag-engine
    environment:
      <<: *worker-environment
      TAILRACE_MODEL: ${RERANKING_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}
      HF_TOKEN: ${HF_TOKEN:-}

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.16.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      start_period: 1m

  grafana:
    <<: *hardened
    image: grafana/grafana:13.3.1
    environment:
      # Dashboards come from files and anyone on this machine may view them, so there is no account to guard.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      start_period: 1m

networks:
  database: { internal: true }

volumes:
  files:
  kafka:
  models:
  postgres:
  prometheus:
  grafana:
