# Each description says what to do. The thresholds are starting points.
groups:
  - name: tailrace-availability
    rules:
      # A stopped container leaves DNS, so its `up` vanishes rather than falling to 0.
      - alert: TailraceNoGateway
        expr: absent(up{job="gateway"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No gateway answers.
          description: >-
            Read its log: it says why it cannot start. Resumable and background streams go on meanwhile.

      - alert: TailraceGatewayNotReady
        expr: tailrace_gateway_ready{job="gateway"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Gateway {{ $labels.instance }} would not serve a request."
          description: >-
            `GET /ready` on it names what it waits for: Kafka, a topic, an engine or a pipeline. Expect this while
            the first model downloads.

      - alert: TailraceRoleMissing
        expr: max by (role) (tailrace_live_members{role=~"engine|pipeline"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No {{ $labels.role }} sends heartbeats."
          description: >-
            Start one. Streams wait `--engine-wait` for an engine, and until their deadline for a pipeline.

      - alert: TailraceTargetDown
        expr: up{job=~"gateway|pipeline|engine|dispatcher"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot be scraped."
          description: >-
            Check that it runs, and that `--status-host` lets Prometheus in.

      - alert: TailraceRestarting
        expr: changes(process_start_time_seconds{job=~"gateway|pipeline|engine|dispatcher"}[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} keeps restarting."
          description: >-
            Read the end of its log, and check its memory limit.

      - alert: TailraceStreamsRescued
        expr: sum by (reason) (increase(tailrace_migrations_total{reason!="left"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Streams had to move to another engine ({{ $labels.reason }})."
          description: >-
            `died`: look for a crash, or a pause longer than `--heartbeat-timeout`. `gap`: check Kafka for lost
            records.

      - alert: TailraceBadMcpServersFile
        expr: tailrace_bad_mcp_servers_file > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its file of MCP servers."
          description: >-
            The log names the server and the mistake. The old servers stay in force. Mend it before a restart, which
            would fail.

      - alert: TailraceBadKeysFile
        expr: tailrace_bad_keys_file > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its keys file."
          description: >-
            The log names the mistake. Keys that are not in the file are refused meanwhile. Mend it before a
            restart, which would fail.

      - alert: TailraceBadGuardsFile
        expr: tailrace_bad_guards_file > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot use its guards file."
          description: >-
            The log names the rule and the mistake. The old rules stay in force. Mend it before a restart, which
            would fail.

      - alert: TailraceBadPricesFile
        expr: tailrace_bad_prices_file > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its prices file."
          description: >-
            The log names the model and the mistake. The old prices stay in force. Mend it before a restart, which
            would fail.

      - alert: TailraceBadRoutesFile
        expr: tailrace_bad_routes_file > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its routes file."
          description: >-
            The log names the route and the mistake. The old routes stay in force. Mend it before a restart, which
            would fail.

      - alert: TailraceQueuePaused
        expr: tailrace_queue_paused > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The dispatcher at {{ $labels.instance }} has work of a team with no API key."
          description: >-
            The dispatcher's log names the team. Give the dispatcher a key of that name, or let the work expire.

  - name: tailrace-requests
    rules:
      - alert: TailraceRequestsFailing
        expr: >-
          sum by (model) (rate(tailrace_requests_total{status="failed"}[5m]))
          / sum by (model) (rate(tailrace_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          description: >-
            Find the code in the Failures panel, and an id in the gateway's log. Inspect it in the console.

      # Requests that are turned away never reach the pipeline's count.
      - alert: TailraceServerErrors
        expr: >-
          sum(rate(tailrace_http_responses_total{route=~"/v1/.*", status=~"5.."}[5m]))
          / sum(rate(tailrace_http_responses_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of API answers are 5xx."
          description: >-
            503 means that a service is missing, and 504 that `--request-timeout` passed. For 500, read the engine's
            and the gateway's logs.

      - alert: TailraceRefusingRequests
        expr: >-
          sum(rate(tailrace_http_responses_total{route=~"/v1/.*", status="429"}[5m]))
          / sum(rate(tailrace_http_responses_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of API answers are 429."
          description: >-
            The error's message names the limit: a key's, `--max-concurrent-requests` or `--max-queue`. Raise it, or
            add a replica.

      - alert: TailraceSlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(tailrace_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One in 20 requests for {{ $labels.model }} waits over 10 s for a token."
          description: >-
            Add engines if choices pile up in them. If not, look at lag and at the gateways' CPU.

      - alert: TailraceMalformedToolCalls
        expr: >-
          sum by (model) (rate(tailrace_malformed_tool_calls_total[15m]))
          / sum by (model) (rate(tailrace_tool_calls_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s calls are malformed."
          description: >-
            Check `--tool-call-parser`, and whether clients' `max_tokens` cuts calls off. `strict` tools constrain
            the arguments.

  - name: tailrace-kafka
    rules:
      - alert: TailraceLaneLagging
        expr: max by (topic, lane) (tailrace_lag_records{topic!="metrics"}) > 1000
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The reader of {{ $labels.topic }} lane {{ $labels.lane }} is behind."
          description: >-
            Its reader is short of CPU. Add a pipeline worker for `tokens`, a gateway for `clean`, an engine for
            `requests`. One lane is never split.

      # Counting gives way to streams, and no client waits for it, so it may be behind for longer.
      - alert: TailraceUsageLagging
        expr: max by (lane) (tailrace_lag_records{topic="metrics"}) > 1000
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The usage in metrics lane {{ $labels.lane }} is not counted yet."
          description: >-
            Bills and `tailrace requests` lack those requests meanwhile. Check the database, and the pipeline's log
            and CPU. Nothing is lost while `metrics` keeps the records.

      - alert: TailraceWritesWaiting
        expr: tailrace_write_backlog_bytes > 262144
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Kafka is slow to take what the {{ $labels.job }} at {{ $labels.instance }} writes."
          description: >-
            Look in its log for a missing topic. Check the brokers' disks, leaders and in-sync replicas. Writes are
            retried until they succeed.

      - alert: TailraceDeadLetters
        expr: sum by (topic) (increase(tailrace_dead_letters_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Records in {{ $labels.topic }} cannot be read."
          description: >-
            The `dead-letters` topic has each record and its error. Look for a foreign writer, or a release with a
            newer record version.

  - name: tailrace-database
    rules:
      - alert: TailraceDatabaseDown
        expr: tailrace_database_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot use the database."
          description: >-
            The process's log says why. Chats go on, but storing gets 503.
