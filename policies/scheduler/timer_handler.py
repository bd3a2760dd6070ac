"""Handles the timers of waiting jobs: `start_after`, retry back-offs, rank changes and `give_up_after`."""

from collections.abc import Iterator
from dataclasses import dataclass

from policies.contract.values import format_duration
from policies.scheduler.context import CycleContext
from policies.scheduler.preemption import Preemptor
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.wait_reasons import WaitReasons
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.scheduler.work_budget import TASK_WORK
from policies.state.records import Job


@dataclass(eq=False)
class JobTimerHandler:
    _context: CycleContext
    _transitions: JobTransitions
    _waiting_jobs: WaitingJobs
    _preemptor: Preemptor
    _wait_reasons: WaitReasons

    def fire_timers(self, expiring_jobs: list[Job]) -> Iterator[None]:
        """Fire the due timers. Append to `expiring_jobs` the jobs that time out unless they start in this cycle."""
        context, timers, now = self._context, self._waiting_jobs.timers, self._context.now
        while (time := timers.get_next_time()) <= now:
            context.budget.spent += TASK_WORK
            job, kind = timers.pop_timer()
            if kind == "back_off":
                self._transitions.route_job(job)
            elif kind == "rank" and job.id in self._waiting_jobs.queue.entries:
                self._waiting_jobs.enqueue_job(job)
            elif kind == "give_up" and (time == now or not job.spec.give_up_after):
                expiring_jobs.append(job)
            elif kind == "give_up":
                self.reject_if_expired(job, expired_on_arrival=not job.timeline)
            if context.budget.is_exhausted:
                yield
        if context.pending_tasks:
            yield from context.run_pending_tasks()

    def reject_if_expired(self, job: Job, expired_on_arrival: bool = False) -> None:
        """Reject `job` if it has never started and its `give_up_after` has elapsed."""
        # The timer may belong to an earlier job with the same id.
        if job.state != "waiting" or job.attempt or job.start_timeout_time > self._context.now:
            return
        if job.array and job.array.first_start_time is not None:
            return
        if claim := self._preemptor.claims.get(job.id):  # victims were stopped for it, so the timeout is extended
            self._waiting_jobs.timers.add_timer(claim.expiry_time, job, "give_up")
            return
        if expired_on_arrival:
            cause = "That time had passed when its submit arrived."
        elif entry := self._waiting_jobs.queue.entries.get(job.id):
            cause = self._wait_reasons.describe_cause(entry)
        else:
            cause = job.timeline[-1].reason if job.timeline else ""
        timeout = format_duration(job.spec.give_up_after or 0)
        self._transitions.reject_job(job, "gave_up", f"It could not start within {timeout}. {cause}".strip())
