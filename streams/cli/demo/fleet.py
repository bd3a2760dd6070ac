"""A synthetic fleet in three regions, with grid data, load and jobs. The events are deterministic for a seed."""

import math
import random
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from policies.contract.events import ActualJobBehavior, Event, Grid, JobSubmitted, Metric, NodeUp, ReservedResources
from policies.contract.values import DAY, HOUR, MINUTE

GIB = 2**30
GRID_HISTORY_SECONDS = 28 * DAY
LOAD_HISTORY_SECONDS = 6 * HOUR
JOBS_PER_HOUR = 10
GPU_POWER_LIMIT_RANGE = (100.0, 400.0)
HOST_WATTS_PER_GPU = 50.0
# Synthetic, by job name: rows of GPU power limit, watts of one GPU and speed.
POWER_PROFILES = {
    "train": ((100, 98, 0.36), (150, 147, 0.62), (200, 195, 0.81), (250, 242, 0.92), (300, 288, 0.97), (400, 350, 1)),
    "batch": ((100, 97, 0.62), (150, 142, 0.9), (200, 172, 0.99), (400, 180, 1)),
    "notebook": ((400, 70, 1),),
}


class RegionProfile(NamedTuple):
    name: str
    mean_carbon: float  # in gCO2e/kWh
    carbon_amplitude: float  # of the daily cycle
    min_carbon_hour: float  # UTC
    mean_price: float


REGIONS = (
    RegionProfile("windy-north", 210, 110, 3, 62),
    RegionProfile("sunny-south", 260, 170, 12, 75),
    RegionProfile("coal-east", 540, 70, 14, 98),
)


