"""Starts and stops a host's attempts and reports their status. All persistent state is on disk."""

import logging
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import UNSET, structs

from policies.contract.decisions import Place, PowerCap, Stop
from policies.contract.events import JobEvent, JobFailed, RunningAttempt
from policies.contract.values import DAY, HOUR
from policies.errors import LowtideError
from streams.client.signing import get_array_id
from streams.executors.host.attempts import (
    AttemptDirectory,
    AttemptSpec,
    ExitRecord,
    MasterEndpoint,
    build_directory_name,
    read_json,
    write_json,
    write_json_atomically,
)
from streams.executors.host.authorization import Authorization
from streams.executors.host.command import MissingGpuError, ProcessSpecBuilder
from streams.executors.host.energy import HostEnergy
from streams.executors.host.limits import ResourceLimiter
from streams.executors.host.local_attempt import LocalAttempt
from streams.executors.host.log_shipping import LogShipper
from streams.executors.host.logs import LogQuota
from streams.executors.host.rendezvous import Rendezvous
from streams.executors.host.supervisor import EXITED_MESSAGE, OUTPUT_MESSAGE
from streams.executors.host.supervisor_pool import SupervisorPool

log = logging.getLogger(__name__)

ATTEMPT_RETENTION_SECONDS = 7 * DAY  # equals the scheduler's retention of job ids
DEFAULT_TOTAL_LOG_BYTES = 2**30
RENDEZVOUS_TIMEOUT_SECONDS = 60.0
HELD_FIELDS = ("job", "attempt", "replica", "replicas", "cpu", "memory", "gpu", "gpus")


