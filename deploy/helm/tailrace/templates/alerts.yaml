{{- /* The rules of alerts.yml, which is a link to deploy/prometheus, each narrowed to this release. */}}
{{- if .Values.monitoring.alerts }}
{{- $disabled := .Values.monitoring.disabledAlerts }}

{{- /* Where every pool may scale to zero, having no engine is no fault. A prefill pool answers nothing. */}}
{{- $fewest := list }}
{{- range include "tailrace.workloads" . | fromJson }}
  {{- if and .pool (ne (.split | default "") "prefill") }}{{ $fewest = append $fewest (ternary .autoscaling.minReplicas .replicas .isScaled) }}{{ end }}
{{- end }}
{{- $maySleep := and $fewest (not (compact $fewest)) }}

{{- $groups := list }}
{{- $known := list }}
{{- range $group := (.Files.Get "alerts.yml" | required "alerts.yml is missing or empty" | fromYaml).groups }}
  {{- $rules := list }}
  {{- range $rule := $group.rules }}
    {{- $known = append $known $rule.alert }}
    {{- $scope := include "tailrace.scope" $ }}
    {{- if and $maySleep (eq $rule.alert "TailraceRoleMissing") }}{{ $scope = print $scope `, role!="engine"` }}{{ end }}
    {{- $scoped := regexReplaceAll `\b(up|process_\w+|tailrace_\w+)\b` $rule.expr (printf "${1}{%s}" $scope) }}
    {{- $_ := set $rule "expr" (replace "}{" ", " $scoped) }}
    {{- $_ := merge $rule.labels (dict "namespace" $.Release.Namespace "release" $.Release.Name) }}
    {{- if not (or (has $rule.alert $disabled) (and $maySleep (eq $rule.alert "TailraceGatewayNotReady"))) }}
      {{- $rules = append $rules $rule }}
    {{- end }}
  {{- end }}
  {{- if $rules }}{{ $groups = append $groups (set $group "rules" $rules) }}{{ end }}
{{- end }}
{{- range $disabled }}
  {{- if not (has . $known) }}{{ fail (printf "monitoring.disabledAlerts: there is no alert %s." .) }}{{ end }}
{{- end -}}

apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tailrace.name" . }}
  labels: {{- include "tailrace.labels" . | fromYaml | merge (dict) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
