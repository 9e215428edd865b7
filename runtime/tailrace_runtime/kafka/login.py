"""Turns the broker addresses and login settings into options for aiokafka's clients."""

import ssl
from typing import Any

from aiokafka.helpers import create_ssl_context

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.oauth import token_provider
from tailrace_runtime.service.settings import KafkaSettings


def login_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": _addresses(settings.kafka),
        "client_id": "tailrace",
        "security_protocol": settings.kafka_security_protocol,
        "ssl_context": _ssl_context(settings),
    }
    if not settings.kafka_security_protocol.startswith("SASL"):
        return options
    options["sasl_mechanism"] = settings.kafka_sasl_mechanism
    if settings.kafka_sasl_mechanism == "OAUTHBEARER":
        options["sasl_oauth_token_provider"] = token_provider(settings)
    elif settings.kafka_username and settings.kafka_password:
        options["sasl_plain_username"] = settings.kafka_username
        options["sasl_plain_password"] = settings.kafka_password.get_secret_value()
    else:
        raise UserError("SASL needs --kafka-username and --kafka-password.")
    return options


def _addresses(text: str) -> list[str]:
    addresses = []
    for part in text.split(","):
        host, _, port = part.strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UserError(f"--kafka wants HOST:PORT, not {part.strip()!r}.")
        host = host.strip("[]")
        addresses.append(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return addresses


def _ssl_context(settings: KafkaSettings) -> ssl.SSLContext | None:
    if not settings.kafka_security_protocol.endswith("SSL"):
        return None
    files = {
        "cafile": settings.kafka_ca_file,
        "certfile": settings.kafka_cert_file,
        "keyfile": settings.kafka_key_file,
    }
    try:
        context: ssl.SSLContext = create_ssl_context(**files)
    except (OSError, TypeError) as error:
        named = ", ".join(str(path) for path in files.values() if path)
        raise UserError(f"Cannot load the TLS files for Kafka ({named}): {error}.") from None
    return context
