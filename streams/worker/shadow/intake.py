"""Routes the live scheduler's decisions to a shadow as job reports, since executors may omit those events."""

from contextlib import suppress

from policies.contract.decisions import decode_decision
from policies.evaluation.shadow.observed_outcomes import convert_to_report
from streams.kafka.batches import KafkaRecord
from streams.worker.intake.events import EventRouter
from streams.worker.intake.records import EventOrigin


class LiveDecisionRouter(EventRouter):
    def route_record(self, record: KafkaRecord) -> None:
        with suppress(ValueError):  # the contract requires consumers to ignore unknown decisions
            if report := convert_to_report(decode_decision(record.value or b"")):
                self._route_event(report, EventOrigin.from_record(record))
