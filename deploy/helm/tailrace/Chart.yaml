apiVersion: v2
name: tailrace
description: An OpenAI-compatible LLM server whose token streams live in Kafka
type: application
version: 0.1.0
appVersion: 0.1.0
# For the `sleep` hook of gateways.
kubeVersion: ">=1.30.0-0"
