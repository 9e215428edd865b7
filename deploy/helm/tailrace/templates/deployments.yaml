{{- range $name, $own := include "tailrace.workloads" . | fromJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tailrace.labels" $ | fromYaml | merge (dict) $own.selector | toYaml | nindent 4 }}
spec:
  {{- if not $own.isScaled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- toYaml $own.selector | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ $own.rollingUpdate | default (dict "maxSurge" 1 "maxUnavailable" 0) | toJson }}
  progressDeadlineSeconds: {{ add 600 ($own.startupSeconds | default 0) $own.drainSeconds }}
  template: {{- include "tailrace.pod" (dict "root" $ "own" $own) | nindent 4 }}
{{- end }}
