"""Backfill reservations for the first blocked job, and for later ones on nodes ineligible for earlier ones."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from policies.placement import kernels as k
from policies.placement.kernels import Bools, Ints
from policies.placement.placer import NodePlacer
from policies.placement.reservation import (
    ReservationWindow,
    find_conflicting_nodes,
    find_earliest_window,
    is_window_fragmented,
    release_window,
    reserve_window,
)
from policies.queueing.class_index import RESERVATION_TRIED
from policies.queueing.order import NORMAL, URGENCY_COUNT, get_expected_remaining_runtime
from policies.queueing.pending_jobs import PendingEntry, has_precedence
from policies.scheduler.context import CycleContext
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_RESERVATIONS = 8
MIN_PINNED_SHARE = 0.5  # of the eligible capacity; a smaller job soon fits without delaying others
MAX_EXCLUSIVE_NODE_SHARE = 0.25  # of the eligible nodes; reserving so few exclusively costs other jobs little


class BackfillReservation(NamedTuple):
    entry: PendingEntry
    window: ReservationWindow
    is_shared: bool  # the node arrays count its spare capacity; otherwise its nodes are reserved exclusively


class PlacementConstraints(NamedTuple):
    """The constraints that the reservations put on one job."""

    outlasts_reservation: bool = False  # the job may use only the spare capacity of the shared reservation
    node_mask: Ints | None = None  # 1 for the nodes that the job may use
    min_runtime_seconds: float = -1.0  # any job with a longer runtime has the same constraints


UNCONSTRAINED = PlacementConstraints()


@dataclass(eq=False)
class BackfillReservations:
    _context: CycleContext
    _state: PoolState
    _waiting_jobs: WaitingJobs
    _placer: NodePlacer

    def __post_init__(self) -> None:
        self.active: list[BackfillReservation] = []
        self.pinned_jobs: dict[str, Job] = {}  # see `Job.reservation_pinned`
        self.is_full = not self._context.features.reserves_capacity and self._context.features.backfills
        self._queue, self._nodes_version = self._waiting_jobs.queue, -1
        self._reservable_nodes: Bools | None = None  # those on which no active reservation has priority

    def start_pass(self) -> list[PendingEntry]:
        """Release the reservations if they may be stale. Return the pinned jobs to try before the queue."""
        if not (self.active or self.pinned_jobs):
            return []
        self.pinned_jobs = {
            job_id: job for job_id, job in self.pinned_jobs.items() if job.reservation_pinned and job.state == "waiting"
        }
        first, entries = self._queue.select_next_entry(RESERVATION_TRIED), self._queue.entries
        holders = [reservation.entry for reservation in self.active]
        other = None if any(first is holder for holder in holders) else first
        is_overtaken = other and any(
            not holder.job.reservation_pinned or has_precedence(other, holder) for holder in holders
        )
        is_due = any(reservation.window.start_time <= self._context.now for reservation in self.active)
        if is_overtaken or is_due or self._has_gained_capacity() or self.is_stale():
            self.release_all()
        job_ids = [job_id for job_id in self.pinned_jobs if job_id in entries and not self.get_reservation(job_id)]
        return [entries[job_id] for job_id in job_ids if not (first and has_precedence(first, entries[job_id]))]

    def is_stale(self) -> bool:
        """Return whether a reservation belongs to a queue entry that was removed or replaced."""
        return any(self._queue.entries.get(entry.job.spec.job) is not entry for entry, _, _ in self.active)

    def get_reservation(self, job_id: str) -> BackfillReservation | None:
        return next((reservation for reservation in self.active if reservation.entry.job.spec.job == job_id), None)

    def find_backfilled_job(self, entry: PendingEntry) -> Job | None:
        """Return the first job whose reservation `entry` must respect, unless that is its own."""
        holder = next((holder for holder, _, _ in self.active if not self._queue.is_ahead_of(entry, holder)), entry)
        return None if holder.job is entry.job else holder.job

    def release_all(self) -> None:
        if self.active:
            for reservation in self.active:
                release_window(self._placer, reservation.window)
            self._queue.clear_reservation_tried()
            self.active, self._reservable_nodes, self.is_full = [], None, False

    def get_constraints(self, entry: PendingEntry) -> PlacementConstraints:
        context, request, constraints = self._context, entry.equivalence_class.request, UNCONSTRAINED
        for holder, window, is_shared in self.active:
            holder_class, wait_seconds = holder.equivalence_class, window.start_time - context.now
            is_strict = holder.job.reservation_pinned or holder_class.level % URGENCY_COUNT != NORMAL
            runtime = entry.runtime
            if context.features.ranks_jobs and not is_strict:
                runtime = get_expected_remaining_runtime(entry.job, runtime)
            if runtime <= wait_seconds or holder is entry or self._queue.is_ahead_of(entry, holder):
                continue
            outlasts, node_mask, min_runtime_seconds = constraints
            conflicts = find_conflicting_nodes(self._placer, holder_class.request, window, request, not is_shared)
            if conflicts is not None:
                node_mask = ~conflicts * (1 if node_mask is None else node_mask)
            constraints = PlacementConstraints(outlasts or is_shared, node_mask, max(min_runtime_seconds, wait_seconds))
        return constraints

    def find_reservable_nodes(self, entry: PendingEntry) -> Bools | None:
        """Return a mask of the nodes on which `entry` may still get a reservation, or None if there are none."""
        node_mask = self._find_eligible_nodes(entry)
        if self._reservable_nodes is not None:
            node_mask &= self._reservable_nodes
        return node_mask if node_mask.any() else None

    def find_window(self, entry: PendingEntry, node_mask: Bools) -> ReservationWindow | None:
        window = find_earliest_window(self._placer, entry.equivalence_class.request, self._context.now, node_mask)
        if window and self._state.maintenance_windows:
            # From the reserved start, the job may no longer end before the maintenance of a reserved node.
            indexes = self._placer.node_arrays.index
            names = self._waiting_jobs.maintenance.find_excluded_nodes(entry.job, window.start_time)[0]
            if window.replica_counts[excluded := [indexes[name] for name in names if name in indexes]].any():
                node_mask = node_mask.copy()
                node_mask[excluded] = False
                return self.find_window(entry, node_mask)
        # If the capacity is already free, a topology constraint blocks the job, and a reservation would not help.
        return window if window and window.start_time > self._context.now else None

    def add_reservation(self, entry: PendingEntry, window: ReservationWindow, node_mask: Bools) -> None:
        context, arrays, job = self._context, self._placer.node_arrays, entry.job
        request, is_reserved, ranks_jobs = (
            entry.equivalence_class.request,
            window.replica_counts > 0,
            context.features.ranks_jobs,
        )
        # A job that needs several others to leave one node at the same time would starve without exclusive nodes.
        is_small = ranks_jobs and is_reserved.sum() <= MAX_EXCLUSIVE_NODE_SHARE * node_mask.sum()
        if is_fragmented := is_small and is_window_fragmented(arrays, window):
            self._pin_reservation(job)
        elif window.start_time - context.now <= context.scheduling.firm_within:
            self.pin_if_large(job, self._compute_capacity_share(entry), window.start_time)
        has_shared = any(reservation.is_shared for reservation in self.active)
        is_shared = not (is_fragmented or request.constraints.tier == "bronze" or has_shared)
        self._nodes_version = arrays.version
        self.active.append(BackfillReservation(entry, window, is_shared))
        if is_shared:
            reserve_window(self._placer, request, window, context.now)
        if (reservable := self._reservable_nodes) is None:
            reservable = arrays.nodes[k.SCHEDULABLE, : len(is_reserved)] > 0
        self._reservable_nodes = reservable = reservable & ~(is_reserved if is_fragmented else node_mask)
        self.is_full = len(self.active) == MAX_RESERVATIONS or not ranks_jobs or not reservable.any()
        self._waiting_jobs.unannounced[job.id] = job

    def pin_if_large(self, job: Job, share: float, start_time: float) -> None:
        """Pin `job` if `share` is at least `MIN_PINNED_SHARE` and `start_time` is within `firm_within`."""
        context = self._context
        is_near = start_time - context.now <= context.scheduling.firm_within
        if context.features.ranks_jobs and share >= MIN_PINNED_SHARE and is_near:
            self._pin_reservation(job)

    def unpin_reservation(self, job: Job) -> None:
        if job.reservation_pinned:
            self._state.update_job(job, reservation_pinned=False)

    def _has_gained_capacity(self) -> bool:
        """Return whether a freed node can change a reservation: whether its holder is eligible for that node."""
        arrays, get_limits = self._placer.node_arrays, self._placer.filters.get_static_limits
        if arrays.are_all_freed or self._nodes_version != arrays.version:
            return True
        nodes = list(arrays.freed_nodes)
        return bool(nodes) and any(
            get_limits(entry.equivalence_class.request.constraints)[nodes].any() for entry, _, _ in self.active
        )

    def _pin_reservation(self, job: Job) -> None:
        if not job.reservation_pinned and len(self.pinned_jobs) < MAX_RESERVATIONS:
            self.pinned_jobs[job.id] = job
            self._state.update_job(job, reservation_pinned=True)

    def _find_eligible_nodes(self, entry: PendingEntry) -> Bools:
        request = entry.equivalence_class.request
        limits = self._placer.filters.get_static_limits(request.constraints)
        nodes = self._placer.node_arrays.nodes[:, : len(limits)]
        gpu_count = math.ceil(request.gpu_millis / k.MILLIS_PER_GPU)
        is_eligible: Bools = (limits * nodes[k.SCHEDULABLE] > 0) & (nodes[k.GPUS] >= gpu_count)
        return is_eligible

    def _compute_capacity_share(self, entry: PendingEntry) -> float:
        """Return the request of `entry` as a share of the largest eligible capacity in one region."""
        request, is_eligible = entry.equivalence_class.request, self._find_eligible_nodes(entry)
        gpus = request.gpu_millis / k.MILLIS_PER_GPU
        row, amount = (k.GPUS, gpus) if gpus else (k.CPU, request.cpu_millis)
        capacities = np.where(is_eligible, self._placer.node_arrays.nodes[row, : len(is_eligible)], 0)
        return float(amount * request.replicas / max(self._placer.sum_by_region(capacities).max(), 1))
