{{- range $name, $own := include "tailrace.workloads" . | fromJson }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "tailrace.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $own.maxUnavailable }}
  # Or a pod that never gets ready would keep its node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $own.selector | nindent 6 }}
{{- end }}
