{{- $scope := include "tailrace.scope" . }}
{{- $monitoring := .Values.monitoring }}
{{- range $name, $own := include "tailrace.workloads" . | fromJson }}
{{- if and $own.pool $own.isScaled }}
{{- $scaling := $own.autoscaling }}
{{- $quoted := list }}
{{- range $own.names }}{{ $quoted = append $quoted (regexQuoteMeta .) }}{{ end }}
{{- $models := printf "%s, model=~%s" $scope (join "|" $quoted | quote) }}

{{- /* Short requests fall between two scrapes of a gauge, so `requests` keeps one engine for them. */}}
{{- $queries := dict
  "backlog" (printf "sum(tailrace_queue_backlog{%s})" $models)
  "choices" (printf "sum(tailrace_engine_choices{%s, pool=%q})" $scope $own.pool)
  "requests" (printf "sum(rate(tailrace_requests_total{%s}[5m])) > bool 0" $models)
}}
{{- /* Queued work never reaches a prefill engine. */}}
{{- if eq $own.split "prefill" }}{{ $_ := unset $queries "backlog" }}{{ end }}
{{- $thresholds := dict "backlog" $scaling.backlogPerReplica "choices" $scaling.choicesPerReplica "requests" 1 }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "tailrace.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: { name: {{ $name }} }
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  pollingInterval: 10
  cooldownPeriod: {{ int $scaling.cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's own choice is longer, and may not fit.
      name: {{ $name }}
      behavior:
        scaleDown: { stabilizationWindowSeconds: {{ int $scaling.cooldownSeconds }} }
  triggers:
    {{- range $trigger, $query := $queries }}
    - name: {{ $trigger }}
      type: prometheus
      metadata:
        serverAddress: {{ toJson $monitoring.prometheusUrl }}
        query: {{ print $query " or vector(0)" | toJson }}
        threshold: {{ get $thresholds $trigger | toJson | quote }}
      {{- with $monitoring.prometheusAuthentication }}
        authModes: bearer
      authenticationRef: { name: {{ toJson . }} }
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
