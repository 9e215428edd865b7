"""Finds free ports, and explains busy ones."""

import errno
import os
import socket

from tailrace_runtime.errors import UserError


def free_port() -> int:
    """A loopback port that the system hands to nobody else for the next minute.

    Closing the accepting side first leaves the port in TIME_WAIT, where only a server that asks for it by
    number (with SO_REUSEADDR, as servers do) can have it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return int(server.getsockname()[1])


def require_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} on {host} is already in use: choose another with --port.") from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise UserError(f"Cannot listen on {host}:{port} ({reason}).") from None


def is_listening(host: str, port: int, timeout: float = 1) -> bool:
    try:
        socket.create_connection((host, port), timeout).close()
    except OSError:
        return False
    return True
