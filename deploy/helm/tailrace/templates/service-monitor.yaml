{{- if .Values.monitoring.serviceMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tailrace.name" . }}
  labels: {{- include "tailrace.labels" . | fromYaml | merge (dict) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tailrace.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      # The alerts and the dashboard know a role by its `job`. The other labels tell releases and pools apart.
      relabelings:
        - { targetLabel: job, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component] }
        - { targetLabel: namespace, sourceLabels: [__meta_kubernetes_namespace] }
        - { targetLabel: release, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance] }
        - { targetLabel: pool, sourceLabels: [__meta_kubernetes_pod_label_tailrace_pool] }
{{- end }}
