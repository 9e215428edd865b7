"""The pipeline as Kafka's own tools see it."""

from collections import Counter

from tests.harness import Stack, wait_for
from tests.system.clusters.support import start
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler


def test_committed_offsets_follow_the_lanes(broker, script_model, tmp_path):
    def committed():
        return {partition.partition: commit.offset for partition, commit in stack.commits().items()}

    def ends():
        return Counter(record.partition for record in stack.records("tokens"))

    with Stack(broker, tmp_path, "--lanes", 2) as stack, Clients(start(stack, script_model)) as clients:
        call = clients.start(filler(100_000)).wait_started()
        first = wait_for(committed, "a commit while the stream runs")
        wait_for(lambda: committed()[0] > first[0], "another")
        assert not call.end
        stack.gateways[0].kill()
        stack.metrics_record(call.id)

        wait_for(lambda: committed() == ends(), "the lag to reach 0", interval=0.5)
