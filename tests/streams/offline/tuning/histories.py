"""A week of small flexible jobs, on which settings that never defer are suboptimal."""

from pathlib import Path
from typing import Any

from tests.policies.pool_driver import build_job, build_node
from tests.streams.offline.simulation.event_files import HOUR, START, write_event_file

DAY = 24 * HOUR
NO_DEFERRAL_SETTINGS = """# Our fleet
[kafka]
broker = "kafka.example:9092"  # not ours to tune

[objective]
carbon = 0.0
"""


def write_week_workload(path: Path, flat_from_day: int = 99, **fields: Any) -> Path:
    """Write 16 jobs per night at 400 g/kWh to `path`. Daytime intensity is 100 before `flat_from_day`."""
    events = [build_node("n1", 64, region="DE")]
    for day in range(7):
        day_start = START + day * DAY
        daytime_event = {
            "time": day_start,
            "type": "grid",
            "region": "DE",
            "carbon": 400 if day >= flat_from_day else 100,
        }
        events += [daytime_event | {"start": day_start, "duration": "6h", "carbon": 400}]
        events += [daytime_event | {"start": day_start + 6 * HOUR, "duration": "18h"}]
        for submit_time in range(day_start, day_start + 16 * 60 * (day < 6), 60):
            events += [
                build_job(
                    f"j{submit_time}",
                    time=submit_time,
                    runtime="1h",
                    deadline=submit_time + 12 * HOUR,
                    watts=1000,
                    **fields,
                )
            ]
    return write_event_file(path, events)
