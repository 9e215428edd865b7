"""Finds free ports, and explains busy ones."""

import socket

from tailrace_runtime.service.status import listen


def free_port() -> int:
    """Return a loopback port that the system assigns to no other process for the next minute.

    Closing the accepting side first leaves the port in TIME_WAIT, where only a server that asks for it by
    number (with SO_REUSEADDR, as servers do) can have it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return int(server.getsockname()[1])


def require_free(host: str, port: int) -> None:
    listen(host, port, "--port").close()


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True
