"""The steps of `lowtide import`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any

from policies.contract.values import HOUR
from policies.errors import LowtideError
from streams.connectors.joblogs.fleet import infer_fleet, parse_node_group
from streams.connectors.joblogs.grid_inputs import read_grid_files
from streams.connectors.joblogs.jobs import JobLog, LogOptions
from streams.connectors.joblogs.reader import read_log
from streams.connectors.joblogs.replay import LogReplay, write_events
from streams.connectors.joblogs.statistics import EventStatistics


@dataclass(frozen=True)
class ImportOptions:
    grid_paths: Sequence[Path] = ()
    region: str | None = None
    max_delay_seconds: float = 6 * HOUR
    partitions: Sequence[str] = ()
    node_specs: Sequence[str] = ()
    start_time: float | None = None
    zone: tzinfo = UTC
    day_ahead: bool = False
    parse_options: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ParseOptions`, for the grid files. `day_first` also applies to the log."""
    shards_per_gpu: int | None = None


def import_log(path: Path, output_path: Path, options: ImportOptions) -> dict[str, Any]:
    """Convert the job log at `path` to an event file at `output_path`, and return statistics and assumptions."""
    specified_groups = [parse_node_group(spec) for spec in options.node_specs]
    log = read_log(path, LogOptions(options.zone, options.parse_options.get("day_first"), options.shards_per_gpu))
    _check_partitions(log, options.partitions)
    grid = read_grid_files(options.grid_paths, options.region, options.parse_options)
    shift_seconds = 0 if options.start_time is None else options.start_time - min(job.submit_time for job in log.jobs)
    fleet = specified_groups or infer_fleet(log)
    replay = LogReplay(
        log,
        fleet,
        grid.region,
        options.max_delay_seconds,
        options.partitions,
        shift_seconds,
        grid.signals,
        grid.kind,
        options.day_ahead,
    )
    statistics = EventStatistics(grid.signals)
    write_events(statistics.record_events(replay.generate_events()), output_path)
    return statistics.summarize() | {
        "format": log.format,
        "skipped": dict(log.skipped),
        "unreadable_rows": log.unreadable_rows,
        "nodes_inferred": not specified_groups,
        "max_delay": options.max_delay_seconds,
        "region": grid.region,
        "notes": log.notes + grid.notes,
    }


def _check_partitions(log: JobLog, requested: Sequence[str]) -> None:
    partitions = sorted({job.partition for job in log.jobs if job.partition})
    if missing := [name for name in requested if name not in partitions]:
        raise LowtideError(
            f"No job ran in partition {missing[0]}. The log has: {', '.join(partitions[:50]) or 'none'}."
        )
