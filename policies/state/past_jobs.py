"""A bounded sample of archived jobs that finished, from which predictions are rebuilt after a restart."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from msgspec import structs

from policies.state.records import Job

MAX_JOBS_PER_GROUP = 40
MAX_JOBS = 20_000


class PastJobs:
    def __init__(self) -> None:
        # By name and user; least recently updated first.
        self._groups: OrderedDict[tuple[str | None, str | None], deque[Job]] = OrderedDict()
        self._job_count = 0

    def __iter__(self) -> Iterator[Job]:
        """Yield the jobs in an order in which `add_job` rebuilds the sample."""
        return (job for jobs in self._groups.values() for job in jobs)

    def add_job(self, job: Job) -> None:
        """Keep `job` without its timeline and account. The least recently updated group is evicted first."""
        key = job.spec.name, job.spec.user
        if (jobs := self._groups.get(key)) is None:
            jobs = self._groups[key] = deque(maxlen=MAX_JOBS_PER_GROUP)
        self._groups.move_to_end(key)
        self._job_count += len(jobs) < MAX_JOBS_PER_GROUP
        jobs.append(structs.replace(job, timeline=[], account=None))
        if self._job_count > MAX_JOBS:
            self._job_count -= len(self._groups.popitem(last=False)[1])
