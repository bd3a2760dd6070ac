"""The agent's connections to its supervisor processes."""

import os
import selectors
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from streams.executors.host import supervisor
from streams.executors.host.attempts import AttemptDirectory, try_lock
from streams.executors.host.supervisor import EXITED_MESSAGE

MAX_IDLE_SUPERVISORS = 64


class SupervisorPool:
    """Passes each attempt to an idle supervisor, or to a newly forked one. Their errors go to `error_log_path`."""

    def __init__(self, error_log_path: Path) -> None:
        self._error_log_path = error_log_path
        self._selector = selectors.DefaultSelector()  # has each busy supervisor's socket, with its attempt's name
        self._idle_connections: list[socket.socket] = []  # longest idle first
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fileno(self) -> int:
        """Return a descriptor that is readable when `read_messages` has a message."""
        return self._selector.fileno()

    def close(self) -> None:
        """Disconnect. Each supervisor exits once its attempt has ended."""
        for key in list(self._selector.get_map().values()):
            self._idle_connections.append(key.data[1])
        while self._idle_connections:
            self._idle_connections.pop().close()
        self._selector.close()
        self._stop_fork_server()

    def start_fork_server(self) -> socket.socket:
        """Start the fork server unless it is running, and return its socket. Raises OSError."""
        if self._fork_server and self._fork_server[0].poll() is None:
            return self._fork_server[1]
        self._stop_fork_server()
        connection, server_connection = socket.socketpair()
        with server_connection, self._error_log_path.open("ab") as error_log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", supervisor.__name__, str(server_connection.fileno())],
                env={name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=error_log,
                pass_fds=[server_connection.fileno()],
                start_new_session=True,
            )
        self._fork_server = process, connection
        return connection

    def launch_attempt(self, directory: AttemptDirectory) -> None:
        """Lock `directory` and pass it to a supervisor. The lock stays held in transit. Raises OSError."""
        lock = try_lock(directory.lock_path)
        assert lock is not None
        with lock:
            while True:
                is_reused = bool(self._idle_connections)
                connection = self._idle_connections.pop(0) if is_reused else self._fork_supervisor()
                try:
                    socket.send_fds(connection, [os.fsencode(directory.path)], [lock.fileno()])
                    break
                except OSError:
                    connection.close()
                    if not is_reused:  # an idle supervisor may have been killed
                        raise
        self._selector.register(connection, selectors.EVENT_READ, (directory.path.name, connection))

    def read_messages(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the new one-byte messages of attempts. A supervisor's death counts as EXITED_MESSAGE."""
        for key, _ in self._selector.select(0):
            name, connection = key.data
            messages = b""
            with suppress(ConnectionError):
                messages = connection.recv(4096)
            if not messages or messages.endswith(EXITED_MESSAGE):
                self._selector.unregister(connection)
                if messages and len(self._idle_connections) < MAX_IDLE_SUPERVISORS:
                    self._idle_connections.append(connection)
                else:
                    connection.close()
            yield name, messages or EXITED_MESSAGE

    def _fork_supervisor(self) -> socket.socket:
        connection, supervisor_connection = socket.socketpair()
        with supervisor_connection:
            socket.send_fds(self.start_fork_server(), [b"F"], [supervisor_connection.fileno()])
        return connection

    def _stop_fork_server(self) -> None:
        if self._fork_server:
            (process, connection), self._fork_server = self._fork_server, None
            connection.close()
            process.wait()
