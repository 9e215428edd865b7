# docs/monitoring.md says what to do about each.
groups:
  - name: tailrace-availability
    rules:
      # A stopped container leaves DNS, so its `up` vanishes rather than falling to 0.
      - alert: TailraceNoGateway
        expr: absent(up{job="gateway"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations: { summary: No gateway answers. }

      - alert: TailraceGatewayNotReady
        expr: tailrace_gateway_ready{job="gateway"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "Gateway {{ $labels.instance }} would not serve a request." }

      - alert: TailraceRoleMissing
        expr: max by (role) (tailrace_live_members{role=~"engine|pipeline"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "No {{ $labels.role }} sends heartbeats." }

      - alert: TailraceTargetDown
        expr: up{job=~"gateway|pipeline|engine|dispatcher"} == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot be scraped." }

      - alert: TailraceRestarting
        expr: changes(process_start_time_seconds{job=~"gateway|pipeline|engine|dispatcher"}[15m]) > 2
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} keeps restarting." }

      - alert: TailraceStreamsRescued
        expr: sum by (reason) (increase(tailrace_migrations_total{reason!="left"}[10m])) > 0
        labels: { severity: warning }
        annotations: { summary: "Streams had to move to another engine ({{ $labels.reason }})." }

      - alert: TailraceBadMcpServersFile
        expr: tailrace_bad_mcp_servers_file > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its file of MCP servers." }

      - alert: TailraceBadKeysFile
        expr: tailrace_bad_keys_file > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its keys file." }

      - alert: TailraceBadGuardsFile
        expr: tailrace_bad_guards_file > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot use its guards file." }

      - alert: TailraceBadPricesFile
        expr: tailrace_bad_prices_file > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its prices file." }

      - alert: TailraceBadRoutesFile
        expr: tailrace_bad_routes_file > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot read its routes file." }

      - alert: TailraceQueuePaused
        expr: tailrace_queue_paused > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The dispatcher at {{ $labels.instance }} has work of a team with no API key." }

  - name: tailrace-requests
    rules:
      - alert: TailraceRequestsFailing
        expr: >-
          sum by (model) (rate(tailrace_requests_total{status="failed"}[5m]))
          / sum by (model) (rate(tailrace_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail." }

      # Requests that are turned away never reach the pipeline's count.
      - alert: TailraceServerErrors
        expr: >-
          sum(rate(tailrace_http_responses_total{route=~"/v1/.*", status=~"5.."}[5m]))
          / sum(rate(tailrace_http_responses_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $value | humanizePercentage }} of API answers are 5xx." }

      - alert: TailraceRefusingRequests
        expr: >-
          sum(rate(tailrace_http_responses_total{route=~"/v1/.*", status="429"}[5m]))
          / sum(rate(tailrace_http_responses_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of API answers are 429." }

      - alert: TailraceSlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(tailrace_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One in 20 requests for {{ $labels.model }} waits over 10 s for a token." }

      - alert: TailraceMalformedToolCalls
        expr: >-
          sum by (model) (rate(tailrace_malformed_tool_calls_total[15m]))
          / sum by (model) (rate(tailrace_tool_calls_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s calls are malformed." }

  - name: tailrace-kafka
    rules:
      - alert: TailraceLaneLagging
        expr: max by (topic, lane) (tailrace_lag_records{topic!="metrics"}) > 1000
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The reader of {{ $labels.topic }} lane {{ $labels.lane }} is behind." }

      # Counting gives way to streams, and no client waits for it, so it may be behind for longer.
      - alert: TailraceUsageLagging
        expr: max by (lane) (tailrace_lag_records{topic="metrics"}) > 1000
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The usage in metrics lane {{ $labels.lane }} is not counted yet." }

      - alert: TailraceWritesWaiting
        expr: tailrace_write_backlog_bytes > 262144
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "Kafka is slow to take what the {{ $labels.job }} at {{ $labels.instance }} writes." }

      - alert: TailraceDeadLetters
        expr: sum by (topic) (increase(tailrace_dead_letters_total[10m])) > 0
        labels: { severity: warning }
        annotations: { summary: "Records in {{ $labels.topic }} cannot be read." }

  - name: tailrace-database
    rules:
      - alert: TailraceDatabaseDown
        expr: tailrace_database_up == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The {{ $labels.job }} at {{ $labels.instance }} cannot use the database." }