class SyntheticFleet:
    def __init__(self, start_time: float, pool: str = "default", seed: int = 0) -> None:
        self._start_time, self._pool, self._random = start_time, pool, random.Random(seed)
        self.actuals: dict[tuple[str, str], ActualJobBehavior] = {}  # of the jobs generated so far
        self._job_numbers = count(1)
        self._suffix = "" if pool == "default" else f"-{int(start_time) % 10**6}"  # job ids must be unique across runs
        self._nodes = [node for region in REGIONS for node in self._build_nodes(region)]
        self._load_noise = {node.node: 0.0 for node in self._nodes}

    def generate_events(self) -> Iterator[Event]:
        """Yield events indefinitely in time order, starting with the nodes and the grid and load history."""
        first_minute = int(self._start_time // MINUTE * MINUTE)
        hour = first_minute // HOUR * HOUR
        yield from self._nodes
        for sample_time in range(hour - GRID_HISTORY_SECONDS, hour + HOUR, HOUR):
            yield from self._generate_grid_events(sample_time, first_minute)
        for sample_time in range(first_minute - LOAD_HISTORY_SECONDS, first_minute, MINUTE):
            yield from self._generate_load_samples(sample_time)
        yield self._build_deferrable_job()
        yield self._build_slowable_job()
        yield from (self._build_random_job(self._start_time) for _ in range(JOBS_PER_HOUR))
        for time in count(first_minute + MINUTE, MINUTE):
            if time % HOUR == 0:
                yield from self._generate_grid_events(time, time)
            yield from self._generate_load_samples(time)
            if self._random.random() < JOBS_PER_HOUR / 60:
                yield self._build_random_job(time)

    def _build_nodes(self, region: RegionProfile) -> Iterator[NodeUp]:
        prefix = region.name.partition("-")[2]
        common: dict[str, Any] = {"time": self._start_time, "pool": self._pool, "region": region.name, "cpu": 64.0}
        for number in (1, 2, 3):
            power: dict[str, Any] = {"watts_idle": 900.0, "watts_max": 4200.0}
            power["gpu_power_limit_range"] = GPU_POWER_LIMIT_RANGE
            yield NodeUp(**common, **power, node=f"{prefix}-gpu-{number}", memory=512 * GIB, gpu=8, gpu_model="A100")
        # All its cores are reserved for a web service, so only bronze jobs fit, in the forecast headroom.
        yield NodeUp(**common, node=f"{prefix}-web-1", memory=256 * GIB, reserved=ReservedResources(cpu=64))

    def _generate_grid_events(self, hour: int, event_time: float) -> Iterator[Grid]:
        """Yield each region's carbon intensity for `hour`, and its price for the same hour of the next day."""
        common: dict[str, Any] = {"time": event_time, "pool": self._pool, "scope": "pool"}  # no real pool may use them
        for region in REGIONS:
            carbon = region.mean_carbon + region.carbon_amplitude * _compute_carbon_factor(region, hour)
            carbon += self._random.gauss(0, 8)
            price = region.mean_price * (1 + 0.45 * _compute_carbon_factor(region, hour + DAY))
            price += self._random.gauss(0, 3)
            yield Grid(**common, region=region.name, start=hour, carbon=round(max(carbon, 15), 1))
            yield Grid(**common, region=region.name, start=hour + DAY, price=round(price, 2), currency="EUR")

    def _generate_load_samples(self, time: int) -> Iterator[Metric]:
        """Yield each node's background CPU load at `time`. The simulator adds the load of the jobs."""
        for number, node in enumerate(self._nodes):
            noise = self._load_noise[node.node] = 0.85 * self._load_noise[node.node] + self._random.gauss(0, 0.012)
            cpu = 0.03 if node.gpu else 0.4 + 0.2 * math.sin(2 * math.pi * time / DAY + number) + noise
            yield Metric(time=time, node=node.node, values={"cpu": min(max(cpu, 0), 1)})

    def _build_deferrable_job(self) -> JobSubmitted:
        """Return a flexible job in the region furthest above its mean carbon, so that the demo shows a deferral."""
        home = max(
            REGIONS, key=lambda region: region.carbon_amplitude * _compute_carbon_factor(region, self._start_time)
        ).name
        fields: dict[str, Any] = {"cpu": 24, "memory": 16 * GIB, "gpu": 4, "runtime": HOUR, "max_delay": DAY}
        return self._build_submit(self._start_time, "train", queue="vision", home=home, **fields)

    def _build_slowable_job(self) -> JobSubmitted:
        """Return a job that must start now and has spare time, so that the demo shows a GPU power limit."""
        fields: dict[str, Any] = {"cpu": 24, "memory": 16 * GIB, "gpu": 4, "runtime": 2 * HOUR, "max_delay": 0}
        fields |= {"deadline": self._start_time + 8 * HOUR, "name": "train", "queue": "speech"}
        return self._build_submit(self._start_time, "train", home=REGIONS[-1].name, **fields)

    def _build_random_job(self, time: float) -> JobSubmitted:
        choose, sample = self._random.choice, self._random.random()
        home, all_regions = choose(REGIONS).name, tuple(region.name for region in REGIONS)
        fields: dict[str, Any]
        if sample < 0.3:
            runtime = choose((1, 2, 3, 4)) * HOUR
            name, fields = "train", {"gpu": choose((2, 4, 8)), "deadline": time + runtime + choose((8, 14, 20)) * HOUR}
            fields |= {"pausable": runtime > 2 * HOUR, "regions": choose((all_regions, (home,)))}
        elif sample < 0.6:
            runtime = choose((20, 30, 45)) * MINUTE
            name = "batch"
            fields = {"gpu": choose((1, 2, 4)), "max_delay": choose((1, 3, 6)) * HOUR, "regions": all_regions}
        elif sample < 0.8:
            runtime = choose((30, 60, 90)) * MINUTE
            name, fields = "notebook", {"gpu": choose((0.25, 0.5, 1)), "tier": "gold"}
        else:
            runtime = choose((15, 30)) * MINUTE
            name, fields = "index", {"tier": "bronze", "regions": all_regions}
        fields |= {"cpu": max(4, 6 * fields.get("gpu", 1)), "memory": 16 * GIB, "runtime": runtime, "home": home}
        team = choose(("vision", "speech", "search"))
        return self._build_submit(time, name, name=name, queue=team, user=team, **fields)

    def _build_submit(self, time: float, kind: str, **fields: Any) -> JobSubmitted:
        spec = JobSubmitted(time=time, pool=self._pool, job=f"{kind}-{next(self._job_numbers)}{self._suffix}", **fields)
        if rows := POWER_PROFILES.get(kind):
            profile = tuple((limit, spec.gpu * (watts + HOST_WATTS_PER_GPU), speed) for limit, watts, speed in rows)
            self.actuals[spec.pool, spec.job] = ActualJobBehavior(power_profile=profile)
        return spec


def _compute_carbon_factor(region: RegionProfile, time: float) -> float:
    """Return the carbon deviation of `region` at `time`: a daily cycle from -1 to 1, plus a multi-day cycle."""
    weather = 0.25 * math.sin(2 * math.pi * time / (4.3 * DAY) + region.mean_carbon)
    return weather - math.cos(2 * math.pi * (time / HOUR - region.min_carbon_hour) / 24)
