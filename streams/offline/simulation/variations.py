"""Adds nodes or injects failures into a replay. With the same seed, every policy sees the same failures."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from policies.contract.convert import suggest_closest_match
from policies.contract.events import Event, JobSubmitted, NodeDown, NodeUp, ReservedResources
from policies.errors import LowtideError
from policies.evaluation.simulation.executors import JobKey
from policies.evaluation.simulation.slurm_simulator import convert_to_slurm_jobs
from streams.formats.event_files import EventFile

MAX_ADDED_NODES = 100_000
MAX_OUTAGES = 1_000_000


class NodeAddition(NamedTuple):
    region: str | None
    amount: int
    percent: bool


class ScenarioVariation(NamedTuple):
    node_additions: tuple[NodeAddition, ...] = ()
    node_mtbf_seconds: float | None = None  # mean time between failures, per node
    repair_seconds: float = 1800.0
    job_failure_probability: float = 0.0  # per attempt
    seed: int = 0
    uses_slurm: bool = False  # Lowtide sets only begin times, and a model of Slurm starts the jobs

    @property
    def has_changes(self) -> bool:
        return bool(self.node_additions or self.node_mtbf_seconds or self.job_failure_probability)

    def format_flags(self) -> list[str]:
        """Return the command-line flags that specify this variation."""
        flags = [
            f"--add-nodes {f'{region}=' if region else ''}{amount}{'%' * percent}"
            for region, amount, percent in self.node_additions
        ]
        flags += ["--slurm"] * self.uses_slurm
        if self.node_mtbf_seconds:
            flags.append(f"--fail-nodes {self.node_mtbf_seconds:.0f}s --repair {self.repair_seconds:.0f}s")
        flags += [f"--fail-jobs {self.job_failure_probability:g}"] * bool(self.job_failure_probability)
        return flags + [f"--seed {self.seed}"] * bool(self.node_mtbf_seconds or self.job_failure_probability)

    def transform_events(self, file: EventFile) -> EventFile:
        events = convert_to_slurm_jobs(file.events) if self.uses_slurm else file.events
        if self.node_additions:
            events = sorted([*_generate_added_nodes(events, self.node_additions), *events], key=attrgetter("time"))
        if self.node_mtbf_seconds:
            events = self._inject_outages(events, self.node_mtbf_seconds, _get_earliest_end_time(file))
        return file._replace(events=events)

    def sample_failure_point(self, key: JobKey, attempt: int) -> float | None:
        """Return the fraction of its runtime at which `attempt` of the job `key` fails, or None if it succeeds."""
        sample = random.Random(f"{self.seed} job {key} {attempt}").random()
        return sample / self.job_failure_probability if sample < self.job_failure_probability else None

    def _inject_outages(self, events: list[Event], mtbf_seconds: float, end: float) -> list[Event]:
        events_by_node: defaultdict[tuple[str, str], list[NodeUp | NodeDown]] = defaultdict(list)
        other_events = []
        for event in events:
            if isinstance(event, NodeUp | NodeDown):
                events_by_node[event.pool, event.node].append(event)
            else:
                other_events.append(event)
        start = _get_first_submit_time(events)
        if len(events_by_node) * (end - start) / (mtbf_seconds + self.repair_seconds) > MAX_OUTAGES:
            raise LowtideError(f"That would be more than {MAX_OUTAGES:,} outages: give --fail-nodes a longer time.")
        nodes: list[Event] = []
        for key, node_events in events_by_node.items():
            rng, outages, time = random.Random(f"{self.seed} node {key}"), [], start
            while (time := time + rng.expovariate(1 / mtbf_seconds)) < end:
                outages.append((time, time := time + self.repair_seconds))
            nodes += _apply_outages(node_events, outages)
        return sorted(nodes + other_events, key=attrgetter("time"))


def _apply_outages(events: Sequence[NodeUp | NodeDown], outages: Iterable[tuple[float, float]]) -> Iterator[Event]:
    """Yield one node's `events` with `outages` inserted. After each outage, the node's latest event is repeated."""
    index = 0
    for start, end in outages:
        while index < len(events) and events[index].time < end:
            if events[index].time <= start:
                yield events[index]
            index += 1
        if index:
            last = events[index - 1]
            yield NodeDown(time=start, pool=last.pool, node=last.node)
            yield structs.replace(last, time=end)
    yield from events[index:]


def _generate_added_nodes(events: Sequence[Event], additions: Sequence[NodeAddition]) -> Iterator[NodeUp]:
    """Yield empty copies of evenly sampled nodes in `events`, each joining at the same time as its original."""
    first_up_events: dict[tuple[str, str], NodeUp] = {}
    for event in events:
        if isinstance(event, NodeUp):
            first_up_events.setdefault((event.pool, event.node), event)
    added_count = 0
    for region, amount, percent in additions:
        templates = [node for node in first_up_events.values() if region in (None, node.region)]
        if not templates:
            hint = suggest_closest_match(region or "", [node.region for node in first_up_events.values()]) or "."
            raise LowtideError(f"The file has no node to copy{f' in the region {region}' if region else ''}{hint}")
        count = math.ceil(len(templates) * amount / 100) if percent else amount
        if added_count + count > MAX_ADDED_NODES:
            raise LowtideError(f"--add-nodes adds at most {MAX_ADDED_NODES:,} nodes.")
        copies_per_node, remainder = divmod(count, len(templates))
        extra_nodes = (templates[step * len(templates) // remainder] for step in range(remainder))
        for node in (*islice(cycle(templates), copies_per_node * len(templates)), *extra_nodes):
            added_count += 1
            yield structs.replace(
                node, node=f"{node.node[:500]}+{added_count}", reserved=ReservedResources(), running=None
            )


def _get_first_submit_time(events: Sequence[Event]) -> float:
    return next((event.time for event in events if isinstance(event, JobSubmitted)), events[-1].time)


def _get_earliest_end_time(file: EventFile) -> float:
    """Return the time at which the last job of `file` would end if no job waited."""
    end = file.events[0].time
    for event in file.events:
        if isinstance(event, JobSubmitted):
            actual = file.actuals.get((event.pool, event.job))
            runtime = event.runtime if actual is None or actual.runtime is None else actual.runtime
            end = max(
                end, file.events[-1].time if runtime is None or isinstance(runtime, str) else event.time + runtime
            )
    return end
