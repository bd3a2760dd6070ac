"""The worker's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

records = Counter("lowtide_records", "Records read from input topics.", ["topic"])
rejected = Counter("lowtide_rejected", "Records and events sent to the rejected topic.", ["topic"])
input_lag = Gauge("lowtide_input_lag_records", "Consumer lag of this worker's input partitions.", ["intake"])
samples = Counter("lowtide_samples", "Load samples added to forecast history.")
forecasts = Counter("lowtide_forecasts", "Node forecasts made.", ["model"])
decisions = Counter("lowtide_decisions", "Decisions published.", ["pool", "type"])
round_seconds = Histogram("lowtide_round_seconds", "Duration of a scheduling round.", buckets=LATENCY_BUCKETS_SECONDS)
wait_seconds = Histogram(
    "lowtide_wait_seconds",
    "Time from a job's submit to its first start. `flexible` jobs may be deferred deliberately.",
    ["pool", "tier", "flexible"],
    buckets=(0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400),
)
commit_seconds = Histogram(
    "lowtide_commit_seconds", "Duration of a journal transaction.", buckets=LATENCY_BUCKETS_SECONDS
)
journal_bytes = Counter("lowtide_journal_bytes", "Bytes written to the journal.")
shards = Gauge("lowtide_shards", "Shards that this worker owns.")
