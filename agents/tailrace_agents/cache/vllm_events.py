"""Follows vLLM's KV events, and keeps track of the prefixes that its cache holds."""

import logging
import tempfile
from array import array
from dataclasses import dataclass
from typing import Any

from tailrace_agents.cache.held import HeldPrefixes
from tailrace_runtime.models.prefixes import Prefix

log = logging.getLogger("tailrace.engine")
# These kinds of layers cache every block of a prompt. Others, such as Mamba and sliding windows, skip some.
_CACHE_EVERY_BLOCK = ("full_attention", "mla_attention", "sink_full_attention")


@dataclass(slots=True)
class _Block:
    # The prefix up to the block's last token.
    prefix: Prefix
    # Tailrace's hashes of the prefixes that end inside the block.
    hashes: list[int]
    copies: int = 0


class VllmBlocks:
    """Tracks vLLM's blocks by vLLM's own hashes. Only hashes of their tokens leave this class."""

    def __init__(self) -> None:
        self.held = HeldPrefixes()
        self._blocks: dict[int | bytes, _Block] = {}
        # A model with several kinds of layers has a group of blocks for each. One of them is followed.
        self._group: int | None = None

    def take(self, event: dict[str, Any]) -> None:
        if event["type"] == "AllBlocksCleared":
            self.clear()
        elif event.get("medium") not in (None, "GPU"):
            return
        elif event["type"] == "BlockStored":
            self._store(event)
        elif event["type"] == "BlockRemoved" and (event.get("group_idx") or 0) == self._group:
            for name in event["block_hashes"]:
                self._remove(name)

    def clear(self) -> None:
        for block in self._blocks.values():
            self.held.remove(block.hashes)
        self._blocks.clear()

    def _store(self, event: dict[str, Any]) -> None:
        names, tokens, size = event["block_hashes"], array("I", event["token_ids"]), event["block_size"]
        group = event.get("group_idx") or 0
        kind = event.get("kv_cache_spec_kind") or "full_attention"
        if kind not in _CACHE_EVERY_BLOCK or len(tokens) != len(names) * size:
            return
        self._group = group if self._group is None else self._group
        if group != self._group or not (prefix := self._start(event)):
            return
        for number, name in enumerate(names):
            prefix, hashes = prefix.extended(tokens[number * size : (number + 1) * size])
            if name not in self._blocks:
                self._blocks[name] = _Block(prefix, hashes)
                self.held.add(hashes)
            self._blocks[name].copies += 1

    def _start(self, event: dict[str, Any]) -> Prefix | None:
        if (parent := event["parent_block_hash"]) is not None:
            return self._blocks[parent].prefix if parent in self._blocks else None
        # The first block's extra keys are the adapter's name, pairs for images, and the salt.
        adapter, extra_keys = event.get("lora_name"), (event.get("extra_keys") or [None])[0] or []
        salts = [key for key in extra_keys[1 if adapter else 0 :] if isinstance(key, str)]
        return Prefix.empty(adapter, salts[0] if salts else None)

    def _remove(self, name: int | bytes) -> None:
        if block := self._blocks.get(name):
            block.copies -= 1
            if not block.copies:
                self.held.remove(self._blocks.pop(name).hashes)


class KvEvents:
    def __init__(self) -> None:
        self.blocks = VllmBlocks()
        # Only this user can open the folder. Events hold prompts, and vLLM's default serves them to anyone.
        self._folder = tempfile.TemporaryDirectory(prefix="tailrace-")
        self.endpoint = f"ipc://{self._folder.name}/kv-events"

    async def follow(self) -> None:
        """Follow the events. If that fails, streams keep running and only routing gets worse."""
        try:
            await self._follow()
        except Exception:
            log.exception("Cannot follow vLLM's KV events")
            self.blocks.clear()

    async def _follow(self) -> None:
        import msgspec
        import zmq.asyncio

        with self._folder, zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
            socket.subscribe(b"")
            socket.connect(self.endpoint)
            expected = 0
            while True:
                _, number, batch = await socket.recv_multipart()
                if int.from_bytes(number) != expected:
                    log.warning("Some of vLLM's KV events were lost, so routing forgets what it holds")
                    self.blocks.clear()
                expected = int.from_bytes(number) + 1
                for event in msgspec.msgpack.decode(batch)[1]:
                    self.blocks.take(event)
