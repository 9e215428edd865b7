{{/* A container's arguments and variables. Those that take a dict want `root` and `own`, which is a workload. */}}

{{/*
Any value as a container should get it. Through JSON, a large number does not turn into 3.2e+07.
Kubernetes would expand $(NAME) and halve $$, unless each $ is doubled.
*/}}
{{- define "tailrace.text" -}}
{{ kindIs "string" . | ternary . (toRawJson .) | replace "$" "$$" }}
{{- end }}

{{/* As JSON: the options that the user gave. Later maps beat earlier ones, and null takes an option away. */}}
{{- define "tailrace.givenOptions" -}}
{{- $options := dict }}
{{- range list .root.Values.options (ternary .root.Values.streamOptions dict .own.startsStreams) .own.options }}
  {{- range $name, $value := . }}{{ $_ := set $options (replace "_" "-" $name) $value }}{{ end }}
{{- end }}
{{- toJson $options }}
{{- end }}

{{/* As JSON: the options that follow from other values. */}}
{{- define "tailrace.derivedOptions" -}}
{{- $own := .own }}
{{- $prefix := eq $own.role "gateway" | ternary "" "status-" }}
{{- $options := dict "drain-timeout" $own.drainSeconds }}
{{- $_ := set $options (print $prefix "host") .root.Values.listenAddress }}
{{- $_ := set $options (print $prefix "port") (include "tailrace.port" $own.role) }}
{{- if eq $own.role "dispatcher" }}
  {{- $names := $own.queuedModels }}
  {{- range include "tailrace.workloads" .root | fromJson }}{{ $names = concat $names (.names | default list) }}{{ end }}
  {{- $_ := set $options "queued-models" ($names | uniq | sortAlpha) }}
{{- else if eq $own.role "engine" }}
  {{- $adapters := list }}
  {{- range $name, $path := $own.adapters }}{{ $adapters = append $adapters (print $name "=" $path) }}{{ end }}
  {{- $_ := merge $options (dict "engine" $own.engine "model" $own.model) }}
  {{- $_ := merge $options (dict "served-model-name" $own.servedNames "lora-modules" $adapters) }}
  {{- with $own.modelVersion }}{{ $_ := set $options "model-version" . }}{{ end }}
  {{- with $own.split }}{{ $_ := set $options "role" . }}{{ end }}
{{- end }}
{{- toJson $options }}
{{- end }}

{{/* Flags and not variables, so that a misspelt option stops the process instead of being ignored. */}}
{{- define "tailrace.args" -}}
- {{ .own.role }}
{{- range list (include "tailrace.derivedOptions" .) (include "tailrace.givenOptions" .) }}
  {{- range $name, $value := fromJson . }}
    {{- if kindIs "bool" $value }}
- {{ print (ternary "--" "--no-" $value) $name | toJson }}
    {{- else if kindIs "slice" $value }}
      {{- range $value | empty | ternary list (prepend $value (print "--" $name)) }}
- {{ include "tailrace.text" . | toJson }}
      {{- end }}
    {{- else if not (kindIs "invalid" $value) }}
- {{ print "--" $name "=" (include "tailrace.text" $value) | toJson }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Kafka and the files are set by variables, so that tools work under `kubectl exec`. */}}
{{- define "tailrace.env" -}}
{{- $kafka := .root.Values.kafka }}
{{- $extensions := list }}
{{- range $kafka.oauthExtensions }}
  {{- /* Such a list is split as by a shell. */}}
  {{- $extensions = append $extensions (replace "'" `'"'"'` . | squote) }}
{{- end }}
{{- $env := dict
  "HOME" "/home/tailrace"
  "TAILRACE_KAFKA" $kafka.brokers
  "TAILRACE_PREFIX" $kafka.prefix
  "TAILRACE_KAFKA_SECURITY_PROTOCOL" $kafka.securityProtocol
  "TAILRACE_KAFKA_SASL_MECHANISM" $kafka.saslMechanism
  "TAILRACE_KAFKA_USERNAME" $kafka.username
  "TAILRACE_KAFKA_OAUTH_TOKEN_URL" $kafka.oauthTokenUrl
  "TAILRACE_KAFKA_OAUTH_CLIENT_ID" $kafka.oauthClientId
  "TAILRACE_KAFKA_OAUTH_SCOPE" $kafka.oauthScope
  "TAILRACE_KAFKA_OAUTH_EXTENSION" (join " " $extensions)
  "TAILRACE_KAFKA_AWS_REGION" $kafka.awsRegion
}}
{{- if .own.startsStreams }}
  {{- $files := .root.Values.files }}
  {{- $_ := set $env "TAILRACE_FILES_URL" (empty $files.claim | ternary $files.url "file:///var/lib/tailrace/files") }}
{{- end }}
{{- if .own.split }}
  {{- $_ := set $env "VLLM_NIXL_SIDE_CHANNEL_HOST" (dict "fieldRef" (dict "fieldPath" "status.podIP")) }}
{{- end }}
{{- range $name, $value := $env }}{{ if not $value }}{{ $_ := unset $env $name }}{{ end }}{{ end }}
{{- range $name, $secret := include "tailrace.secrets" . | fromJson }}
  {{- $source := $secret.isFile | ternary (print "/etc/tailrace/" $name) (dict "secretKeyRef" $secret.ref) }}
  {{- $_ := set $env $secret.variable $source }}
{{- end }}
{{- range $name, $value := .own.pod.env }}{{ $_ := set $env $name $value }}{{ end }}
{{- range $name, $value := $env }}
  {{- if kindIs "map" $value }}
- name: {{ toJson $name }}
  valueFrom: {{ toJson $value }}
  {{- else if not (kindIs "invalid" $value) }}
- name: {{ toJson $name }}
  value: {{ include "tailrace.text" $value | toJson }}
  {{- end }}
{{- end }}
{{- end }}
