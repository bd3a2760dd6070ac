"""Pods' energy from dcgm-exporter series in a Prometheus process. The series are synthetic."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import pytest

from policies.contract.events import JobFinished, JobProgress, JobStopped
from policies.contract.values import HOUR, MINUTE, format_time
from streams.connectors.history.pod_series import PodGpuSource
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.pod_energy import PodEnergyMeter
from streams.executors.kubernetes.pods import PodAssignment
from streams.settings.connectors import PrometheusSettings
from tests.streams.connectors.servers import PrometheusServer
from tests.streams.executors.kubernetes import factories
from tests.streams.executors.kubernetes.test_translation import to_pod_object

START = int(time.time() // HOUR * HOUR - 5 * HOUR)
END = START + HOUR
TRAIN, GANG, CPU = "c.default.train.1", "c.default.gang.1", "c.default.cpu.1"
# By pod: its job, its replica and the job's replica count.
PODS = {"train": (TRAIN, 0, 1), "a": (GANG, 0, 2), "b": (GANG, 1, 2), "cpu": (CPU, 0, 1)}


def generate_series(name: str, pod: str, card: int, get_value: Callable[[int], float], job: str = "a") -> Iterator[str]:
    """Yield samples with the labels of a scrape job that does not honour the exporter's. `get_value` gets seconds."""
    workload = f',exported_namespace="default",exported_pod="{pod}"' * bool(pod)
    for seconds in range(0, HOUR + 1, 30):
        labels = f'UUID="GPU-{card}",job="{job}",namespace="gpu-operator",pod="exporter"{workload}'
        yield f"DCGM_FI_DEV_{name}{{{labels}}} {get_value(seconds)} {START + seconds}\n"


def generate_history() -> Iterator[str]:
    for job in "ab":  # two scrape jobs report card 0, whose counter is reset
        yield from generate_series("TOTAL_ENERGY_CONSUMPTION", "train", 0, lambda time: time % 1800 * 200_000, job)
    # The gauge misses the short peaks that the counter includes.
    yield from generate_series("POWER_USAGE", "train", 0, lambda _: 190)
    yield from generate_series("POWER_USAGE", "train", 1, lambda _: 100)
    for pod in ("a", "b", ""):
        yield from generate_series("BOARD_POWER_WATTS", pod, 2, lambda time: 9.22e18 if time == 600 else 120)
    for card in (0, 1):
        yield from generate_series("GPU_UTIL", "train", card, lambda _, card=card: 80 * card)


def build_cluster() -> ClusterCache:
    cluster = ClusterCache()
    for name, (job, replica, replica_count) in PODS.items():
        assignment = PodAssignment(f"uid-{name}", job, 1, replica, replica_count, "n1", {}, True)
        annotations = {"booking": msgspec.json.encode(assignment).decode()}
        pod = factories.build_pod(name, annotations=annotations, nodeName="n1")
        cluster.update_pod(
            to_pod_object(pod | {"status": {"phase": "Running", "startTime": format_time(START)}}), False
        )
    return cluster


@pytest.mark.slow
async def test_pods_report_the_energy_of_their_gpus(tmp_path: Path) -> None:
    events = [
        JobFinished(time=END, job=TRAIN, replica=0),
        JobStopped(time=END, job=GANG),
        JobFinished(time=END, job=CPU, replica=0),
    ]
    with PrometheusServer(tmp_path, history="".join(generate_history())) as server:
        source = PodGpuSource(PrometheusSettings(url=server.url))
        meter = PodEnergyMeter(build_cluster(), source)
        async with source.client:
            for now in (START + 30 * MINUTE, START + 31 * MINUTE, END - MINUTE):
                await meter.read_series(now)
    meter.add_measurements(events)
    *progress, train, gang, cpu = events
    assert [type(event) for event in progress] == [JobProgress] * 6
    assert (progress[0].job, progress[0].energy_kwh) == (TRAIN, pytest.approx(0.15, abs=0.001))
    assert (train.energy_kwh, train.energy_excludes) == (pytest.approx(0.3, abs=0.002), "cpu")
    assert (train.gpu_utilization, gang.energy_kwh, cpu.energy_kwh) == (pytest.approx(0.4), pytest.approx(0.12), None)
