"""Compares the shadow's decisions with the live outcomes, reading both from Kafka."""

import time
from collections import defaultdict
from typing import Any

from msgspec import structs

from policies.contract.decisions import JobDecision
from policies.contract.events import JobUpdated
from policies.contract.values import parse_time
from policies.errors import LowtideError
from policies.evaluation.shadow.comparison import ComparedJob, ShadowComparison
from policies.evaluation.shadow.observed_outcomes import ObservedOutcome
from streams.kafka.topics import Topics
from streams.offline.recording.topic_reader import open_topic_history
from streams.settings.loading import Settings


async def build_shadow_report(settings: Settings, pool: str, since: float) -> dict[str, Any]:
    """Return the comparison for jobs of `pool` submitted from `since`. `settings` selects the shadow instance."""
    now, topic = time.time(), Topics(settings.kafka).decisions
    async with open_topic_history(settings, since, now, pool) as history:
        if topic not in history.partitions:
            raise LowtideError(f"Kafka has no topic {topic} that we may read: start `lowtide serve --shadow` first.")
        # The shadow's decisions are read first, so that every job in them is also in the live inputs.
        decisions_by_job: defaultdict[str, dict[str, JobDecision]] = defaultdict(dict)
        async for decision in history.read_decisions(topic):
            if isinstance(decision, JobDecision):
                decisions_by_job[decision.job][decision.id] = decision
        await history.read_inputs()
    cases = []
    for key, (spec, sent_time) in history.submits.items():
        if sent_time >= since:
            updates = [event for event in history.changes.get(key, ()) if isinstance(event, JobUpdated)]
            for pool_name, job_id in history.tasks.get(key, {}).values() if spec.array else [key]:
                decisions = list(decisions_by_job[job_id].values())
                outcome = history.outcomes.get((pool_name, job_id)) or ObservedOutcome()
                # A task's first decision may be long after its array's submit, which must not exclude it.
                seen_time = parse_time(decisions[0].time) if spec.array and decisions else sent_time
                task_spec = structs.replace(spec, job=job_id, array=None)
                cases.append(ComparedJob(task_spec, seen_time, updates, outcome, decisions))
    nodes = {name: spec for (_, name), spec in history.nodes.latest.items()}
    return ShadowComparison(pool, settings, nodes, history.grid, now).build_report(cases)
