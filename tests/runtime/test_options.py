import argparse

import pytest

from tailrace.options import add_options, as_environment, read_options
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import GatewaySettings
from tests.harness import run


def read(flags, environ):
    parser = argparse.ArgumentParser()
    add_options(parser, GatewaySettings)
    return read_options(GatewaySettings, parser.parse_args(flags), environ)


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset():
    settings = read(["--port", "1"], {"TAILRACE_PORT": "2", "TAILRACE_LANES": "3\r", "TAILRACE_HOST": ""})
    assert (settings.port, settings.lanes, settings.host) == (1, 3, "127.0.0.1")


def test_settings_survive_the_environment():
    settings = read(["--api-key", "a=b c", "it's", "--keep-alive", "0.5"], {})
    assert read([], as_environment(settings)) == settings


def test_a_bad_value_names_its_option():
    with pytest.raises(UserError, match=r"--lanes \(TAILRACE_LANES\): .*valid integer"):
        read([], {"TAILRACE_LANES": "many"})


def test_a_bad_broker_address_is_one_sentence():
    result = run("pipeline", "--kafka", "localhost")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "tailrace pipeline: --kafka wants HOST:PORT, not 'localhost'."
