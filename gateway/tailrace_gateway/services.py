"""Builds the parts that a gateway and a dispatcher have in common."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

from tailrace_gateway import instruments
from tailrace_gateway.api.batches.anthropic import MessageBatchesApi
from tailrace_gateway.api.batches.files import FilesApi
from tailrace_gateway.api.batches.openai import BatchesApi
from tailrace_gateway.api.chat import ChatApi
from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.completions import CompletionsApi
from tailrace_gateway.api.conversations import ConversationsApi
from tailrace_gateway.api.guarding.classifier import ClusterClassifier
from tailrace_gateway.api.guarding.input import InputGuard
from tailrace_gateway.api.mcp.servers import McpServers
from tailrace_gateway.api.messages import MessagesApi
from tailrace_gateway.api.models import ModelsApi
from tailrace_gateway.api.pooling import PoolingApi
from tailrace_gateway.api.pooling.classifying import ClassifierRequests
from tailrace_gateway.api.responses.builder import ResponseBuilder
from tailrace_gateway.api.responses.create import ResponseCreator
from tailrace_gateway.api.responses.history import Histories
from tailrace_gateway.api.responses.routes import ResponsesApi
from tailrace_gateway.api.responses.summaries import Summaries
from tailrace_gateway.api.runs.holder import RunHolder
from tailrace_gateway.api.runs.loop import RunServices
from tailrace_gateway.api.runs.shutdown import Shutdown
from tailrace_gateway.api.runs.turns import Turns
from tailrace_gateway.api.streams import StreamsApi
from tailrace_gateway.api.tokenize import TokenizeApi
from tailrace_gateway.errors import database_unavailable
from tailrace_gateway.importing import StorageOpener
from tailrace_gateway.limits.guards import Guards
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.reloading import FileWatch, reload_on_sighup
from tailrace_gateway.limits.sharing import SharedLimits
from tailrace_gateway.limits.worker_group import ALONE, WorkerGroup
from tailrace_gateway.routing.caches import Caches
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.routing.loads import Loads
from tailrace_gateway.routing.router import Router
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.stream_store import StreamStore
from tailrace_gateway.streams.inbox import Inbox
from tailrace_gateway.streams.log_loss import LogLossMonitor
from tailrace_gateway.streams.mirrors import Mirrors, MirrorStarter
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_gateway.streams.readiness import Readiness
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.teams.directory import Directory
from tailrace_runtime.database.database import Database
from tailrace_runtime.kafka.admin import join_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import keep_using_broker_time
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import settle_retention
from tailrace_runtime.kafka.topics import HOUR_MS, Topic, topics_of
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.metrics import BACKLOG, LAG
from tailrace_runtime.service.settings import StreamSettings

S = TypeVar("S", bound=StreamStarter)
LAST_WRITES_S = 2


class GatewayServices:
    def __init__(
        self,
        service: Service,
        settings: StreamSettings,
        role: Literal["gateway", "dispatcher"] = "gateway",
        worker_group: WorkerGroup = ALONE,
    ) -> None:
        self._service, self.settings = service, settings
        is_dispatcher = role == "dispatcher"
        on_bad_keys = "Keeping only the old API keys that are still in the file"
        self._keys_watch = FileWatch(settings.api_keys_file, instruments.BAD_KEYS_FILE, on_bad_keys)
        self.keyring = Keyring(settings, worker_group)
        self.cluster = cluster = Cluster(settings, topics_of(role))
        self.presence = presence = Presence(service, cluster, role)
        presence.group = worker_group.name
        self._guards = Guards(settings.guards_file, service, presence, bool(settings.mcp_servers_file))
        self._mcp_servers = McpServers(settings.mcp_servers_file)
        self.roster = roster = presence.roster
        writer, bulk_writer, loads = Writer(cluster), Writer(cluster), Loads(for_queued_work=is_dispatcher)
        self.transport = StreamTransport(settings, Inbox(writer), loads, writer, bulk_writer)
        self.registry = registry = Registry(cluster, writer)
        self.database = database = Database(settings, cluster, registry, as_error=database_unavailable)
        self.directory = Directory(settings, self.keyring, database, registry, presence)
        self._routes_watch = FileWatch(
            settings.routes_file, instruments.BAD_ROUTES_FILE, "Keeping the old routes"
        )
        reload_on_sighup(
            self._keys_watch,
            self._guards.watch,
            self.directory.prices_watch,
            self._routes_watch,
            self._mcp_servers.watch,
        )
        self._store_retention_ms = settings.store_retention_hours * HOUR_MS
        stream_store = StreamStore(database, self._store_retention_ms)
        self.file_store = FileStore(settings.files_url, database)
        self._opener = StorageOpener(cluster, registry, presence, self.file_store)
        # A dispatcher does not wait for engines here, since its work waits in the queue.
        engine_wait_s = 0 if is_dispatcher else settings.engine_wait
        self.catalog = ModelCatalog(settings, cluster, roster, engine_wait_s)
        self.queue = WorkQueue(stream_store, self.transport, roster)
        self.shared_limits = SharedLimits(self.keyring, presence)
        self._caches = Caches(cluster, roster)
        self.starter = self._new_starter(StreamStarter, self.transport, stream_store)
        # Mirrors count as load only for each other.
        mirror_loads = Loads(for_queued_work=True)
        mirror_starter = self._new_starter(
            MirrorStarter, replace(self.transport, loads=mirror_loads), stream_store
        )
        self.starter.on_start = Mirrors(service, self.catalog, self._guards, mirror_starter).on_start
        classifier = ClusterClassifier(
            ClassifierRequests(self.catalog), self.starter, self.transport, service.spawn
        )
        self.transport.inbox.on_ask = classifier.on_ask
        self.input_guard = InputGuard(self._guards, self.catalog, classifier)
        service.on_exit(self.input_guard.answerer.close)
        self.stored_streams = StoredStreams(self.transport, stream_store, self.keyring, self.queue)
        self.readiness = Readiness(cluster, presence, self.catalog, self.transport, self._opener.why_opening)
        self._build_responses(stream_store)
        presence.listeners += [loads.on_heartbeat, mirror_loads.on_heartbeat, self.catalog.on_heartbeat]
        if settings.shared_limits:
            presence.listeners.append(self.shared_limits.on_heartbeat)

    def _build_responses(self, store: StreamStore) -> None:
        keyring, directory, stored_streams = self.keyring, self.directory, self.stored_streams
        self.histories = histories = Histories(stored_streams, self.database, 2 * keyring.pools.largest_body)
        self._conversations = ConversationsApi(store, stored_streams, histories, keyring)
        self._summaries = summaries = Summaries(self.database)
        builder = ResponseBuilder(self.settings, self.catalog, summaries)
        turns = Turns(self.starter, stored_streams, Shutdown())
        for_runs = RunServices(
            builder, summaries, self._mcp_servers, self.input_guard, keyring, turns, directory
        )
        self.runs = RunHolder(self._service, self.presence, store, histories, for_runs)
        self.response_creator = ResponseCreator(
            self.settings,
            self.catalog,
            self.roster,
            keyring,
            directory,
            store,
            self.queue,
            histories,
            self._conversations,
            builder,
            self.runs,
        )

    def operations(self) -> list[Operation]:
        """Return the routes of every API."""
        settings, catalog, stored_streams = self.settings, self.catalog, self.stored_streams
        apis = (
            ChatApi(settings, catalog),
            CompletionsApi(catalog),
            ResponsesApi(self.response_creator, self.histories, stored_streams),
            self._conversations,
            MessagesApi(settings, catalog),
            PoolingApi(settings, catalog),
            StreamsApi(stored_streams),
            ModelsApi(catalog),
            TokenizeApi(settings, catalog),
            FilesApi(self.file_store),
            BatchesApi(self.file_store, self.queue, self.keyring),
            MessageBatchesApi(settings, self.file_store, self.queue, self.keyring),
        )
        return [operation for api in apis for operation in api.operations()]

    async def join(self, describe_more: Callable[[], dict[str, Any]] = dict) -> None:
        """Connect to Kafka and start the background tasks. `describe_more` adds fields to the heartbeats."""
        service, transport = self._service, self.transport
        await join_cluster(service, self.cluster)
        service.spawn(transport.writer.run())
        await settle_retention(self.cluster, self.registry)
        await self._guards.start(self.cluster, transport.writer)
        await self.database.join(service)
        await self.directory.start(service)
        clean = Follower(self.cluster, Topic.CLEAN, await self.presence.claim_lane())
        await clean.seek()
        await self._caches.join()
        transport.inbox.lane = clean.lane
        losses = LogLossMonitor(self.cluster, transport)
        clean.on_loss = losses.on_clean_lost
        for work in (
            transport.bulk_writer.run(),
            transport.inbox.run(clean),
            losses.watch_tokens(),
            losses.probe_quiet_streams(),
            self._caches.run(),
            self.registry.keep_refreshing(),
            self._opener.run(),
            self.starter.meter(),
            keep_using_broker_time(self.cluster),
            self._keys_watch.run(self.keyring.reload),
            self._mcp_servers.watch.run(self._mcp_servers.reload),
            self._summaries.preload_key(),
            self._routes_watch.run(self.catalog.routes.reload),
        ):
            service.spawn(work)
        await self.presence.start(lambda: self._describe(clean) | describe_more())
        service.spawn(self.runs.watch())
        self.readiness.clean = clean
        self._measure(clean)

    async def leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.transport.writer.flush(), LAST_WRITES_S)
        await self.presence.leave()

    def _new_starter(self, kind: type[S], transport: StreamTransport, store: StreamStore) -> S:
        presence, keyring = self.presence, self.keyring
        router = Router(self.settings.routing, transport.loads, self._caches, presence.rank)
        return kind(
            self._service,
            transport,
            presence,
            keyring,
            router,
            store,
            self.registry,
            self._guards,
            self.directory,
        )

    def _describe(self, clean: Follower) -> dict[str, Any]:
        keys = self.shared_limits.report() if self.settings.shared_limits else {}
        return {
            "streams": len(self.starter.owned),
            "keys": keys,
            "rules_hash": self._guards.rules_hash,
            "read_offset": clean.offset,
            "prefix_offsets": self.starter.chains.needed_offsets(),
            "store_retention_ms": self._store_retention_ms,
        }

    def _measure(self, clean: Follower) -> None:
        LAG.labels(Topic.CLEAN, clean.lane).set_function(lambda: clean.lag)
        BACKLOG.set_function(lambda: self.transport.backlog)
        instruments.STREAMS.set_function(lambda: len(self.starter.owned))

        def count(role: str) -> int:
            return len(self.roster.alive(role))

        for role in ("gateway", "pipeline", "engine", "dispatcher"):
            instruments.MEMBERS.labels(role).set_function(partial(count, role))
