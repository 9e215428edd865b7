{{/* What a pod reads and writes. Each wants a dict of `root` and `own`, which is a workload. */}}

{{/* As JSON, by name: the secrets that are set and that this workload needs. */}}
{{- define "tailrace.secrets" -}}
{{- $needed := dict }}
{{- range $name, $given := .root.Values.secrets }}
  {{- $isNeeded := or (hasPrefix "kafka" $name) (eq $name "hfToken" | ternary (eq $.own.role "engine") $.own.startsStreams) }}
  {{- if eq $name "databaseUrl" }}{{ $isNeeded = ne $.own.role "engine" }}{{ end }}
  {{- if has $name (list "adminKey" "pricesFile") }}{{ $isNeeded = eq $.own.role "gateway" }}{{ end }}
  {{- if and $given $isNeeded }}
    {{- $ref := dict "name" ($given.secret | default (include "tailrace.name" $.root)) "key" ($given.key | default $name) }}
    {{- $variable := print (eq $name "hfToken" | ternary "" "TAILRACE_") (snakecase $name | upper) }}
    {{- $_ := set $needed $name (dict "ref" $ref "variable" $variable "isFile" (hasSuffix "File" $name) "value" $given.value) }}
  {{- end }}
{{- end }}
{{- toJson $needed }}
{{- end }}

{{/* Changes with the secrets that a process reads only at its start. The TOML files are not among them. */}}
{{- define "tailrace.secretsChecksum" -}}
{{ omit (include "tailrace.secrets" . | fromJson) "apiKeysFile" "guardsFile" "mcpServersFile" "pricesFile" "routesFile" | toJson | sha256sum }}
{{- end }}

{{/* By name: the `mountPath` and the `source` of each of the chart's volumes. */}}
{{- define "tailrace.volumes" -}}
home: { mountPath: /home/tailrace, source: { emptyDir: {} } }
tmp: { mountPath: /tmp, source: { emptyDir: {} } }
{{- $sources := list }}
{{- range $name, $secret := include "tailrace.secrets" . | fromJson }}
  {{- if $secret.isFile }}
    {{- $items := list (dict "key" $secret.ref.key "path" $name) }}
    {{- $sources = append $sources (dict "secret" (dict "name" $secret.ref.name "items" $items)) }}
  {{- end }}
{{- end }}
{{- with $sources }}
# A whole folder, since Kubernetes never updates a file that is mounted with subPath.
secrets: { mountPath: /etc/tailrace, source: { projected: { defaultMode: 0440, sources: {{ toJson . }} } } }
{{- end }}
{{- if and .own.startsStreams .root.Values.files.claim }}
files:
  mountPath: /var/lib/tailrace/files
  source: { persistentVolumeClaim: { claimName: {{ toJson .root.Values.files.claim }} } }
{{- end }}
{{- with .own.cacheClaim }}
models: { mountPath: /home/tailrace/.cache, source: { persistentVolumeClaim: { claimName: {{ toJson . }} } } }
{{- end }}
{{- with .own.sharedMemory }}
# vLLM's processes talk through it.
shm: { mountPath: /dev/shm, source: { emptyDir: { medium: Memory, sizeLimit: {{ toJson . }} } } }
{{- end }}
{{- end }}
