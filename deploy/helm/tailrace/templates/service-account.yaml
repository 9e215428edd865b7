{{- if not .Values.serviceAccount.existing -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tailrace.name" . }}
  labels: {{- include "tailrace.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
