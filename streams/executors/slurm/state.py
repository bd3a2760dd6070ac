"""What the bridge stores on disk: the begin times that it owns, and how far it has reported each job."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct

from policies.errors import LowtideError
from streams.executors.host.attempts import write_json_atomically
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.opt_in import has_user_begin_time

FORMAT_VERSION = 1
MAX_OWNED_TIMES = 8  # a controller that crashes can lose its latest updates, and restore an earlier value
RELEASE_TOLERANCE_SECONDS = 300  # Slurm replaces a begin time in the past by the time at which it gets the update


class TrackedJob(Struct, omit_defaults=True, gc=False):
    submit_time: int  # the first one: a requeue resets Slurm's
    begin_time: int = 0  # at the latest poll
    owned_times: tuple[int, ...] = ()  # the first begin time, and those that Lowtide has set or is about to set
    is_released: bool = False  # whether the last of `owned_times` stood for "now"
    is_overridden: bool = False  # someone else has set the begin time, so Lowtide leaves it
    array_wait: int = 0  # seconds that its array's limit on running tasks can add to its wait
    queue_wait: float | None = None  # the learned wait at the time of its first plan
    attempt: int = 0  # the latest one that was reported as started
    is_running: bool = False
    is_ended: bool = False
    last_seen_time: int = 0

    @classmethod
    def create_for(cls, job: SlurmJob) -> "TrackedJob":
        is_movable = job.phase == "pending" and not (job.restart_count or has_user_begin_time(job))
        return cls(job.submit_time, job.begin_time, (job.begin_time,) * is_movable, is_overridden=not is_movable)

    def observe_begin_time(self, now: float, begin_time: int) -> None:
        """Set `is_overridden` if `begin_time` is neither Lowtide's nor a change that Slurm makes by itself."""
        previous_time, self.begin_time = self.begin_time, begin_time
        if self.is_overridden or begin_time == previous_time or begin_time in self.owned_times:
            return
        # Slurm clears a past begin time while a job is blocked, and sets the current time when it is unblocked.
        is_automatic = begin_time <= now and 0 in (previous_time, begin_time)
        release_time = self.owned_times[-1] if self.is_released else 0
        self.is_overridden = not (
            is_automatic or release_time <= begin_time <= min(now, release_time + RELEASE_TOLERANCE_SECONDS)
        )

    def record_intent(self, begin_time: int, is_release: bool) -> None:
        first_time, *later_times = self.owned_times
        if later_times[-1:] != [begin_time]:
            # After many failed updates, the job still has an earlier value, which `release` must recognize.
            split_index = 2 - MAX_OWNED_TIMES
            current_times = [self.begin_time] if self.begin_time in later_times[:split_index] else []
            self.owned_times = (first_time, *current_times, *later_times[split_index:], begin_time)
        self.is_released = is_release


class BridgeState(Struct, omit_defaults=True):
    version: int
    poll_time: float = 0.0  # every job that ended before this time has been reported or is in `jobs`
    catch_up_time: float = 0.0  # replaces `poll_time` while the accounting records since this time are unread
    jobs: dict[str, TrackedJob] = {}
    nodes: set[str] = set()
    observed_jobs: dict[str, SlurmJob] = {}  # in observe mode, the real records of the jobs that it would defer
    observed_begin_times: dict[str, int] = {}


def get_state_directory(directory: Path | None, cluster: str) -> Path:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return directory or state_home / "lowtide" / f"slurm-{quote(cluster, safe='')}"


def get_state_path(directory: Path, mode: str) -> Path:
    return directory / f"{mode}.json"


def load_state(path: Path) -> BridgeState:
    try:
        state = msgspec.json.decode(path.read_bytes(), type=BridgeState)
    except FileNotFoundError:
        return BridgeState(FORMAT_VERSION)
    except msgspec.DecodeError as error:
        raise LowtideError(f"{path} is damaged ({error}). Without it, jobs keep their begin times.") from None
    if state.version > FORMAT_VERSION:
        raise LowtideError(f"{path} has format {state.version}, which needs a newer Lowtide.")
    return state


def save_state(path: Path, state: BridgeState) -> None:
    write_json_atomically(path, state)


@contextmanager
def lock_state(path: Path) -> Iterator[None]:
    """Hold a lock for the state file `path`, since two bridges would take each other's updates for a user's."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with path.with_suffix(".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LowtideError(f"Another `lowtide slurm` already uses {path}.") from None
        yield
