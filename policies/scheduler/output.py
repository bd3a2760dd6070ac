"""Collects the output of a scheduling round."""

import math
from typing import NamedTuple

from policies.contract.decisions import AnyDecision
from policies.contract.events import PoolEvent
from policies.contract.values import format_time
from policies.scheduler.context import CycleContext
from policies.scheduler.work_budget import DECISION_WORK
from policies.state.pool import PoolState


class RoundResult(NamedTuple):
    decisions: list[AnyDecision]
    refused_events: list[tuple[PoolEvent, str]]  # each with the reason
    bronze_cpu_shares: dict[str, float]  # for each node on which the share changed


class RoundOutput:
    def __init__(self, context: CycleContext, state: PoolState) -> None:
        self._context, self._state = context, state
        self.result = RoundResult([], [], {})
        self.degraded_modes: dict[str, str] = {}  # descriptions by mode name
        self._formatted_now, self._time_text = -math.inf, ""

    def emit_decision(self, decision: AnyDecision) -> None:
        """Set the `id`, `time` and `pool` of `decision`, and append it to the result."""
        context, state = self._context, self._state
        if context.now != self._formatted_now:
            self._formatted_now, self._time_text = context.now, format_time(context.now)
        state.sequence += 1
        decision.id, decision.time, decision.pool = f"{state.name}-{state.sequence}", self._time_text, state.name
        self.result.decisions.append(decision)
        context.budget.spent += DECISION_WORK

    def take_result(self) -> RoundResult:
        result, self.result = self.result, RoundResult([], [], {})
        return result
