{{- $service := .Values.gateway.service -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tailrace.name" . }}
  labels: {{- include "tailrace.labels" . | nindent 4 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "tailrace.selector" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  ports:
    - { name: http, port: {{ int $service.port }}, targetPort: http }
---
# Lists every pod of the release for Prometheus, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tailrace.name" . }}-metrics
  labels:
    {{- include "tailrace.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tailrace.selector" . | nindent 4 }}
  ports:
    - { name: metrics, port: 9400, targetPort: http }
