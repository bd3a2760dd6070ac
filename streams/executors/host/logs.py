"""Size limits on job logs: for each attempt by rotation, and for the host by deleting the oldest."""

import contextlib
import os
from pathlib import Path

READ_BYTES = 2**16
NOTICE_PREFIX = b"lowtide: "  # of the lines that the supervisor writes before the command starts


def get_rotated_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def get_dropped_marker(path: Path) -> Path:
    """Return the file whose existence shows that output has been removed from the log `path` or its rotated file."""
    return path.with_name(f"{path.name.partition('.')[0]}.dropped")


class RotatingLog:
    """`path` and its rotated file keep the newest output, at most `max_bytes`."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_file_bytes, self._file_bytes = path, max_bytes // 2, 0

    def append_data(self, data: bytes) -> None:
        for start in range(0, len(data), self._max_file_bytes):
            chunk = data[start : start + self._max_file_bytes]
            # On a full disk the chunk is dropped: the job must neither block nor get SIGPIPE.
            with contextlib.suppress(OSError):
                self._file_bytes += len(chunk)
                if self._file_bytes > self._max_file_bytes:
                    if get_rotated_path(self._path).exists():
                        get_dropped_marker(self._path).touch()
                    with contextlib.suppress(FileNotFoundError):
                        self._path.replace(get_rotated_path(self._path))
                    self._file_bytes = len(chunk)
                with self._path.open("ab") as file:
                    file.write(chunk)


class LogQuota:
    """Limits the total size of the attempts' logs under `root` to `max_bytes`."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = root, max_bytes
        self._ended_sizes: dict[str, int] = {}  # by directory name, oldest first
        self._running_sizes: dict[str, int] = {}
        self._total_bytes = 0

    def measure_attempt(self, name: str, has_ended: bool) -> None:
        self.discard_attempt(name)
        if size := sum(self._get_file_sizes(name).values()):
            (self._ended_sizes if has_ended else self._running_sizes)[name] = size
            self._total_bytes += size

    def discard_attempt(self, name: str) -> None:
        self._total_bytes -= self._ended_sizes.pop(name, 0) + self._running_sizes.pop(name, 0)

    def enforce_limit(self) -> None:
        """Delete ended attempts' logs, oldest first, then truncate running attempts' logs until under the limit."""
        while self._ended_sizes and self._total_bytes > self._max_bytes:
            name = next(iter(self._ended_sizes))
            self.discard_attempt(name)
            for path in self._get_file_sizes(name):
                path.unlink(missing_ok=True)
                get_dropped_marker(path).touch()
        if self._total_bytes <= self._max_bytes:
            return
        sizes = {path: size for name in self._running_sizes for path, size in self._get_file_sizes(name).items()}
        for path in sorted(sizes, key=lambda path: (path.suffix != ".1", -sizes[path])):
            if self._total_bytes > self._max_bytes:
                with contextlib.suppress(FileNotFoundError):
                    os.truncate(path, 0)
                    get_dropped_marker(path).touch()
                self.measure_attempt(path.parent.name, has_ended=False)

    def _get_file_sizes(self, name: str) -> dict[Path, int]:
        try:
            with os.scandir(self._root / name) as entries:
                paths = [Path(entry) for entry in entries if entry.name.startswith(("stdout.log", "stderr.log"))]
        except FileNotFoundError:
            return {}
        sizes = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        return sizes
