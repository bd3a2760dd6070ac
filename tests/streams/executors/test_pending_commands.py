import pytest

from policies.contract.decisions import Defer, End, JobDecision, Place, Slot, Stop
from streams.executors.pending_commands import PendingCommands


def build_place(attempt: int, node: str = "here") -> Place:
    return Place(job="j", attempt=attempt, region="DE", cpu=1, memory=0, gpu=0, slots=(Slot(node, ()),), reason="")


def build_stop(attempt: int, node: str = "here") -> Stop:
    return Stop(job="j", attempt=attempt, slots=(Slot(node, ()),), grace=1, cause="lost", reason="")


@pytest.mark.parametrize(
    ("decisions", "expected_starts", "expected_stops"),
    [
        ([build_place(1), build_place(1)], [1], []),
        ([build_place(1), build_stop(1)], [], [1]),
        ([build_place(1), build_stop(1), build_place(1)], [], [1]),
        ([build_place(1), build_stop(1), build_place(2)], [2], [1]),
        ([build_place(2), build_stop(1)], [2], [1]),
        ([build_place(2), build_place(1)], [2], []),
        ([build_place(1), build_place(2, "there")], [], []),
        ([build_place(1), End(job="j", outcome="failed", reason="")], [], []),
        ([build_place(1), Defer(job="j", code="capacity", until=None, reason="")], [], []),
        ([build_place(1, "there"), build_stop(1, "there")], [], []),
    ],
)
def test_only_the_latest_placement_of_a_job_is_pending(
    decisions: list[JobDecision], expected_starts: list[int], expected_stops: list[int]
) -> None:
    commands = PendingCommands(lambda decision: decision.slots[0].node == "here")
    for decision in decisions:
        commands.apply_decision(decision)
    assert [decision.attempt for decision in commands.placements.values()] == expected_starts
    assert [decision.attempt for decision in commands.stops.values()] == expected_stops
