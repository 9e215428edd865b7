# For `promtool test rules`. Each alert stays quiet at one time, and fires at a later one.
# test_files.py adds the file of rules, and each alert's description.
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="gateway", instance="g"}', values: 1x9 stale }
      - { series: 'up{job="gateway", instance="h"}', values: 0x20 }
    alert_rule_test:
      - { alertname: TailraceNoGateway, eval_time: 10m }
      - alertname: TailraceNoGateway
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No gateway answers." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_gateway_ready{job="gateway", instance="g"}', values: 1 0 1x7 0x10 }
    alert_rule_test:
      - { alertname: TailraceGatewayNotReady, eval_time: 11m }
      - alertname: TailraceGatewayNotReady
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, job: gateway, instance: g }
            exp_annotations: { summary: "Gateway g would not serve a request." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_live_members{role="engine", instance="g"}', values: 0x20 }
      - { series: 'tailrace_live_members{role="engine", instance="h"}', values: 1x9 0x10 }
      - { series: 'tailrace_live_members{role="pipeline", instance="g"}', values: 1x20 }
    alert_rule_test:
      - { alertname: TailraceRoleMissing, eval_time: 10m }
      - alertname: TailraceRoleMissing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, role: engine }
            exp_annotations: { summary: "No engine sends heartbeats." }

  - interval: 1m
    input_series:
      - { series: 'up{job="engine", instance="e"}', values: 1x9 0x10 }
      - { series: 'up{job="other", instance="o"}', values: 0x20 }
    alert_rule_test:
      - { alertname: TailraceTargetDown, eval_time: 11m }
      - alertname: TailraceTargetDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: engine, instance: e }
            exp_annotations: { summary: "The engine at e cannot be scraped." }

  - interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="engine", instance="e"}', values: 1 1 2 2 3 3 4 4 }
    alert_rule_test:
      - { alertname: TailraceRestarting, eval_time: 5m }
      - alertname: TailraceRestarting
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, job: engine, instance: e }
            exp_annotations: { summary: "The engine at e keeps restarting." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_migrations_total{reason="left"}', values: 0+5x20 }
      - { series: 'tailrace_migrations_total{reason="died"}', values: 0x9 3x10 }
    alert_rule_test:
      - { alertname: TailraceStreamsRescued, eval_time: 9m }
      - alertname: TailraceStreamsRescued
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, reason: died }
            exp_annotations: { summary: "Streams had to move to another engine (died)." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_requests_total{model="m", status="completed"}', values: 0+60x60 }
      - { series: 'tailrace_requests_total{model="m", status="cancelled"}', values: 0+20x60 }
      - { series: 'tailrace_requests_total{model="m", status="failed"}', values: 0+1x20 40+20x40 }
    alert_rule_test:
      - { alertname: TailraceRequestsFailing, eval_time: 20m }
      - alertname: TailraceRequestsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, model: m }
            exp_annotations: { summary: "20% of requests for m fail." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_http_responses_total{route="/v1/chat/completions", status="200"}', values: 0+80x60 }
      - { series: 'tailrace_http_responses_total{route="/v1/chat/completions", status="503"}', values: 0+1x20 40+20x40 }
      - { series: 'tailrace_http_responses_total{route="/ready", status="503"}', values: 0+500x60 }
    alert_rule_test:
      - { alertname: TailraceServerErrors, eval_time: 20m }
      - alertname: TailraceServerErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "20% of API answers are 5xx." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_http_responses_total{route="/v1/chat/completions", status="200"}', values: 0+80x60 }
      - { series: 'tailrace_http_responses_total{route="/v1/chat/completions", status="429"}', values: 0+1x20 40+20x40 }
    alert_rule_test:
      - { alertname: TailraceRefusingRequests, eval_time: 20m }
      - alertname: TailraceRefusingRequests
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "20% of API answers are 429." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_first_token_seconds_bucket{model="m", le="10.0"}', values: 0+99x20 2030+50x40 }
      - { series: 'tailrace_first_token_seconds_bucket{model="m", le="30.0"}', values: 0+100x60 }
      - { series: 'tailrace_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x60 }
    alert_rule_test:
      - { alertname: TailraceSlowFirstToken, eval_time: 20m }
      - alertname: TailraceSlowFirstToken
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: "One in 20 requests for m waits over 10 s for a token." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_tool_calls_total{model="m"}', values: 0+100x60 }
      - { series: 'tailrace_malformed_tool_calls_total{model="m"}', values: 0+1x20 40+20x40 }
    alert_rule_test:
      - { alertname: TailraceMalformedToolCalls, eval_time: 20m }
      - alertname: TailraceMalformedToolCalls
        eval_time: 55m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: "20% of m's calls are malformed." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_lag_records{topic="tokens", lane="3"}', values: 0 5000 20x7 5000x20 }
      - { series: 'tailrace_lag_records{topic="metrics", lane="1"}', values: 0 5000 20x7 5000x20 }
    alert_rule_test:
      - { alertname: TailraceUsageLagging, eval_time: 24m }
      - alertname: TailraceUsageLagging
        eval_time: 26m
        exp_alerts:
          - exp_labels: { severity: warning, lane: "1" }
            exp_annotations: { summary: "The usage in metrics lane 1 is not counted yet." }
      - { alertname: TailraceLaneLagging, eval_time: 11m }
      - alertname: TailraceLaneLagging
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, topic: tokens, lane: "3" }
            exp_annotations: { summary: "The reader of tokens lane 3 is behind." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_write_backlog_bytes{job="engine", instance="e"}', values: 900x9 600000x10 }
    alert_rule_test:
      - { alertname: TailraceWritesWaiting, eval_time: 11m }
      - alertname: TailraceWritesWaiting
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: engine, instance: e }
            exp_annotations: { summary: "Kafka is slow to take what the engine at e writes." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_dead_letters_total{topic="tokens"}', values: 0x9 1x10 }
      - { series: 'tailrace_dead_letters_total{topic="clean"}', values: 4x20 }
    alert_rule_test:
      - { alertname: TailraceDeadLetters, eval_time: 9m }
      - alertname: TailraceDeadLetters
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, topic: tokens }
            exp_annotations: { summary: "Records in tokens cannot be read." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_bad_keys_file{job="gateway", instance="g"}', values: 0 1 0x7 1x10 }
    alert_rule_test:
      - { alertname: TailraceBadKeysFile, eval_time: 11m }
      - alertname: TailraceBadKeysFile
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: gateway, instance: g }
            exp_annotations: { summary: "The gateway at g cannot read its keys file." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_bad_mcp_servers_file{job="dispatcher", instance="d"}', values: 0 1 0x7 1x10 }
    alert_rule_test:
      - { alertname: TailraceBadMcpServersFile, eval_time: 11m }
      - alertname: TailraceBadMcpServersFile
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: dispatcher, instance: d }
            exp_annotations: { summary: "The dispatcher at d cannot read its file of MCP servers." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_bad_guards_file{job="gateway", instance="g"}', values: 0 1 0x7 1x10 }
    alert_rule_test:
      - { alertname: TailraceBadGuardsFile, eval_time: 11m }
      - alertname: TailraceBadGuardsFile
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: gateway, instance: g }
            exp_annotations: { summary: "The gateway at g cannot use its guards file." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_bad_prices_file{job="gateway", instance="g"}', values: 0 1 0x7 1x10 }
    alert_rule_test:
      - { alertname: TailraceBadPricesFile, eval_time: 11m }
      - alertname: TailraceBadPricesFile
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: gateway, instance: g }
            exp_annotations: { summary: "The gateway at g cannot read its prices file." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_bad_routes_file{job="gateway", instance="g"}', values: 0 1 0x7 1x10 }
    alert_rule_test:
      - { alertname: TailraceBadRoutesFile, eval_time: 11m }
      - alertname: TailraceBadRoutesFile
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: gateway, instance: g }
            exp_annotations: { summary: "The gateway at g cannot read its routes file." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_queue_paused{job="dispatcher", instance="d"}', values: 0 40 0x7 40x10 }
    alert_rule_test:
      - { alertname: TailraceQueuePaused, eval_time: 13m }
      - alertname: TailraceQueuePaused
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: dispatcher, instance: d }
            exp_annotations: { summary: "The dispatcher at d has work of a team with no API key." }

  - interval: 1m
    input_series:
      - { series: 'tailrace_database_up{job="gateway", instance="g"}', values: 1 0 1x3 0x5 }
    alert_rule_test:
      - { alertname: TailraceDatabaseDown, eval_time: 2m }
      - alertname: TailraceDatabaseDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, job: gateway, instance: g }
            exp_annotations: { summary: "The gateway at g cannot use the database." }
