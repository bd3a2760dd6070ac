"""The `place` and `stop` decisions that an executor has yet to execute."""

from collections.abc import Callable

from policies.contract.decisions import JobDecision, Place, PowerCap, Stop


class PendingCommands:
    """A later decision for a job cancels its pending `place`, so that a backlog starts no obsolete attempt."""

    def __init__(self, is_relevant: Callable[[Place | Stop], bool]) -> None:
        self.placements: dict[str, Place] = {}
        self.stops: dict[tuple[str, int], Stop] = {}
        self._is_relevant = is_relevant

    def apply_decision(self, decision: JobDecision) -> None:
        if isinstance(decision, PowerCap):
            return
        place = self.placements.get(decision.job)
        if place and not (isinstance(decision, Place | Stop) and decision.attempt < place.attempt):
            del self.placements[decision.job]
        if not isinstance(decision, Place | Stop) or not self._is_relevant(decision):
            return
        if isinstance(decision, Stop):
            self.stops[decision.job, decision.attempt] = decision
        elif (decision.job, decision.attempt) not in self.stops:
            self.placements.setdefault(decision.job, decision)
