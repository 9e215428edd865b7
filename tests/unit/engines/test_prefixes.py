import random
from array import array

import pytest

from tailrace_agents.cache.held import RecentPrompts
from tailrace_agents.cache.vllm_events import VllmBlocks
from tailrace_runtime.models.prefixes import held_tokens, prefix_hashes

PROMPT = array("I", random.Random(1).choices(range(50_000), k=2200))


def stored(size, first, last, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(range(first, last)),
        "parent_block_hash": first - 1 if first else None,
        "token_ids": PROMPT[first * size : last * size].tolist(),
        "block_size": size,
        "medium": "GPU",
        **fields,
    }


def believed(blocks, adapter=None, salt=None):
    return held_tokens(prefix_hashes(PROMPT, adapter, salt), blocks.held.counts)


@pytest.mark.parametrize("size", [16, 128, 528])
def test_vllms_blocks_of_any_size_give_the_gateways_hashes(size):
    blocks, count = VllmBlocks(), len(PROMPT) // size
    for event in (stored(size, 0, 1), stored(size, 1, count), stored(size, 1, 2)):
        blocks.take(event)
    assert believed(blocks) == count * size // 128 * 128
    # The second block is there twice.
    blocks.take({"type": "BlockRemoved", "block_hashes": list(range(1, count)), "medium": "GPU"})
    assert believed(blocks) == 2 * size // 128 * 128
    blocks.take({"type": "AllBlocksCleared"})
    assert not blocks.held.counts and blocks.held.take_changes() == (set(), set())


@pytest.mark.parametrize(
    "owner", [(None, "pepper"), ("tuned", None), ("tuned", "pepper"), ("tuned", "tuned")]
)
def test_a_salt_or_an_adapter_shares_no_prefix(owner):
    blocks = VllmBlocks()
    blocks.take(stored(128, 0, 4, lora_name=owner[0], extra_keys=[[key for key in owner if key], None]))
    others = {(None, None), (None, "tuned"), ("pepper", None), ("tuned", None), (None, "pepper")} - {owner}
    assert believed(blocks, *owner) == 512 and not any(believed(blocks, *other) for other in others)


@pytest.mark.parametrize("whole", ["full_attention", "mla_attention", "sink_full_attention"])
@pytest.mark.parametrize("other", ["mamba", "sliding_window", "chunked_local_attention", "cross_attention"])
def test_of_a_hybrid_model_the_group_with_every_block_is_followed(whole, other):
    blocks = VllmBlocks()
    blocks.take(stored(128, 0, 1, group_idx=0, kv_cache_spec_kind=other))
    blocks.take(stored(128, 0, 10, group_idx=1, kv_cache_spec_kind=whole))
    blocks.take({"type": "BlockRemoved", "block_hashes": [0], "medium": "GPU", "group_idx": 0})
    assert believed(blocks) == 1280
    blocks.take({"type": "BlockRemoved", "block_hashes": [8, 9], "medium": "GPU", "group_idx": 1})
    assert believed(blocks) == 1024


def test_recent_prompts_lose_the_oldest_ones_end_first():
    cache = RecentPrompts(1024)
    older, newer = prefix_hashes(PROMPT[:800], None, None), prefix_hashes(PROMPT[1:600], None, None)
    cache.use(older)
    cache.held.take_changes()
    cache.use(newer)
    assert (cache.cached_tokens(older), cache.cached_tokens(newer)) == (512, 512)
    assert cache.held.take_changes() == (set(newer), set(older[4:]))
