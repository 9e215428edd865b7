{{/* The pod of any role. It wants a dict of `root` and `own`, which is a workload. */}}
{{- define "tailrace.pod" -}}
{{- $own := .own }}
{{- $pod := $own.pod }}
{{- $resources := $pod.resources | default dict }}
{{- $tolerations := $pod.tolerations | default list }}
{{- if $own.gpus }}
  {{- $resources = mergeOverwrite $resources (dict "limits" (dict $own.gpuResource $own.gpus)) }}
  {{- $tolerations = append $tolerations (dict "key" $own.gpuResource "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- $volumes := include "tailrace.volumes" . | fromYaml -}}
metadata:
  labels: {{- merge (dict) $own.selector ($pod.labels | default dict) | toYaml | nindent 4 }}
  annotations:
    tailrace/secrets: {{ include "tailrace.secretsChecksum" . | quote }}
    {{- with $pod.annotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: {{ include "tailrace.serviceAccount" .root | quote }}
  automountServiceAccountToken: false
  # Their variables would look like options of Tailrace or of vLLM.
  enableServiceLinks: false
  # So that the service is not process 1, which must reap orphans, and ignores signals while it starts.
  shareProcessNamespace: true
  # After its drain, a service may need 10 s to leave.
  terminationGracePeriodSeconds: {{ add ($own.preStopSeconds | default 0) $own.drainSeconds 15 }}
  {{- range list "securityContext" "imagePullSecrets" "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- if get $pod . }}
  {{- pick $pod . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  topologySpreadConstraints:
    {{- with $pod.topologySpreadConstraints }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- toYaml $own.selector | nindent 10 }}
    {{- end }}
  containers:
    - name: {{ $own.role }}
      image: {{ toJson $own.image }}
      {{- with $pod.imagePullPolicy }}
      imagePullPolicy: {{ . }}
      {{- end }}
      args: {{- include "tailrace.args" . | nindent 8 }}
      env: {{- include "tailrace.env" . | trim | nindent 8 }}
      {{- with $pod.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - { name: http, containerPort: {{ include "tailrace.port" $own.role }} }
      # Loading a model can hold up /health, so an engine's start lasts until it is ready.
      startupProbe:
        httpGet: { port: http, path: {{ eq $own.role "engine" | ternary "/ready" "/health" }} }
        periodSeconds: 5
        timeoutSeconds: 4
        failureThreshold: {{ divf ($own.startupSeconds | default 120) 5 | ceil | int }}
      livenessProbe:
        httpGet: { port: http, path: /health }
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      # A gateway with no engine still serves stored responses, and takes the batches that wake a pool.
      readinessProbe:
        httpGet: { port: http, path: {{ eq $own.role "gateway" | ternary "/available" "/ready" }} }
        periodSeconds: 5
        timeoutSeconds: 4
        failureThreshold: 3
      {{- with $own.preStopSeconds }}
      lifecycle:
        preStop: { sleep: { seconds: {{ int . }} } }
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{- toYaml $resources | nindent 8 }}
      securityContext: {{- toYaml $pod.containerSecurityContext | nindent 8 }}
      volumeMounts:
        {{- range $name, $volume := $volumes }}
        - { name: {{ $name }}, mountPath: {{ $volume.mountPath }} }
        {{- end }}
        {{- with $pod.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    {{- range $name, $volume := $volumes }}
    - name: {{ $name }}
      {{- toYaml $volume.source | nindent 6 }}
    {{- end }}
    {{- with $pod.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
