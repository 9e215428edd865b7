import os
import shutil

import pytest

from tests.harness import Stack
from tests.web.console.support import KEYS

QUIET_BROWSER = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def keyed(broker, script_model, tmp_path_factory):
    """A stack whose first gateway has API keys, and whose second has none."""
    with Stack(broker, tmp_path_factory.mktemp("console")) as stack:
        stack.add_script_engine(script_model, "--drain-timeout", "0")
        stack.add_pipeline()
        stack.add_gateway(*(part for name, key in KEYS.items() for part in ("--api-key", f"{name}={key}")))
        stack.add_gateway()
        yield stack.wait_ready()


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in QUIET_BROWSER + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
