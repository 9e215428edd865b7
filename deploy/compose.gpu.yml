# vLLM on an NVIDIA GPU: docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  engine:
    image: tailrace-engine-vllm
    build: !override { context: ., dockerfile: deploy/Dockerfile.vllm }
    pull_policy: build
    environment:
      TAILRACE_ENGINE: vllm
      TAILRACE_MODEL: ${TAILRACE_MODEL:-Qwen/Qwen3-8B}
      TAILRACE_MAX_MODEL_LEN: ${TAILRACE_MAX_MODEL_LEN:-16384}
    # vLLM's processes talk through shared memory.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
