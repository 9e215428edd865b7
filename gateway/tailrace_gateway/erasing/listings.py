"""Finds the files and batches to erase, under `--files-url`."""

import contextlib

from tailrace_gateway.dispatch.batch_input import text_lines
from tailrace_gateway.erasing.streams import StreamSearch
from tailrace_gateway.erasing.targets import Targets, users_in
from tailrace_gateway.storage.batches import INPUT, LISTINGS, PREFIXES, Batches, streams_of
from tailrace_gateway.storage.files import FILE_PREFIX, FILES_LISTING, content_path
from tailrace_gateway.storage.objects import KeyHash, Storage, data_path, is_id
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.text import as_utf8
from tailrace_schemas.api.batches import MAX_MESSAGE_BATCH_BYTES
from tailrace_schemas.records.storage import StoredFile


class ListingSearch:
    def __init__(self, storage: Storage, targets: Targets) -> None:
        self._storage, self._targets = storage, targets
        # These map each item's id to its owner.
        self.files: dict[str, KeyHash] = {}
        self.batches: dict[str, KeyHash] = {}
        # These input files of erased batches are not erased themselves.
        self.inputs_left: set[str] = set()

    async def run(self, streams: StreamSearch) -> None:
        """Find the targets. One request of a user selects its whole file or batch, since its text must go."""
        targets = self._targets
        files = await self._listed(FILES_LISTING, FILE_PREFIX)
        for file_id, owner in files.items():
            if await self._wants_file(file_id, owner):
                self.files[file_id] = owner
        for api, listing_prefix in LISTINGS.items():
            for batch_id, owner in (await self._listed(listing_prefix, PREFIXES[api])).items():
                if not (targets.is_by_owner or batch_id in targets.batches):
                    continue
                view = await Batches(self._storage, owner, api).get(batch_id)
                source = view.batch.input_file_id if view else None
                if (
                    not targets.users
                    or batch_id in streams.batches
                    or source in self.files
                    or await self._has_one_of(streams, batch_id)
                    or await self._names_a_user(data_path(batch_id, INPUT))
                ):
                    self.batches[batch_id] = owner
                    outputs = (view.state.output_file_id, view.state.error_file_id) if view else ()
                    self.files |= {file_id: owner for file_id in outputs if file_id and file_id in files}
                    if source and source in files and source not in self.files:
                        self.inputs_left.add(source)

    async def _listed(self, listing_prefix: str, id_prefix: str) -> dict[str, KeyHash]:
        """Return the owners by item id, for the targeted keys or, if there are none, for all keys."""
        owners = {KeyHash.of(name) for name in self._targets.keys}
        paths = (path.partition("/") for path in await self._storage.names(listing_prefix))
        return {
            item_id: KeyHash(owner)
            for owner, _, item_id in paths
            if is_id(item_id, id_prefix) and (owner in owners or not owners)
        }

    async def _wants_file(self, file_id: str, owner: KeyHash) -> bool:
        if not self._targets.users:
            return bool(self._targets.keys) or file_id in self._targets.files
        file = await self._storage.load(f"{FILES_LISTING}/{owner}/{file_id}", StoredFile)
        return (
            file is not None and file.purpose == "batch" and await self._names_a_user(content_path(file_id))
        )

    async def _has_one_of(self, streams: StreamSearch, batch_id: str) -> bool:
        """Return whether the batch lists a found stream. A stream found only in `results` names no batch."""
        async for ids in streams_of(self._storage, batch_id):
            if any(map(streams.has, ids)):
                return True
        return False

    async def _names_a_user(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, UnicodeError):
            async for lines in text_lines(as_utf8(self._storage.read(path)), MAX_MESSAGE_BATCH_BYTES):
                if any(_users_of(line.text or b"") & self._targets.users for line in lines):
                    return True
        return False


def _users_of(line: bytes) -> set[str]:
    try:
        return users_in(loads(line)["body"])
    except (ValueError, LookupError, TypeError):
        return set()
