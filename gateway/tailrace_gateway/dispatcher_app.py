"""Assembles a dispatcher's process, and runs it."""

from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.dispatcher import Dispatcher
from tailrace_gateway.dispatch.launcher import Launcher
from tailrace_gateway.dispatch.limiter import DispatchLimiter
from tailrace_gateway.dispatch.names import ModelNames
from tailrace_gateway.dispatch.paused import PausedWork
from tailrace_gateway.dispatch.response_runner import ResponseRunner
from tailrace_gateway.dispatch.runner import RequestRunner
from tailrace_gateway.offload import shorten_gil_switch_interval
from tailrace_gateway.services import GatewayServices
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.settings import DispatcherSettings
from tailrace_runtime.service.status import serve_status


async def dispatch(service: Service, settings: DispatcherSettings) -> None:
    """Run a dispatcher. When it stops, its streams go on, and its successor collects them."""
    shorten_gil_switch_interval()
    parts = GatewayServices(service, settings, "dispatcher")
    dispatcher = Dispatcher(service, parts.presence, _context(parts, settings))
    paused = PausedWork(parts.keyring, parts.presence)

    def why_not_ready() -> str | None:
        return parts.readiness.why_no_requests() or dispatcher.why_not_ready() or paused.why_not_ready()

    async with serve_status(settings, why_not_ready):
        await parts.join(dispatcher.describe)
        dispatcher.start()
        await service.until_stopped()
        await dispatcher.stop()
        await parts.runs.stop()
    await parts.leave()


def _context(parts: GatewayServices, settings: DispatcherSettings) -> DispatchContext:
    stored_streams, queue, transport = parts.stored_streams, parts.queue, parts.transport
    names = ModelNames(parts.database, settings.queued_models, parts.catalog.routes)
    launcher = Launcher(
        parts.keyring, parts.directory, parts.catalog, names, parts.starter, transport.start_wait_s
    )
    return DispatchContext(
        cluster=parts.cluster,
        transport=transport,
        database=parts.database,
        store=parts.file_store,
        stored_streams=stored_streams,
        keyring=parts.keyring,
        names=names,
        limiter=DispatchLimiter(parts.keyring, parts.directory, parts.catalog, parts.roster),
        runner=RequestRunner(
            launcher, stored_streams, parts.operations(), parts.input_guard, settings.max_body_bytes
        ),
        response_runner=ResponseRunner(
            launcher, stored_streams, queue, parts.response_creator, parts.histories
        ),
    )
