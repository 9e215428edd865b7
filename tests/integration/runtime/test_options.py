import argparse

import pytest

from tailrace.options.parsing import add_options, as_environment, read_options
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import (
    DispatcherSettings,
    EngineSettings,
    GatewaySettings,
    PipelineSettings,
)
from tests.harness import run


def read(flags, environ, model=GatewaySettings):
    parser = argparse.ArgumentParser()
    add_options(parser, model)
    return read_options(model, parser.parse_args(flags), environ)


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset():
    settings = read(["--port", "1"], {"TAILRACE_PORT": "2", "TAILRACE_LANES": "3\r", "TAILRACE_HOST": ""})
    assert (settings.port, settings.lanes, settings.host) == (1, 3, "127.0.0.1")


def test_settings_survive_the_environment():
    settings = read(["--api-key", "a=b c", "it's", "--keep-alive", "0.5"], {})
    assert read([], as_environment(settings)) == settings


def test_a_bad_value_names_its_option():
    with pytest.raises(UserError, match=r"--lanes \(TAILRACE_LANES\): .*valid integer"):
        read([], {"TAILRACE_LANES": "many"})


def service_links(service, host, protocol):
    """What Kubernetes tells every pod about a Service of its namespace."""
    name, address = service.upper().replace("-", "_"), f"[{host}]" if ":" in host else host
    link, port = f"{protocol}://{address}:80", f"{name}_PORT_80_{protocol.upper()}"
    return {
        f"{name}_SERVICE_HOST": host,
        f"{name}_SERVICE_PORT": "80",
        f"{name}_SERVICE_PORT_HTTP": "80",
        f"{name}_PORT": link,
        port: link,
        f"{port}_PROTO": protocol,
        f"{port}_PORT": "80",
        f"{port}_ADDR": host,
    }


@pytest.mark.parametrize("model", [GatewaySettings, PipelineSettings, DispatcherSettings, EngineSettings])
@pytest.mark.parametrize(("host", "protocol"), [("127.0.0.2", "tcp"), ("::1", "udp")])
def test_the_variables_of_kubernetes_services_set_no_option(model, host, protocol):
    environ = {}
    for service in ("tailrace", "tailrace-status", "tailrace-kafka", "tailrace-engine"):
        environ |= service_links(service, host, protocol)
    assert read([], environ, model).model_fields_set == set()


def test_only_a_services_address_in_a_port_is_passed_over():
    assert read([], {"TAILRACE_KAFKA": "tcp://kafka:9092"}).kafka == "tcp://kafka:9092"
    with pytest.raises(UserError, match=r"--port \(TAILRACE_PORT\): .*valid integer"):
        read([], {"TAILRACE_PORT": "http://localhost:8000"})


def test_a_bad_broker_address_is_one_sentence():
    result = run("pipeline", "--kafka", "localhost")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "tailrace pipeline: --kafka wants HOST:PORT, not 'localhost'."
