"""Records a round's decisions in `/metrics` and in the debug log."""

import logging
from collections import Counter
from functools import lru_cache

from prometheus_client import Histogram

from policies.contract.decisions import AnyDecision, Decision, Place, Rollback, Scale
from policies.scheduler.cycle import Scheduler
from streams.runtime.supervision import log
from streams.worker import metrics

LOGGED_FIELDS = ("id", "pool", "job", "node", "region", "attempt", "code", "cause", "outcome", "until", "traceparent")


def record_decision_metrics(scheduler: Scheduler, decisions: list[AnyDecision], is_shadow: bool = False) -> None:
    state = scheduler.state
    for region, (added_count, _) in state.scales.items():
        if not is_shadow and region not in state.scale_targets:  # journals of earlier versions have no target
            state.put_scale_target(region, added_count)
    for decision_class, count in Counter[type[Decision]](map(type, decisions)).items():
        metrics.decisions.labels(state.name, decision_class.__struct_config__.tag).inc(count)
    for decision in decisions:
        if type(decision) is Place and decision.attempt == 1:
            job = state.jobs[decision.job]
            _get_wait_histogram(state.name, job.spec.tier, job.is_flexible).observe(
                max(job.placement_time - job.submit_time, 0.0)
            )
        elif type(decision) is Rollback:
            log.warning("In pool %s: %s", state.name, decision.reason)
        elif type(decision) is Scale and not is_shadow:  # journalled, since autoscalers follow its gauges
            state.put_scale_target(decision.region, decision.nodes)
    for decision in decisions if log.isEnabledFor(logging.DEBUG) else ():
        fields = {name: value for name in LOGGED_FIELDS if (value := getattr(decision, name, None))}
        decision_type = decision.__struct_config__.tag
        log.debug(
            "%s %s: %s",
            decision_type,
            fields.get("job", decision.id),
            decision.reason,
            extra=fields | {"decision": decision_type},
        )


@lru_cache(4096)
def _get_wait_histogram(pool: str, tier: str, flexible: bool) -> Histogram:
    return metrics.wait_seconds.labels(pool, tier, str(flexible).lower())
