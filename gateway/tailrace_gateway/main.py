"""A gateway's process."""

from tailrace_gateway.offload import favour_the_loop
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.server import WebServer
from tailrace_runtime.errors import UserError
from tailrace_runtime.service import Service
from tailrace_runtime.settings import GatewaySettings


async def serve(service: Service, settings: GatewaySettings) -> None:
    if settings.request_timeout >= settings.retention_hours * 3600:
        raise UserError(
            "--request-timeout must be shorter than --retention-hours, or streams could not recover."
        )
    favour_the_loop()
    hub = Hub(service, settings)
    server = WebServer(hub)
    # First, so that `/health` answers while Kafka does not.
    await server.start()
    try:
        await hub.join()
        await service.until_stopped()
        await server.stop_listening()
        await service.drain(lambda: server.is_busy)
        hub.streams.abandon_all()
    finally:
        await server.close()
    await hub.leave()
