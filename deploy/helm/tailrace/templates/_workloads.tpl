{{/*
As JSON, by name: the values of each Deployment, with its defaults filled in, and with
  role      the subcommand: gateway, pipeline, dispatcher or engine
  path      where its values are, for messages
  selector  the labels of its pods
  pool      of an engine: the pool's name
  names     of an engine: the model names that it serves, with its adapters
  split     of an engine: its pool's role if that is prefill or decode
*/}}
{{- define "tailrace.workloads" -}}
{{- $name := include "tailrace.name" . }}
{{- $all := dict }}
{{- range $role := list "gateway" "pipeline" "dispatcher" }}
  {{- $own := deepCopy (get $.Values $role) }}
  {{- $facts := dict "role" $role "path" $role "image" ($own.image | default $.Values.image) }}
  {{- $_ := set $all (printf "%s-%s" $name $role) (mergeOverwrite $own $facts) }}
{{- end }}
{{- range $pool, $given := .Values.pools }}
  {{- /* An upgrade removes a pool by setting it to null. */}}
  {{- if kindIs "map" $given }}
    {{- $own := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy $given) }}
    {{- $served := $own.servedNames | default (list $own.model) }}
    {{- $names := concat $served (keys $own.adapters | sortAlpha) }}
    {{- $facts := dict "role" "engine" "path" (print "pools." $pool) "pool" $pool "servedNames" $served "names" $names }}
    {{- $_ := set $facts "split" (ne $own.role "both" | ternary $own.role "") }}
    {{- $_ := set $all (printf "%s-engine-%s" $name $pool) (mergeOverwrite $own $facts) }}
  {{- end }}
{{- end }}
{{- range $own := $all }}
  {{- $selector := set (include "tailrace.selector" $ | fromYaml) "app.kubernetes.io/component" $own.role }}
  {{- with $own.pool }}{{ $_ := set $selector "tailrace/pool" . }}{{ end }}
  {{- $_ := set $own "selector" $selector }}
  {{- $_ := set $own "pod" (mergeOverwrite (deepCopy $.Values.pod) ($own.pod | default dict)) }}
  {{- $_ := set $own "isScaled" (dig "autoscaling" "enabled" false $own) }}
  {{- $_ := set $own "startsStreams" (has $own.role (list "gateway" "dispatcher")) }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* The port of a role's probes and metrics, and of the gateway's API. */}}
{{- define "tailrace.port" -}}
{{ eq . "gateway" | ternary 8000 9400 }}
{{- end }}
