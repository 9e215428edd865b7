"""`/admin/requests/{id}/cancel`."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from tailrace_gateway.api.admin.common import not_found
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.storage.batches import PREFIXES, cancel_batch, read_batch
from tailrace_gateway.storage.ids import is_id
from tailrace_gateway.storage.work import team_of_work
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.teams.audit import log_action
from tailrace_gateway.teams.requests import find_request
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.usage_rows import OPEN_STATUSES
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_schemas.api.usage import Cancellation
from tailrace_schemas.records.clean import BY_OPERATOR
from tailrace_schemas.records.ids import stream_address

# A stream's row comes within about a second of its start, and changes as soon after its end.
ROW_WAIT_S = 3


@dataclass(frozen=True)
class CancellingApi:
    cluster: Cluster
    database: Database
    stored_streams: StoredStreams

    def operations(self) -> list[Operation]:
        return [Operation("POST", "/admin/requests/{id}/cancel", self.cancel_request, Cancellation)]

    async def cancel_request(self, request: ApiRequest) -> Outcome:
        """Cancel any team's stream or batch."""
        item_id = request.path["id"]
        if any(is_id(item_id, prefix) for prefix in PREFIXES.values()):
            return await self.database.write(_cancel_batch, item_id, request.action)
        if not (address := stream_address(item_id)) or address.tokens_lane >= self.cluster.lanes:
            raise not_found("request", item_id)
        await self.database.write(log_action, request.action, {})
        await self.stored_streams.cancel_any(item_id, BY_OPERATOR)
        row = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ROW_WAIT_S):
                while (
                    not (row := await self.database.read(find_request, item_id))
                    or row["status"] in OPEN_STATUSES
                ):
                    await asyncio.sleep(0.1)
        if row is None:
            raise not_found("request", item_id)
        return {
            "id": item_id,
            "team": row["team"],
            "status": "cancelling" if row["status"] in OPEN_STATUSES else row["status"],
        }


def _cancel_batch(connection: Connection, batch_id: str, action: str) -> dict[str, Any]:
    if not (row := read_batch(connection, batch_id)):
        raise not_found("request", batch_id)
    team, row = team_of_work(connection, batch_id), cancel_batch(connection, row)
    log_action(connection, action, {})
    if not row.cancelled_at:
        return {"id": batch_id, "team": team, "status": "completed"}
    return {"id": batch_id, "team": team, "status": "cancelled" if row.has_ended else "cancelling"}
