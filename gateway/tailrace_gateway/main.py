"""The processes of a gateway and of a dispatcher."""

import asyncio
import socket

from tailrace_gateway.crew import ALONE, Crew
from tailrace_gateway.offload import favour_the_loop
from tailrace_gateway.storage.expiry import keep_sweeping
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.server import WebServer, open_port
from tailrace_runtime import tracing
from tailrace_runtime.service import Service
from tailrace_runtime.settings import DispatcherSettings, GatewaySettings
from tailrace_runtime.status import serve_status


async def serve(
    service: Service, settings: GatewaySettings, crew: Crew = ALONE, listener: socket.socket | None = None
) -> None:
    """The workers of one gateway have a `crew` and a `listener` in common."""
    favour_the_loop()
    tracing.start(service, "gateway")
    hub = Hub(service, settings, crew=crew)
    server = WebServer(hub, settings)
    listener = listener or open_port(settings)
    (serving,) = crew.holdings("serving", 1)
    # One listens at once, so that `/health` answers while Kafka does not. No other takes a request before
    # it could serve it, nor lets `/ready` pass while that one could not.
    if listens_early := crew.number == 0 and not serving.total:
        await server.start(listener)
    try:
        await hub.join()
        if not listens_early:
            while crew.number and not serving.total:
                await asyncio.sleep(0.05)
            await server.start(listener)
        serving.add(1)
        if server.joint_metrics:
            await server.joint_metrics.start()
        service.spawn(keep_sweeping(hub.storage, lambda: hub.presence.is_first))
        await service.until_stopped()
        await server.stop_listening()
        await service.drain(lambda: server.is_busy)
        hub.streams.abandon_all()
    finally:
        await server.close()
    await hub.leave()


async def dispatch(service: Service, settings: DispatcherSettings) -> None:
    """It has nothing to drain: its streams go on, and its successor collects them."""
    # These are imported here, since their metrics would otherwise show on gateways too.
    from tailrace_gateway.dispatch.dispatcher import Dispatcher
    from tailrace_gateway.dispatch.paused import PausedWork

    favour_the_loop()
    hub = Hub(service, settings, "dispatcher")
    dispatcher = Dispatcher(service, hub, settings)
    paused = PausedWork(hub)
    async with serve_status(settings, lambda: dispatcher.why_not_ready() or paused.why_not_ready()):
        await hub.join()
        await dispatcher.start()
        await service.until_stopped()
        await dispatcher.stop()
    await hub.leave()
