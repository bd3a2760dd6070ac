"""Sets and restores GPU power limits through NVML.

A GPU's original limit is written to disk before it is changed. It is restored when the attempt ends, by a watchdog
process when the agent exits or is killed, and otherwise at the agent's next start. The watchdog runs as
`python -m streams.executors.host.gpu_power DIRECTORY`.
"""

import atexit
import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import IO

import pynvml
from msgspec import Struct

from policies.errors import LowtideError
from streams.executors.host.attempts import read_json, try_lock, write_json_atomically
from streams.executors.host.gpus import Gpu
from streams.runtime.error_logs import log_failure

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE, LOCK_FILE = "gpu-limits.json", "gpu-limits.lock"
WATCHDOG_TIMEOUT_SECONDS = 60.0


class LimitState(Struct):
    version: int = FORMAT_VERSION
    original_milliwatts: dict[str, int] = {}  # by UUID, for each GPU whose limit may be changed
    requested_watts: dict[str, float] = {}  # by attempt name


class GpuPowerControl:
    """Limits only whole GPUs that one attempt uses, and never raises a limit above the one that it found."""

    def __init__(self, gpus: list[Gpu], directory: Path, is_enabled: bool) -> None:
        """Restore the limits that an earlier agent left in `directory`, even if `is_enabled` is false."""
        self._directory, self._handles = directory, {gpu.uuid: gpu.handle for gpu in gpus}
        self._lock = _acquire_lock(directory) if is_enabled or (directory / STATE_FILE).exists() else None
        self._state = restore_limits(directory)
        self._attempt_gpus: dict[str, tuple[list[str], bool]] = {}  # UUIDs, and whether they are whole GPUs
        self._applied_milliwatts: dict[str, int] = {}
        self._has_failed = False
        self._range = _find_range(gpus, self._state.original_milliwatts) if is_enabled else None
        self._watchdog = _start_watchdog(directory, self._lock) if self._range and self._lock else None
        if self._watchdog:
            atexit.register(self.close)

    @property
    def limit_range(self) -> tuple[float, float] | None:
        """The `gpu_power_limit_range` to offer. None while a limit cannot be set."""
        return None if self._has_failed else self._range

    def recover_attempts(self, attempts: dict[str, tuple[list[str], bool]]) -> None:
        """Apply the stored limits of the running `attempts`, given by name as for `add_attempt`."""
        self._attempt_gpus = {name: usage for name, usage in attempts.items() if usage[0]}
        requested = self._state.requested_watts
        self._state.requested_watts = {name: requested[name] for name in requested.keys() & self._attempt_gpus.keys()}
        self.apply_limits(is_changed=requested != self._state.requested_watts)

    def add_attempt(self, name: str, uuids: list[str], is_whole: bool, watts: float | None) -> None:
        if uuids:
            self._attempt_gpus[name] = uuids, is_whole
            self.set_limit(name, watts)

    def remove_attempt(self, name: str) -> None:
        if self._attempt_gpus.pop(name, None):
            self.apply_limits(is_changed=self._state.requested_watts.pop(name, None) is not None)

    def set_limit(self, name: str, watts: float | None) -> None:
        """Limit each GPU of the attempt `name` to `watts`, or lift its limit. An invalid one is logged and ignored."""
        requested, is_whole = self._state.requested_watts, self._attempt_gpus.get(name, ([], False))[1]
        previous_watts = requested.get(name)
        if watts is None:
            requested.pop(name, None)
        elif self._range and is_whole and self._range[0] <= watts <= self._range[1]:
            requested[name] = watts
        else:
            cause = f"the range is {self._range}" if is_whole else "the attempt has no whole GPU"
            log.warning("Ignored a GPU power limit of %g W for %s: %s.", watts, name, cause)
        self.apply_limits(is_changed=requested.get(name) != previous_watts)

    def apply_limits(self, is_changed: bool = False) -> None:
        """Make each GPU's limit match the requests, and retry earlier failures. `is_changed` forces a save."""
        originals, targets = self._state.original_milliwatts, self._compute_targets()
        if not (targets or originals or is_changed):
            self._has_failed = False
            return
        try:
            found = {uuid: _read_limit(self._handles[uuid]) for uuid in targets.keys() - originals.keys()}
            if found or is_changed:
                saved_state = LimitState(FORMAT_VERSION, originals | found, self._state.requested_watts)
                write_json_atomically(self._directory / STATE_FILE, saved_state)
                originals |= found
            self._has_failed = False
        except (pynvml.NVMLError, OSError) as error:
            log_failure("A GPU's original power limit cannot be recorded, so it is not changed.", error)
            self._has_failed = True
        for uuid in [uuid for uuid in originals if uuid in self._handles]:
            self._apply_limit(uuid, targets.get(uuid))

    def close(self) -> None:
        """Restore every limit, and end the watchdog."""
        atexit.unregister(self.close)
        if self._watchdog:
            restore_limits(self._directory)
            self._watchdog.communicate()
            self._watchdog = None
        if self._lock:
            self._lock.close()

    def _compute_targets(self) -> dict[str, int]:
        if not (self._range and self._state.requested_watts):
            return {}
        user_counts = Counter(uuid for uuids, _ in self._attempt_gpus.values() for uuid in uuids)
        return {
            uuid: round(1000 * max(watts, self._range[0]))
            for name, watts in self._state.requested_watts.items()
            for uuid in self._attempt_gpus[name][0]
            if user_counts[uuid] == 1
        }

    def _apply_limit(self, uuid: str, target_milliwatts: int | None) -> None:
        """Set the limit of the GPU `uuid`, or restore it if `target_milliwatts` is None."""
        originals = self._state.original_milliwatts
        milliwatts = min(target_milliwatts or originals[uuid], originals[uuid])
        try:
            if self._applied_milliwatts.get(uuid) != milliwatts:
                pynvml.nvmlDeviceSetPowerManagementLimit(self._handles[uuid], milliwatts)
                self._applied_milliwatts[uuid] = milliwatts
            if target_milliwatts is None:
                del originals[uuid], self._applied_milliwatts[uuid]
                write_json_atomically(self._directory / STATE_FILE, self._state)
        except (pynvml.NVMLError, OSError) as error:
            log_failure(f"The power limit of {uuid} cannot be set.", error)
            self._has_failed = True


