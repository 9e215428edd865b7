from benchmarks.chaos import run_chaos
from tests.harness.calls import CHAT
from tests.system.faults.stacks import QUICK


def test_a_short_chaos_run(broker, script_model, tmp_path):
    report = run_chaos(
        [broker], script_model, tmp_path, seed=1, streams=300, kills=4, concurrency=50, flags=QUICK
    )
    assert report["problems"] == []
    assert report["streams"] == 300
    assert report["kills"] == {"gateways": 1, "pipelines": 1, "engines": 1, "dispatchers": 1}
    assert report["resumed"] and report["embedding requests"] and report[f"batch lines for {CHAT}"]
