"""Fixtures for all tests. `tests.harness` describes them."""

import gc
import os
from pathlib import Path

import pytest

from tests.harness import Broker, Postgres, Process, Stack
from tests.harness.models import make_script_model
from tests.harness.processes import LOG_FILES
from tests.harness.tiny_model import make_tokenizer, write_model
from tests.integration.api.helpers import http_client

SHOWN_LOG_BYTES = 6000
# Each of these goes to one of xdist's workers, as does every other folder. These take longest, and go first.
LONGEST_GROUPS = (
    "system/faults/test_broker.py",
    "system/faults",
    "integration/kinds/test_real_models.py",
    "system/clusters",
    "integration/engines/test_contract.py",
    "integration/engines",
    "system/stack",
    "integration/console",
    "simulation",
    "integration/agent_apis",
    "system/stack/test_guides.py",
)
LOG_SIZES = pytest.StashKey[dict]()
# Java's optimising compiler would cost these short-lived brokers more CPU than it saves them.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
# A broker pays for each partition for as long as it runs.
Stack.defaults = ("--lanes", 3)
Process.forks = True
# Beside other tests, a second thread of torch would mostly spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With torch, vLLM and the SDKs imported, each look for garbage has many objects to go through.
gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs outside data from ../shared, which is absent")
    return folder


@pytest.fixture(scope="session")
def script_model(tmp_path_factory):
    return make_script_model(tmp_path_factory.mktemp("script-model"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny-model"), make_tokenizer())


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("broker")) as broker:
        yield broker.wait_ready()


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def _stack_by_folder():
    stacks = {}
    yield stacks
    for stack in stacks.values():
        stack.close()


@pytest.fixture(scope="module", autouse=True)
def _end_other_folders_stack(request, _stack_by_folder):
    """Even an idle stack takes a tenth of a core."""
    for folder in _stack_by_folder.keys() - {request.path.parent}:
        _stack_by_folder.pop(folder).close()


@pytest.fixture(scope="module")
def stack(request, _stack_by_folder, broker, script_model, tmp_path_factory):
    folder = request.path.parent
    if folder not in _stack_by_folder:
        _stack_by_folder[folder] = stack = Stack(broker, tmp_path_factory.mktemp("stack"))
        stack.add_script_engine(script_model)
        stack.add_pipeline()
        stack.add_gateway(*stack.files_flags)
    return _stack_by_folder[folder].wait_ready()


@pytest.fixture(scope="module")
def http(stack):
    with http_client(stack.url) as client:
        yield client


@pytest.fixture
def new_stack(broker, tmp_path):
    with Stack(broker, tmp_path) as stack:
        yield stack


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each folder on one of xdist's workers, so that its processes are started once."""
    if not hasattr(config, "workerinput"):
        return
    ranks = {}
    for item in items:
        path = item.path.relative_to(Path(__file__).parent)
        group = str(path if str(path) in LONGEST_GROUPS else path.parent)
        item.add_marker(pytest.mark.xdist_group(group))
        ranks[item] = (*LONGEST_GROUPS, group).index(group)
    items.sort(key=ranks.get)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[LOG_SIZES] = {file: file.stat().st_size for file in LOG_FILES if file.exists()}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds to a failure what each process logged during that test."""
    report = yield
    if report.failed:
        sizes = item.stash.get(LOG_SIZES, {})
        for file in dict.fromkeys(LOG_FILES):
            if file.exists() and (news := file.read_bytes()[sizes.get(file, 0) :]):
                report.sections.append((str(file), news[-SHOWN_LOG_BYTES:].decode(errors="replace")))
    return report