def restore_limits(directory: Path) -> LimitState:
    """Restore the original limits stored in `directory`. Return the state, in which only failures remain."""
    path = directory / STATE_FILE
    try:
        state = read_json(path, LimitState) or LimitState()
    except ValueError:
        raise LowtideError(f"{path} is corrupt: check the limits in `nvidia-smi`, then delete it.") from None
    if state.version != FORMAT_VERSION:
        raise LowtideError(f"{path} has the unsupported format {state.version}: use another --data-dir.")
    for uuid, milliwatts in list(state.original_milliwatts.items()):
        try:
            pynvml.nvmlInit()
            pynvml.nvmlDeviceSetPowerManagementLimit(pynvml.nvmlDeviceGetHandleByUUID(uuid), milliwatts)
            del state.original_milliwatts[uuid]
            write_json_atomically(path, state)
        except (pynvml.NVMLError, OSError) as error:
            log.error("Cannot restore a GPU (%s): run `nvidia-smi -i %s -pl %g`.", error, uuid, milliwatts / 1000)
    return state


def _read_limit(handle: object) -> int:
    return int(pynvml.nvmlDeviceGetPowerManagementLimit(handle))


def _find_range(gpus: list[Gpu], unrestored_milliwatts: dict[str, int]) -> tuple[float, float] | None:
    """Return the watts that all `gpus` accept, up to their current limits, or None if any cannot be limited."""
    if not gpus or any(gpu.is_mig for gpu in gpus):
        log.warning("--gpu-power-control has no effect: the agent offers %s.", "MIG instances" if gpus else "no GPU")
        return None
    low, high = 0.0, math.inf
    for gpu in gpus:
        try:
            min_milliwatts, _ = pynvml.nvmlDeviceGetPowerManagementLimitConstraints(gpu.handle)
            milliwatts = unrestored_milliwatts.get(gpu.uuid) or _read_limit(gpu.handle)
            pynvml.nvmlDeviceSetPowerManagementLimit(gpu.handle, milliwatts)  # NVML has no query for the permission
        except pynvml.NVMLError as error:
            log.warning("--gpu-power-control has no effect: GPU %d: %s. It needs root.", gpu.card_index, error)
            return None
        low, high = max(low, min_milliwatts / 1000), min(high, milliwatts / 1000)
    if not 0 < low < high:
        log.warning("--gpu-power-control has no effect: the GPUs have no range of limits in common.")
        return None
    return low, high


def _acquire_lock(directory: Path) -> IO[bytes]:
    """Wait for the watchdog of the previous agent, which holds the lock until it has restored the limits."""
    deadline = time.monotonic() + WATCHDOG_TIMEOUT_SECONDS
    while (lock := try_lock(directory / LOCK_FILE)) is None:
        if time.monotonic() > deadline:
            raise LowtideError(f"Another process has held {directory / LOCK_FILE} for a minute: check `nvidia-smi`.")
        time.sleep(0.05)
    return lock


def _start_watchdog(directory: Path, lock: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, directory.absolute()],
        env={name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[lock.fileno()],
        start_new_session=True,
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.buffer.read()  # returns when the agent's end of the pipe closes, however the agent exits
    restore_limits(Path(sys.argv[1]))