class AttemptRunner:
    """Supervisors announce each start, output and exit on a socket. Only an earlier agent's attempts are polled."""

    def __init__(
        self,
        root: Path,
        node: str,
        spec_builder: ProcessSpecBuilder,
        total_log_bytes: int = DEFAULT_TOTAL_LOG_BYTES,
        limiter: ResourceLimiter | None = None,
        rendezvous: Rendezvous | None = None,
        energy: HostEnergy | None = None,
    ) -> None:
        self._root, self._node, self._spec_builder = root.absolute(), node, spec_builder
        self._limiter, self.rendezvous, self._energy = limiter or ResourceLimiter(), rendezvous or Rendezvous(), energy
        # Each is by directory name, and the last three are subsets of the first.
        self._open_attempts: dict[str, LocalAttempt] = {}  # whose outcome is not yet acknowledged
        self._unlaunched: dict[str, LocalAttempt] = {}
        self._polled: dict[str, LocalAttempt] = {}  # with no connection to a supervisor
        self._unreported: dict[str, LocalAttempt] = {}  # with an event to send
        self._sent_states: dict[str, tuple[bool, bool, bool]] = {}  # at the latest `poll_events`
        self._refusals: list[JobEvent] = []
        self._sent_refusal_count = 0
        root.mkdir(mode=0o700, exist_ok=True)
        self.supervisors, self.log_shipper = SupervisorPool(self._root.with_name("supervisors.log")), LogShipper()
        self._log_quota = LogQuota(self._root, total_log_bytes)
        self._recover_attempts()

    @property
    def active_attempts(self) -> tuple[RunningAttempt, ...]:
        specs = [attempt.spec for attempt in self._open_attempts.values() if attempt.spec.process]
        return tuple(RunningAttempt(**{field: getattr(spec, field) for field in HELD_FIELDS}) for spec in specs)

    def start_attempt(self, place: Place, authorization: Authorization | None = None) -> None:
        """Write the attempt spec of each local replica of `place`, which `launch_attempts` then starts."""
        decision_key, signature = f"{place.id} {place.time}", place.signature or ""
        master: MasterEndpoint | None = None
        for replica in self._get_local_replicas(place):
            name = build_directory_name(place.job, place.attempt, replica)
            if (existing := read_json(self._root / name / "order.json", AttemptSpec)) is None:
                master = self._create_replica(name, place, replica, authorization or Authorization(), master)
            elif existing.decision_key == decision_key:
                master = existing.master
            elif signature and existing.signature == signature:  # the pool lost its events
                self._reopen_attempt(name)
            elif delete_if_expired(self._root / name, time.time() + HOUR):
                self.forget_attempts([name])
                master = self._create_replica(name, place, replica, authorization or Authorization(), master)
            elif name not in self._open_attempts and existing.decision_key:
                self._refuse_reuse(place, replica)

    def launch_attempts(self) -> None:
        """Pass each new attempt to a supervisor, unless it still waits for the address of its gang's rank 0."""
        for attempt in list(self._unlaunched.values()):
            spec = attempt.spec
            if spec.is_distributed and spec.master is None and not self._receive_master(attempt):
                continue
            del self._unlaunched[attempt.name]
            attempt.is_launched = True
            if self._energy:
                self._energy.start_attempt(attempt.name, spec, spec.gpu_power_limit)
            try:
                self.supervisors.launch_attempt(attempt.directory)
            except OSError as error:
                log.error("Cannot start a supervisor for %r: %s.", spec.job, error.strerror)
                self._polled[attempt.name] = attempt

    def reopen_attempts(self) -> None:
        """Make `poll_events` report the start and outcome of every launched attempt again, oldest first."""
        for name in self._list_attempts():
            spec = read_json(AttemptDirectory(self._root / name).spec_path, AttemptSpec)
            if spec and spec.process and (attempt := self._reopen_attempt(name)):
                attempt.is_start_reported = False
                self._unreported.pop(name, None)
                self._unreported[name] = attempt

    def stop_attempt(self, stop: Stop) -> None:
        """Request termination of the attempt in `stop`.

        An attempt that never started is recorded, so a later `place` is ignored.
        """
        open_replicas = {attempt.spec.replica for attempt in self._list_open_replicas(stop)}
        listed_replicas = set(self._get_local_replicas(stop))
        # For an attempt that it declared lost, the scheduler sends only the node name, not the original slots.
        for replica in listed_replicas if open_replicas <= listed_replicas else open_replicas:
            name = build_directory_name(stop.job, stop.attempt, replica)
            empty_spec = AttemptSpec(stop.job, stop.attempt, replica, "", None)
            attempt = self._reopen_attempt(name) or self._create_attempt(name, empty_spec)
            attempt.directory.request_stop(float(stop.grace))
            attempt.is_stop_requested = True
            if self._unlaunched.pop(name, None):
                self._polled[name] = attempt
        log.info("Stopping %r, attempt %d: %s.", stop.job, stop.attempt, stop.cause)

    def set_power_limit(self, cap: PowerCap) -> list[JobEvent]:
        """Execute `cap` for its local replicas, and return the events that report their energy until now."""
        events: list[JobEvent] = []
        for attempt in self._list_open_replicas(cap):
            attempt.spec.gpu_power_limit = cap.gpu_power_limit  # applies if it has not been launched
            events += self._energy.set_power_limit(attempt.name, cap.gpu_power_limit) if self._energy else ()
        return events

    def read_messages(self) -> bool:
        """Apply the supervisors' messages, and return whether an attempt has exited."""
        has_exit = False
        for name, messages in self.supervisors.read_messages():
            attempt = self._open_attempts[name]
            if EXITED_MESSAGE in messages:
                has_exit = True
                self._inspect_attempt(attempt)
                continue
            if attempt.start_time is None:
                attempt.start_time, self._unreported[name] = attempt.directory.read_start_time(), attempt
            if OUTPUT_MESSAGE in messages:
                self._handle_output(attempt)
        return has_exit

    def poll_events(self, inspects_disk: bool = True) -> list[JobEvent]:
        """Return the events to send. Starts and outcomes are returned again until `acknowledge_events` is called.

        With `inspects_disk`, also check the attempts that have no connection to a supervisor.
        """
        self.read_messages()
        for attempt in list(self._polled.values()) if inspects_disk else ():
            self._inspect_attempt(attempt)
        self.launch_attempts()
        self._sent_states = {name: _get_report_state(attempt) for name, attempt in self._unreported.items()}
        self._sent_refusal_count = len(self._refusals)
        events = (event for attempt in self._unreported.values() for event in attempt.build_events(self._node))
        return [*self._refusals, *events]

    def list_exits(self) -> list[tuple[AttemptSpec, str]]:
        """Return the spec and outcome of each unacknowledged command that exited without a `stop`."""
        return [
            (attempt.spec, record.outcome)
            for attempt in self._unreported.values()
            if (record := attempt.exit_record) and attempt.spec.process
            if not attempt.is_stop_requested and not record.node_fault
        ]

    def acknowledge_events(self) -> None:
        """Mark the events from the latest `poll_events` as delivered."""
        for name, state in self._sent_states.items():
            attempt = self._unreported[name]
            attempt.is_start_reported |= state[0]
            if state != _get_report_state(attempt):  # it changed while its events were sent
                continue
            del self._unreported[name]
            if exit_record := attempt.exit_record:
                del self._open_attempts[name]
                attempt.directory.create_marker(attempt.directory.reported_path)
                spec, reason = attempt.spec, f": {exit_record.reason}" if exit_record.reason else ""
                log.info("%r, attempt %d, has %s%s.", spec.job, spec.attempt, exit_record.outcome, reason)
        del self._refusals[: self._sent_refusal_count]
        self._sent_states, self._sent_refusal_count = {}, 0

    def enforce_log_limit(self) -> None:
        self._log_quota.enforce_limit()

    def delete_expired_attempts(self, now: float) -> list[str]:
        """Delete the directories past their retention at `now`, and return their names. It can run in any thread."""
        return [path.name for path in self._root.iterdir() if delete_if_expired(path, now)]

    def forget_attempts(self, names: Iterable[str]) -> None:
        for name in names:
            self._log_quota.discard_attempt(name)
            self.log_shipper.discard_attempt(name)

    def _recover_attempts(self) -> None:
        for name in self._list_attempts():
            directory = AttemptDirectory(self._root / name)
            if not directory.reported_path.exists():
                self._reopen_attempt(name)
                continue
            self._log_quota.measure_attempt(name, has_ended=True)
            if not directory.shipped_path.exists() and (spec := read_json(directory.spec_path, AttemptSpec)):
                exit_record = read_json(directory.exit_path, ExitRecord)
                self.log_shipper.queue_attempt(directory, spec, exit_record.outcome if exit_record else "failed")
        specs, end_times = {}, {}
        for name, attempt in self._open_attempts.items():
            exit_record = read_json(attempt.directory.exit_path, ExitRecord)
            if exit_record is None:
                self._limiter.reserve_cores(attempt.limits)
                self.rendezvous.publish_endpoint(attempt.spec)
            elif not exit_record.energy:
                end_times[name] = exit_record.time
            if attempt.directory.lock_path.exists() and not (exit_record and exit_record.energy):
                specs[name] = attempt.spec
        if self._energy:
            self._energy.recover_attempts(specs, end_times)

    def _create_replica(
        self, name: str, place: Place, replica: int, authorization: Authorization, master: MasterEndpoint | None
    ) -> MasterEndpoint | None:
        """Create the attempt for `replica` of `place`. Return the gang's `master`, which is chosen for replica 0."""
        spec = AttemptSpec(place.job, place.attempt, replica, f"{place.id} {place.time}", None, place.signature or "")
        spec.replicas, spec.array, spec.log_keys = len(place.slots), get_array_id(place), authorization.log_keys
        refusal, node_fault = authorization.refusal, False
        is_distributed = any(slot.node != self._node for slot in place.slots)
        try:
            process = self._spec_builder.build_spec(place, replica, authorization.user)
            if replica == 0 and spec.replicas > 1:
                used_ports = {other.spec.master.port for other in self._open_attempts.values() if other.spec.master}
                master = self.rendezvous.choose_endpoint(is_distributed, used_ports)
        except (ValueError, LowtideError) as error:
            refusal, node_fault = str(error).removesuffix("."), isinstance(error, MissingGpuError)
        if refusal:
            self._create_attempt(name, spec, ExitRecord("failed", time.time(), refusal, node_fault=node_fault))
            return None
        spec.process, spec.cpu, spec.memory = process, place.cpu, place.memory
        spec.gpu, spec.gpus = place.gpu, place.slots[replica].gpus
        spec.gpu_power_limit = None if place.gpu_power_limit is UNSET else place.gpu_power_limit
        spec.is_distributed, spec.master = is_distributed, master
        if master:
            process.add_default_variables(self.rendezvous.build_variables(master, is_distributed))
        process.limits = self._limiter.build_limits(place, self._spec_builder.get_devices(spec.gpus))
        self._limiter.reserve_cores(process.limits)
        attempt = self._create_attempt(name, spec)
        self.rendezvous.publish_endpoint(spec)
        log.info("Starting %r, attempt %d. Its logs are in %s.", place.job, place.attempt, attempt.directory.path)
        return master

    def _receive_master(self, attempt: LocalAttempt) -> bool:
        """Add the endpoint of rank 0 to the spec of `attempt`. Return False if it should wait longer for one."""
        spec, process = attempt.spec, attempt.spec.process
        assert process is not None
        if master := self.rendezvous.request_endpoint(spec):
            spec.master = master
            process.add_default_variables(self.rendezvous.build_variables(master, is_distributed=True))
        elif time.monotonic() < attempt.creation_time + RENDEZVOUS_TIMEOUT_SECONDS:
            return False
        else:
            process.notices = ("the node of rank 0 published no address, so MASTER_ADDR and MASTER_PORT are not set",)
        write_json_atomically(attempt.directory.spec_path, spec, is_durable=False)
        return True

    def _inspect_attempt(self, attempt: LocalAttempt) -> None:
        """Update `attempt`, which has no connection to a supervisor, from its directory."""
        name = attempt.name
        self._polled[name] = attempt  # so that an error below is raised again
        attempt.exit_record = exit_record = attempt.find_exit()
        del self._polled[name]
        if exit_record or (attempt.start_time is not None and not attempt.is_start_reported):
            self._unreported[name] = attempt
        if exit_record is None:
            (self._polled if attempt.is_launched else self._unlaunched)[name] = attempt
        else:
            self._limiter.release_cores(attempt.limits)
            if self._energy and (report := self._energy.end_attempt(name, exit_record.time, exit_record.cpu_seconds)):
                exit_record.energy = structs.asdict(report)
                write_json_atomically(attempt.directory.exit_path, exit_record, is_durable=False)
        self._handle_output(attempt)

    def _handle_output(self, attempt: LocalAttempt) -> None:
        outcome = attempt.exit_record.outcome if attempt.exit_record else None
        self._log_quota.measure_attempt(attempt.name, has_ended=outcome is not None)
        self.log_shipper.queue_attempt(attempt.directory, attempt.spec, outcome)

    def _list_attempts(self) -> list[str]:
        """Return the names of the attempt directories, in placement order."""
        spec_paths = sorted(self._root.glob("*/order.json"), key=lambda path: path.stat().st_mtime_ns)
        return [path.parent.name for path in spec_paths]

    def _list_open_replicas(self, decision: Stop | PowerCap) -> list[LocalAttempt]:
        key = decision.job, decision.attempt
        return [attempt for attempt in self._open_attempts.values() if (attempt.spec.job, attempt.spec.attempt) == key]

    def _refuse_reuse(self, place: Place, replica: int) -> None:
        """Fail `replica` of `place`, whose job id and attempt number have already run on this host as another job.

        This happens only after the scheduler has lost its topics. The stored outcome does not apply to the new job.
        """
        reason = "this host has already run that attempt of a job with this id: submit it under another id"
        log.warning("%r: %s.", place.job, reason)
        fields: dict[str, Any] = {"job": place.job, "attempt": place.attempt, "replica": replica}
        self._refusals.append(JobFailed(time=time.time(), reason=reason, node_fault=False, **fields))

    def _get_local_replicas(self, decision: Place | Stop) -> list[int]:
        return [replica for replica, slot in enumerate(decision.slots) if slot.node == self._node]

    def _create_attempt(self, name: str, spec: AttemptSpec, exit_record: ExitRecord | None = None) -> LocalAttempt:
        directory, is_launchable = AttemptDirectory(self._root / name), spec.process is not None
        try:
            directory.path.mkdir()
        except FileExistsError:  # a crash left it with no spec, so it must be inspected for a start
            is_launchable = False
        if exit_record:
            write_json_atomically(directory.exit_path, exit_record)
        write_json(directory.spec_path, spec)  # the supervisor makes it durable
        self._open_attempts[name] = attempt = LocalAttempt(directory, spec)
        (self._unlaunched if is_launchable else self._polled)[name] = attempt
        return attempt

    def _reopen_attempt(self, name: str) -> LocalAttempt | None:
        """Return the attempt in directory `name`, or None. An ended attempt reports its outcome again (idempotent)."""
        directory = AttemptDirectory(self._root / name)
        if name not in self._open_attempts and (spec := read_json(directory.spec_path, AttemptSpec)):
            directory.reported_path.unlink(missing_ok=True)
            self._open_attempts[name] = self._polled[name] = attempt = LocalAttempt(directory, spec)
            attempt.is_stop_requested = directory.stop_path.exists()
            self._log_quota.measure_attempt(name, has_ended=False)
        return self._open_attempts.get(name)


def delete_if_expired(path: Path, now: float) -> bool:
    """Delete the attempt directory `path` if its outcome is acknowledged and past its retention at `now`."""
    with suppress(FileNotFoundError):
        placement_time = (path / "reported").stat().st_mtime
        exit_record = read_json(path / "exit.json", ExitRecord)
        if (exit_record.time if exit_record else placement_time) < now - ATTEMPT_RETENTION_SECONDS:
            shutil.rmtree(path)
            return True
    return False


def _get_report_state(attempt: LocalAttempt) -> tuple[bool, bool, bool]:
    return attempt.start_time is not None, attempt.exit_record is not None, attempt.is_stop_requested
