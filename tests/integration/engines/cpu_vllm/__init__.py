"""What real vLLM needs in order to run without a GPU."""

import os
from pathlib import Path

CONTEXT = 512
FOLDER = str(Path(__file__).parent)
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")])),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # Or one of vLLM's libraries starts building GPU tools when it is imported.
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
}
# With these, vLLM picks Model Runner V2, as on a GPU, and Triton's interpreter runs its kernels.
# vLLM accepts a Triton that has no driver only if the list of devices is empty.
V2_ENVIRONMENT = ENVIRONMENT | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# TRITON_INTERPRET=1 moves every test to that runner.
ALL_RUN_V2 = os.environ.get("TRITON_INTERPRET") == "1"
if ALL_RUN_V2:
    ENVIRONMENT = V2_ENVIRONMENT
# Most CPUs are several times slower in the model's own bfloat16.
DTYPE = "float32"
FLAGS = [
    *("--enforce-eager", "--worker-cls", "torch_cpu_worker.Worker", "-cc", '{"custom_ops":["none"]}'),
    *("--kv-cache-memory-bytes", str(1 << 29), "--max-num-batched-tokens", "128"),
]
# The first start after an install compiles thousands of modules.
START_SECONDS = 600
