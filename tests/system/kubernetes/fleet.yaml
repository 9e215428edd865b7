# Values that turn on every kind of object. Nothing connects to the addresses here.
image: tailrace:1
kafka:
  brokers: 127.0.0.1:9092
  securityProtocol: SASL_SSL
  saslMechanism: SCRAM-SHA-512
  username: tailrace
secrets:
  apiKeysFile: { value: 'search = "sk-1"' }
  databaseUrl: { value: "postgresql://127.0.0.1/tailrace" }
  hfToken: { value: hf-1 }
  kafkaPassword: { secret: kafka-user, key: password }
  kafkaCaFile: { secret: kafka-authority, key: ca.crt }
files: { claim: files }
gateway:
  options: { workers: 2 }
  autoscaling: { enabled: true }
poolDefaults:
  image: tailrace-vllm:1
  cacheClaim: models
pools:
  stable:
    model: Qwen/Qwen3-8B
    servedNames: [chat]
    modelVersion: "1.9"
    replicas: 3
    gpus: 2
    options: { tensor-parallel-size: 2 }
  canary:
    model: my-team/tuned
    servedNames: [chat]
    modelVersion: "1.10"
    maxUnavailable: 50%
  offline:
    model: Qwen/Qwen2.5-7B
    adapters: { sql: my-team/sql }
    autoscaling: { enabled: true }
monitoring:
  serviceMonitor: true
  alerts: true
  labels: { release: prometheus }
  prometheusUrl: http://127.0.0.1:9090
