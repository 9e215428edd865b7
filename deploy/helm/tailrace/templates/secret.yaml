{{- $data := dict }}
{{- range $name, $given := .Values.secrets }}
  {{- with ($given | default dict).value }}{{ $_ := set $data $name (b64enc .) }}{{ end }}
{{- end }}
{{- with $data -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tailrace.name" $ }}
  labels: {{- include "tailrace.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
