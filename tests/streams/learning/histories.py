"""Small synthetic workloads."""

import random
from typing import Any

from tests.policies.pool_driver import build_job, build_node
from tests.streams.offline.simulation.event_files import HOUR, START

# Deferral requires a 33% saving and the nights save 20%, so learning must lower min_saving.
HIGH_MIN_SAVING_SETTINGS = "[planner]\nmin_saving = 0.33\nslot = '1h'\nwait_price = 0\n"


def generate_diurnal_workload(days: int, jobs_per_day: int = 16) -> list[dict[str, Any]]:
    """Return `days` of daytime jobs, with lower carbon intensity each evening, published a day ahead."""
    rng, events = random.Random(0), [build_node("n", 64, region="DE")]
    for hour in range(24 * (days + 2)):
        times = {"time": START + max(hour - 24, 0) * HOUR, "start": START + hour * HOUR}
        events.append({"type": "grid", "region": "DE", "carbon": 400 if hour % 24 < 16 else 320, **times})
    for index in range(days * jobs_per_day):
        time = START + (index // jobs_per_day * 24 + rng.randrange(4, 14)) * HOUR
        events.append(build_job(f"j{index}", time=time, runtime="1h", watts=1000, deadline=time + 18 * HOUR))
    return events


def generate_congested_workload(jobs: int) -> list[dict[str, Any]]:
    rng, events = random.Random(0), [build_node("n", 16)]
    for index in range(jobs):
        stated_runtime = rng.choice([600, HOUR, 4 * HOUR])
        actual = {"runtime": stated_runtime * rng.uniform(0.05, 1)}
        events.append(
            build_job(
                f"j{index}", rng.choice([1, 2, 4, 12]), time=START + 1200 * index, runtime=stated_runtime, actual=actual
            )
        )
    return events
