"""Counts of dropped metric samples, by cause and host."""

from collections import Counter
from enum import StrEnum

from streams.connectors.recognition import SourceActivity

MAX_TRACKED_HOSTS = 1_000


class DropCause(StrEnum):
    NOT_A_NUMBER = "not_a_number"
    OUT_OF_RANGE = "out_of_range"
    BAD_TIME = "bad_time"
    COUNTER_RESET = "counter_reset"
    COUNTER_JUMP = "counter_jump"
    INCOMPLETE = "incomplete"
    LATE = "late"
    TOO_MANY_SERIES = "too_many_series"
    NO_MEMORY_TOTAL = "no_memory_total"


DROP_CAUSE_DESCRIPTIONS = {
    DropCause.NOT_A_NUMBER: "the value was NaN or not a number",
    DropCause.OUT_OF_RANGE: "the value was outside the metric's valid range",
    DropCause.BAD_TIME: "the time was not positive, or was over 10 minutes ahead: check the host's clock",
    DropCause.COUNTER_RESET: "a counter decreased, as after a reboot",
    DropCause.COUNTER_JUMP: "a counter increased faster than the hardware allows",
    DropCause.INCOMPLETE: "some of the host's cores, GPUs or fields were missing at that time",
    DropCause.LATE: "a counter reading was a duplicate, or arrived after a newer one was processed",
    DropCause.TOO_MANY_SERIES: "the limit on hosts, or on the devices of one host, was reached",
    DropCause.NO_MEMORY_TOTAL: "the OpenTelemetry Collector's memory states overlap, so the total is unknown: "
    "enable `system.memory.limit` in the hostmetrics receiver's memory scraper",
}


class DroppedSampleCounter:
    def __init__(self) -> None:
        self.totals = Counter[DropCause]()
        self.counts_by_host = {cause: Counter[str]() for cause in DropCause}
        self.activity_by_topic: dict[str, SourceActivity] = {}  # whether each metric topic's series are recognized

    def record_drop(self, cause: DropCause, host: str, sample_count: int = 1) -> None:
        self.totals[cause] += sample_count
        host_counts = self.counts_by_host[cause]
        if host in host_counts or len(host_counts) < MAX_TRACKED_HOSTS:
            host_counts[host] += sample_count


DROPPED_SAMPLES = DroppedSampleCounter()  # shared by the whole process
