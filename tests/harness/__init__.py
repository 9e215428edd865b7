"""Runs Tailrace for tests as users run it: real processes on a real Apache Kafka.

Fixtures (tests/conftest.py):

    broker        one Kafka for the whole run: `.address`. Never stop it; start your own `Broker` for that.
    postgres      one PostgreSQL for the whole run: `.new_database()`. Stacks use SQLite unless given a URL.
    stack         one gateway, pipeline and `script` engine for a folder of tests. The model is `m`, with the
                  hermes and qwen3 parsers. Never stop its processes.
    http          an httpx client of that stack's gateway.
    new_stack     an empty `Stack` on the shared broker, with topics of its own, closed after the test.
    script_model  a weightless model folder: SmolLM2's tokenizer, a template with tools and thinking.
    shared        the folder `../shared`; skips the test where that is absent.

A test with processes of its own:

    def test_failover(new_stack, script_model):
        gateway, pipeline = new_stack.add_gateway("--keep-alive", "1"), new_stack.add_pipeline()
        engine = new_stack.add_script_engine(script_model)  # or add_engine("--engine", "transformers", ...)
        new_stack.wait_ready()  # add_* return at once, so processes start together
        answer = OpenAI(base_url=f"{new_stack.url}/v1", api_key="x").chat.completions.create(model="m", ...)
        assert new_stack.metrics_record(answer.id)["status"] == "completed"
        engine.kill()                                       # also terminate(), signal(), restart(), log
        wait_for(lambda: get(f"{gateway.url}/ready")[0] != 200)

For a wider scope use `with Stack(broker, folder) as stack`. A fixture of the scope `package` ends with its
folder only if that has an `__init__.py`. `Broker(folder)` is a Kafka that a test may kill and restart,
`cluster(folder)` gives three, and `run("topics", ...)` runs a command to its end. `secured.py` has a broker
with TLS, logins and ACLs, and `distant.py` one behind a slow network. Everything blocks, and may be called
from async tests too. What the processes logged during a test is shown if it fails.
No process outlives pytest, however that ends.
"""

from tests.harness.brokers import Broker, cluster
from tests.harness.postgres import Postgres
from tests.harness.processes import Process, Service, run
from tests.harness.stack import Stack
from tests.harness.waiting import get, wait_for

__all__ = ["Broker", "Postgres", "Process", "Service", "Stack", "cluster", "get", "run", "wait_for"]
