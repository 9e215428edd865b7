{{- /* Makes no object. It refuses values that values.schema.json cannot judge one by one. */}}
{{- $kafka := .Values.kafka }}
{{- $secrets := .Values.secrets }}
{{- $_ := required "kafka.brokers is required: the chart runs on your Kafka, given as HOST:PORT[,HOST:PORT]." $kafka.brokers }}
{{- if not $secrets.databaseUrl }}
  {{- fail "secrets.databaseUrl is required: the chart runs on your PostgreSQL, given as postgresql://USER:PASSWORD@HOST/NAME." }}
{{- end }}
{{- if hasPrefix "sqlite" ($secrets.databaseUrl.value | default "") }}
  {{- fail "secrets.databaseUrl must name PostgreSQL, since pods share no SQLite file and lose their own." }}
{{- end }}

{{- $usesSasl := hasPrefix "SASL" $kafka.securityProtocol }}
{{- if and (not $usesSasl) (or $kafka.username $secrets.kafkaPassword $kafka.oauthTokenUrl $kafka.awsRegion) }}
  {{- fail "A Kafka login needs kafka.securityProtocol SASL_SSL or SASL_PLAINTEXT." }}
{{- end }}
{{- if and (not (hasSuffix "SSL" $kafka.securityProtocol)) (or $secrets.kafkaCaFile $secrets.kafkaCertFile) }}
  {{- fail "Kafka's certificates need kafka.securityProtocol SSL or SASL_SSL." }}
{{- end }}
{{- if and $secrets.kafkaKeyFile (not $secrets.kafkaCertFile) }}
  {{- fail "secrets.kafkaKeyFile needs secrets.kafkaCertFile." }}
{{- end }}
{{- if and .Values.files.url .Values.files.claim }}
  {{- fail "Set files.url or files.claim, not both." }}
{{- end }}

{{- /* Options that other objects depend on, or that must not show in a pod's arguments. */}}
{{- $setBy := dict
  "host" "listenAddress" "status-host" "listenAddress" "port" "gateway.service.port" "status-port" "the chart"
  "drain-timeout" "drainSeconds" "prefix" "kafka.prefix" "files-url" "files.url" "queued-models" "dispatcher.queuedModels"
  "engine" "a pool's engine" "model" "a pool's model" "served-model-name" "a pool's servedNames"
  "model-version" "a pool's modelVersion" "lora-modules" "a pool's adapters" "role" "a pool's role"
  "api-key" "secrets.apiKey" "api-keys-file" "secrets.apiKeysFile" "admin-key" "secrets.adminKey" "hf-token" "secrets.hfToken"
  "database-url" "secrets.databaseUrl" "kafka" "kafka.brokers" "kafka-password" "secrets.kafkaPassword"
  "kafka-oauth-client-secret" "secrets.kafkaOauthClientSecret" "upstream-api-key" "pod.env.TAILRACE_UPSTREAM_API_KEY"
}}
{{- range $name, $own := include "tailrace.workloads" . | fromJson }}
  {{- $both := dict "root" $ "own" $own }}
  {{- if not $own.image }}
    {{- $where := empty $own.pool | ternary "image" (print $own.path ".image or poolDefaults.image") }}
    {{- fail (printf "%s is required: docs/kubernetes.md says how to build one." $where) }}
  {{- end }}
  {{- if and $own.pool (not $own.model) }}
    {{- fail (printf "%s.model is required." $own.path) }}
  {{- end }}
  {{- if gt (len $name) 63 }}
    {{- fail (printf "The name %s has over 63 characters: shorten that of the release or of the pool." $name) }}
  {{- end }}
  {{- range $option, $_ := include "tailrace.givenOptions" $both | fromJson }}
    {{- with get $setBy $option }}
      {{- fail (printf "The option %s of %s is set by %s." $option $own.path .) }}
    {{- end }}
  {{- end }}

  {{- /* A service may have a login of its own in its variables. */}}
  {{- if and $usesSasl (not $own.pod.envFrom) }}
    {{- $env := list }}
    {{- range include "tailrace.env" $both | fromYamlArray }}{{ $env = append $env (trimPrefix "TAILRACE_KAFKA_" .name) }}{{ end }}
    {{- if ne $kafka.saslMechanism "OAUTHBEARER" }}
      {{- if not (and (has "USERNAME" $env) (has "PASSWORD" $env)) }}
        {{- fail "SASL needs kafka.username and secrets.kafkaPassword." }}
      {{- end }}
    {{- else if not (or (has "AWS_REGION" $env) (and (has "OAUTH_TOKEN_URL" $env) (has "OAUTH_CLIENT_ID" $env) (has "OAUTH_CLIENT_SECRET" $env))) }}
      {{- fail "OAUTHBEARER needs kafka.oauthTokenUrl, kafka.oauthClientId and secrets.kafkaOauthClientSecret, or kafka.awsRegion." }}
    {{- end }}
  {{- end }}

  {{- if $own.isScaled }}
    {{- if gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas) }}
      {{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas." $own.path) }}
    {{- end }}
    {{- if and $own.pool (not $.Values.monitoring.prometheusUrl) }}
      {{- fail (printf "%s.autoscaling needs monitoring.prometheusUrl." $own.path) }}
    {{- end }}
    {{- if and $own.pool (not $own.autoscaling.minReplicas) (not $.Values.dispatcher.replicas) }}
      {{- fail (printf "%s could never wake from zero, since dispatcher.replicas is 0." $own.path) }}
    {{- end }}
  {{- end }}
{{- end }}
