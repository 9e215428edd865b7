"""Runs vLLM's own wheel, which is built for CUDA, on a CPU.

The wheel has the whole CPU back end in Python but none of its compiled kernels. These are plain PyTorch
stand-ins for the few that a dense Llama-style model needs. They follow private signatures of vLLM 0.33.
"""

import torch
import torch.nn.functional as F
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


def op(fn):
    setattr(torch.ops._C, fn.__name__, fn)


@op
def init_cpu_memory_env(nodes):
    pass


@op
def get_scheduler_metadata(*args):
    return torch.empty(0)


@op
def greedy_argmax(logits):
    return logits.argmax(-1).view(-1)


@op
def fused_gumbel_argmax(logits, seeds):
    noise = torch.stack(
        [
            torch.empty(logits.shape[1]).exponential_(generator=torch.Generator().manual_seed(s))
            for s in seeds.tolist()
        ]
    )
    return (logits - noise.clamp_min(1e-30).log()).argmax(-1)


@op
def compute_slot_mapping_kernel_impl(starts, positions, block_table, slots, block_size):
    rows = torch.repeat_interleave(starts.diff().long())
    pos = positions[: len(rows)]
    slots[: len(rows)] = block_table[rows, pos // block_size].long() * block_size + pos % block_size


@op
def cpu_attn_reshape_and_cache(key, value, k_cache, v_cache, slots, *rest):
    size, n = k_cache.shape[2], len(slots)  # caches: [blocks, kv_heads, block_size, head]
    block, offset = slots // size, slots % size
    k_cache[block, :, offset] = key[:n]
    v_cache[block, :, offset] = value[:n]


@op
def cpu_attention_with_kv_cache(
    query,
    k_cache,
    v_cache,
    out,
    starts,
    seq_lens,
    scale,
    causal,
    alibi,
    window,
    block_table,
    softcap,
    meta,
    sinks,
    *rest,
):
    assert alibi is None and sinks is None and not softcap and window in (-1, None)
    size, starts = k_cache.shape[2], starts.tolist()
    for i, n in enumerate(seq_lens.tolist()):
        a, b = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-n // size)]
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (k_cache, v_cache))
        mask = None if b - a == 1 or not causal else torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        o = F.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        out[a:b] = o[0].transpose(0, 1)


class Worker(CPUWorker):
    def init_device(self):
        if self.use_v2_model_runner:
            import wide_blocks

            wide_blocks.install()
            # The kernel for top-k and top-p does not run in the interpreter, so use vLLM's PyTorch version.
            topk_topp_sampler.HAS_TRITON = False
        super().init_device()
