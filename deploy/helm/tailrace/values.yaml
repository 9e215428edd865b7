# See docs/kubernetes.md. Required: image, kafka.brokers, and an image and a model for each pool.

# Of gateways, pipeline workers and dispatchers: the target `services` of deploy/Dockerfile. Each may name its own.
image: ""

kafka:
  brokers: "" # HOST:PORT[,HOST:PORT]
  prefix: tailrace # Each release on one Kafka needs its own.
  securityProtocol: PLAINTEXT # Or SSL, SASL_PLAINTEXT, SASL_SSL.
  saslMechanism: PLAIN # Or SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER.
  username: "" # For a user per service, set TAILRACE_KAFKA_USERNAME and TAILRACE_KAFKA_PASSWORD in its `pod.env`.
  oauthTokenUrl: ""
  oauthClientId: ""
  oauthScope: ""
  oauthExtensions: [] # Each NAME=VALUE.
  awsRegion: "" # For MSK's IAM.

# Each is { secret: NAME, key: KEY } for a Secret of yours, or { value: TEXT } for one that the chart makes.
# Each reaches only the services that need it. A changed `value` restarts their pods, unless it is a TOML file.
secrets:
  apiKey: {} # NAME=KEY, with spaces between several.
  apiKeysFile: {} # TOML. It is read again when it changes.
  guardsFile: {} # Likewise. Mount a gitleaks file that it names with `pod.volumes`.
  pricesFile: {} # Likewise.
  routesFile: {} # Likewise.
  mcpServersFile: {} # Likewise. Gateways and dispatchers must both reach the servers that it lists.
  adminKey: {} # The operator's secret.
  databaseUrl: {} # Required: postgresql://USER:PASSWORD@HOST/NAME
  hfToken: {}
  kafkaPassword: {}
  kafkaOauthClientSecret: {}
  kafkaCaFile: {}
  kafkaCertFile: {}
  kafkaKeyFile: {}

# For files and batches. Set one of the two.
files:
  url: "" # s3://BUCKET/PREFIX, with credentials from `serviceAccount.annotations` or `pod.envFrom`.
  claim: "" # A PersistentVolumeClaim of yours, with ReadWriteMany.

# Flags without their dashes, such as `log-level: debug`. These go to every service.
# `false` gives `--no-...`, a map gives JSON, and `null` nothing. `$(NAME)` is plain text, also in `pod.env`.
options:
  log-format: json
# These go to gateways and dispatchers, which should have the same limits.
streamOptions:
  shared-limits: true

# `::` on an IPv6 cluster.
listenAddress: 0.0.0.0

# For every pod. A service's own `pod` is laid over it: maps are merged, and lists are replaced.
pod:
  resources: {}
  env: {} # NAME: text, or NAME: { secretKeyRef: ... } or any other `valueFrom`.
  envFrom: []
  volumes: []
  volumeMounts: []
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # By default, replicas prefer different nodes.
  priorityClassName: ""
  runtimeClassName: ""
  imagePullPolicy: ""
  imagePullSecrets: []
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  containerSecurityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: { drop: [ALL] }

serviceAccount:
  existing: "" # Without a name, the chart makes one.
  annotations: {} # Such as a cloud role for S3 or MSK.

gateway:
  image: ""
  replicas: 2
  maxUnavailable: 1 # The disruption budget: a number or a percentage.
  drainSeconds: 30 # A pod of any service is killed 15 s after that.
  # A pod that is to stop serves this much longer, until load balancers have dropped it.
  preStopSeconds: 10
  options: {} # Such as oidc-issuer. For four cores, set `workers: 4` and raise the requests.
  pod:
    resources:
      requests: { cpu: "1", memory: 2Gi }
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 60

pipeline:
  image: ""
  replicas: 2
  maxUnavailable: 1
  drainSeconds: 30
  options: {}
  pod:
    resources:
      requests: { cpu: 500m, memory: 512Mi }

dispatcher:
  image: ""
  replicas: 2
  maxUnavailable: 1
  drainSeconds: 30
  queuedModels: [] # Besides those of the pools.
  options: {}
  pod:
    resources:
      requests: { cpu: 250m, memory: 512Mi }

# Engines, by the name of their pool. Each is laid over `poolDefaults`.
#   qwen: { model: Qwen/Qwen3-8B, replicas: 2 }
pools: {}

poolDefaults:
  image: "" # deploy/Dockerfile.vllm, or the target `engine-cpu` of deploy/Dockerfile.
  engine: vllm
  role: both # Or prefill and decode, in two pools of one model.
  model: ""
  servedNames: [] # By default, the model's own.
  modelVersion: ""
  adapters: {} # NAME: PATH
  replicas: 1
  maxUnavailable: 1
  gpus: 1 # For each engine.
  gpuResource: nvidia.com/gpu
  sharedMemory: 8Gi
  cacheClaim: "" # A PersistentVolumeClaim for downloads. Without one, each pod downloads the model.
  startupSeconds: 1800 # To download and load the model.
  drainSeconds: 120
  # The default starts a new engine before it stops an old one, and so needs spare GPUs.
  rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  options: {} # Also vLLM's, such as `tensor-parallel-size: 2`.
  pod:
    resources:
      requests: { cpu: "2", memory: 8Gi }
  # Needs KEDA, and `monitoring.prometheusUrl`.
  autoscaling:
    enabled: false
    minReplicas: 0
    maxReplicas: 4
    backlogPerReplica: 1000 # Pools that share a name each count all of its queued requests.
    choicesPerReplica: 128 # Keep this below `max-num-seqs`.
    cooldownSeconds: 600 # The pool shrinks this long after the need has gone.

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  labels: {} # By which your Prometheus selects them.
  interval: 10s
  disabledAlerts: []
  # For KEDA: where it asks, and the name of a TriggerAuthentication with a bearer token, if it needs one.
  prometheusUrl: ""
  prometheusAuthentication: ""
