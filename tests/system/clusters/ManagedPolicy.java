import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses as managed Kafkas do, and names no setting. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final long WEEK_MS = 604_800_000L;

    public void validate(RequestMetadata request) {
        if (request.topic().startsWith("__")) {
            return;
        }
        if (request.numPartitions() > 32) {
            throw new PolicyViolationException("too many partitions");
        }
        Map<String, String> settings = request.configs();
        long retention = Long.parseLong(settings.getOrDefault("retention.ms", "0"));
        if (settings.containsKey("segment.ms") || settings.containsKey("compression.type") || retention > WEEK_MS) {
            throw new PolicyViolationException("not allowed on this plan");
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
