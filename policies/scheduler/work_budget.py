"""The deterministic limit on one round's work. It counts operations, never time, so that runs are reproducible."""

# One unit is roughly 10 microseconds of one core.
ROUND_WORK_LIMIT = 5_000
EVENT_WORK = 1
TASK_WORK = 1  # for a pending task, a timer or a planner action
DECISION_WORK = 3  # includes hashing and journalling, which follow the round
SEARCH_WORK = 20  # for a reservation or for victims
COMPILED_ROWS_PER_UNIT = 1_000  # rows of a table that a kernel scans


class WorkBudget:
    """A loop whose length depends on the input adds to `spent`, and stops or yields once `is_exhausted`."""

    __slots__ = ("limit", "spent")

    def __init__(self) -> None:
        self.limit, self.spent = ROUND_WORK_LIMIT, 0

    @property
    def is_exhausted(self) -> bool:
        return self.spent >= self.limit

    def start_round(self, limit: int) -> None:
        self.limit, self.spent = limit, 0
