{{/* The start of every object's name, and the whole name of the gateways' Service. */}}
{{- define "tailrace.name" -}}
{{ .Release.Name }}{{ if not (contains "tailrace" .Release.Name) }}-tailrace{{ end }}
{{- end }}

{{- define "tailrace.serviceAccount" -}}
{{ .Values.serviceAccount.existing | default (include "tailrace.name" .) }}
{{- end }}

{{/* What selects the release's pods. It has no version, so that an upgrade restarts only what it changes. */}}
{{- define "tailrace.selector" -}}
app.kubernetes.io/name: tailrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tailrace.labels" -}}
{{ include "tailrace.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* PromQL matchers for the release's own series. The ServiceMonitor sets these labels. */}}
{{- define "tailrace.scope" -}}
namespace={{ .Release.Namespace | quote }}, release={{ .Release.Name | quote }}
{{- end }}
