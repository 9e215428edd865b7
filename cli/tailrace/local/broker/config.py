"""How the embedded broker is tuned."""

JVM_FLAGS = [
    # The heap starts small and grows as needed. Left alone, it would start at a 64th of the machine's memory.
    "-Xms48m",
    "-Xmn24m",
    "-Xmx512m",
    "-XX:+UseSerialGC",
    # Frames are few, so with the default thresholds the optimising compiler would reach the hot paths late.
    "-XX:Tier4InvocationThreshold=1000",
    "-XX:Tier4MinInvocationThreshold=200",
    "-XX:Tier4CompileThreshold=3000",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    # These loggers print warnings during a normal start.
    "-Dorg.slf4j.simpleLogger.log.org.apache.kafka.controller.QuorumController=error",
    "-Dorg.slf4j.simpleLogger.log.org.apache.kafka.server.DefaultAutoTopicCreationManager=error",
]

PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": "0",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    # The default, 128 MiB, would take a quarter of the heap. Only a few thousand keys are ever compacted.
    "log.cleaner.dedupe.buffer.size": "2097152",
    # By default, expired records are looked for every five minutes, and their files kept for one more.
    "log.retention.check.interval.ms": "5000",
    "log.initial.task.delay.ms": "5000",
    "log.segment.delete.delay.ms": "1000",
    # Frames are few and large. With more threads, each request would run on a cold thread.
    "num.network.threads": "1",
    "num.io.threads": "2",
    "background.threads": "2",
    "metadata.max.idle.interval.ms": "0",
    # After kill -9, a broker cannot register again until its old session has expired.
    "broker.session.timeout.ms": "3000",
    "broker.heartbeat.interval.ms": "500",
}


def single_node(port: int, controller_port: int) -> dict[str, str]:
    """Return the properties of a one-node cluster that only this machine can reach."""
    return PROPERTIES | {
        "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
    }
