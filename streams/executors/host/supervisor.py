"""The supervisor processes, which outlive the agent so that no exit status is lost, and the server that forks them.

The agent runs `python -m streams.executors.host.supervisor SOCKET_DESCRIPTOR` once. For each socket that it sends
there, the server forks a supervisor. A supervisor receives an attempt's directory and lock, supervises the attempt, and
then waits for the next. Each process exits when it is idle and the agent's end of its socket is closed.
"""

import ctypes
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from streams.executors.host.attempts import (
    AttemptDirectory,
    AttemptSpec,
    ExitRecord,
    read_json,
    sync_paths,
    write_json,
    write_json_atomically,
)
from streams.executors.host.supervision import AttemptSupervision

PR_SET_CHILD_SUBREAPER = 36
# If the power fails just after a shorter attempt, before Kafka has its outcome, it fails as if it were running.
DURABLE_EXIT_SECONDS = 1.0
MAX_PATH_BYTES = 8_192
STARTED_MESSAGE, OUTPUT_MESSAGE, EXITED_MESSAGE = b"S", b"O", b"E"


def serve_forks(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    # At host shutdown the command also receives SIGTERM. Its supervisor must survive to record the exit.
    signal.signal(signal.SIGTERM, lambda *_: None)
    while descriptors := socket.recv_fds(connection, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as supervisor_connection:
            if os.fork() == 0:
                try:
                    connection.close()
                    serve_attempts(supervisor_connection)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)


def serve_attempts(connection: socket.socket) -> None:
    if sys.platform == "linux":  # orphaned descendants are then reparented to this process, not to init
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal_descriptor, wakeup_descriptor = os.pipe()
    os.set_blocking(wakeup_descriptor, False)
    signal.set_wakeup_fd(wakeup_descriptor, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, signal.SIGURG):
        signal.signal(signal_number, lambda *_: None)
    while True:
        try:
            path, descriptors, _, _ = socket.recv_fds(connection, MAX_PATH_BYTES, 1)
        except ConnectionError:
            return
        if not descriptors:
            return
        directory, lock = AttemptDirectory(Path(os.fsdecode(path))), descriptors[0]
        os.write(lock, b"%d" % os.getpid())  # before `stop.json` is read, so that a later stop is signalled
        start_time = time.monotonic()
        exit_record = _run_attempt(directory, connection, signal_descriptor)
        write_json_atomically(directory.exit_path, exit_record, is_durable=False)
        os.close(lock)
        _send_message(connection, EXITED_MESSAGE)
        if time.monotonic() - start_time >= DURABLE_EXIT_SECONDS:
            sync_paths(directory.exit_path, directory.path)


def _run_attempt(directory: AttemptDirectory, connection: socket.socket, signal_descriptor: int) -> ExitRecord:
    spec = read_json(directory.spec_path, AttemptSpec)
    assert spec is not None
    assert spec.process is not None
    if directory.stop_path.exists():
        return ExitRecord("stopped", time.time())
    write_json(directory.started_path, time.time())
    sync_paths(directory.spec_path, directory.path)  # after a power failure, `started` prevents a second start
    _send_message(connection, STARTED_MESSAGE)

    def announce_output() -> None:
        _send_message(connection, OUTPUT_MESSAGE, socket.MSG_DONTWAIT)  # a full buffer already has such a message

    return AttemptSupervision(directory, spec.process, signal_descriptor, announce_output).run_command()


def _send_message(connection: socket.socket, message: bytes, flags: int = 0) -> None:
    with suppress(OSError):  # the agent has exited, and the next one reads the attempt's directory
        connection.send(message, flags)


if __name__ == "__main__":
    serve_forks(socket.socket(fileno=int(sys.argv[1])))
