"""The histories that the learned policy is trained and tested on, made from the public traces."""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.scenarios import ScenarioRunner
from policies.contract.events import ActualJobBehavior, Event, JobSubmitted, NodeUp
from policies.settings.carbon import ObjectiveSettings
from policies.settings.policy import PolicySettings
from streams.formats.event_files import EventFile, read_events
from streams.learning.episodes import WorkloadHistory

CARBON_ONLY = PolicySettings(objective=ObjectiveSettings(carbon=1, cost=0))
HOST_COUNT, CORES_PER_HOST = 20, 80  # MetaCentrum's large machines alone, so that jobs have to wait


def build_scenario(shared_directory: Path, name: str, *options: object) -> EventFile:
    with tempfile.TemporaryDirectory() as directory:
        runner = ScenarioRunner(shared_directory, Path(directory))
        runner.build_scenario(name, *options)
        return read_events(runner.events_path)


def subsample_events(file: EventFile) -> EventFile:
    """Return `file` without every second job and every second node."""
    jobs, nodes = (
        [event for event in file.events if type(event) is event_type][1::2] for event_type in (JobSubmitted, NodeUp)
    )
    dropped = set(map(id, (*jobs, *nodes)))
    return file._replace(events=[event for event in file.events if id(event) not in dropped])


def load_metacentrum(shared_directory: Path) -> WorkloadHistory:
    log = pd.read_parquet(shared_directory / "data/jobs/metacentrum_2013.parquet").sort_values(
        "submit_utc", kind="stable"
    )
    start = log.submit_utc.min().timestamp()
    events: list[Event] = [
        NodeUp(time=start, node=f"n{index}", cpu=CORES_PER_HOST, memory=2**40) for index in range(HOST_COUNT)
    ]
    actuals = {}
    for row in log[log.cpus <= CORES_PER_HOST].itertuples():
        name, time, requested_runtime = f"j{row.job_id}", row.submit_utc.timestamp(), float(row.requested_walltime_s)
        events.append(
            JobSubmitted(time=time, job=name, cpu=float(row.cpus), runtime=requested_runtime, user=str(row.user))
        )
        actuals["default", name] = ActualJobBehavior(runtime=float(max(row.duration_s, 1)))
    return WorkloadHistory(EventFile(events, actuals, []), PolicySettings())
