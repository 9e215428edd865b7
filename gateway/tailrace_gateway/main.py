"""The processes of a gateway and of a dispatcher."""

from tailrace_gateway.offload import favour_the_loop
from tailrace_gateway.storage.expiry import keep_sweeping
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.server import WebServer
from tailrace_runtime.service import Service
from tailrace_runtime.settings import DispatcherSettings, GatewaySettings
from tailrace_runtime.status import serve_status


async def serve(service: Service, settings: GatewaySettings) -> None:
    favour_the_loop()
    hub = Hub(service, settings)
    server = WebServer(hub, settings)
    # First, so that `/health` answers while Kafka does not.
    await server.start()
    try:
        await hub.join()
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
    # Here, since a gateway has no use for it, and its metrics would show there.
    from tailrace_gateway.dispatch.dispatcher import Dispatcher

    favour_the_loop()
    hub = Hub(service, settings, "dispatcher")
    dispatcher = Dispatcher(service, hub, settings)
    async with serve_status(settings, dispatcher.why_not_ready):
        await hub.join()
        await dispatcher.start()
        await service.until_stopped()
        await dispatcher.stop()
    await hub.leave()
