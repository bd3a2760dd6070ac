"""Runs Apache Kafka in child processes that listen on loopback only."""

import base64
import fcntl
import json
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from policies.errors import LowtideError
from streams.kafka.jars import build_java_command

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 20
JAVA_OPTIONS = ("-Xms64m", "-Xmx768m", "-Xmn48m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
LOG_OPTIONS = (
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)
# A single broker has no replica to recover from after a power failure, so it calls fsync before each acknowledgement.
FSYNC_PROPERTIES = {"log.flush.interval.messages": "1"}
PORT_IN_USE_HINT = "choose another port for Kafka, or join the one there with --broker"
STARTED_LOG_MESSAGE = b"Kafka Server started"
# Terminates the broker when stdin closes, which happens whenever the parent process exits, even on SIGKILL.
WATCHDOG_SCRIPT = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 15)"


def find_free_port() -> int:
    """Return a port in TIME_WAIT. For a minute the kernel assigns it to nobody else, but SO_REUSEADDR can bind it."""
    with socket.create_server((HOST, 0)) as server_socket:
        port: int = server_socket.getsockname()[1]
        with socket.create_connection((HOST, port)):
            server_socket.accept()[0].close()  # the side that closes first enters TIME_WAIT
        return port


def require_free_port(port: int, hint: str, host: str = HOST) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0].lower()
        raise LowtideError(f"Cannot listen on port {port} of {host} ({cause}): {hint}.") from None


class BrokerProcess:
    """One KRaft node that is both broker and controller. It can be restarted after `stop` or `kill`."""

    def __init__(self, directory: Path, port: int, properties: Mapping[str, str]) -> None:
        self.directory, self.port, self.properties = directory, port, dict(properties)
        self.log_file = directory / "kafka.log"
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        self.spawn_process()
        self.wait_until_ready()

    def format_storage(self, cluster_id: str, arguments: Sequence[str]) -> None:
        if (self.directory / "log" / "meta.properties").exists():
            return
        require_free_port(self.port, PORT_IN_USE_HINT)
        tool_arguments = [
            "kafka.tools.StorageTool",
            "format",
            f"--cluster-id={cluster_id}",
            "-c",
            self._write_properties(),
        ]
        with self.log_file.open("wb") as log:
            if subprocess.run(
                [*build_java_command(), *JAVA_OPTIONS, *tool_arguments, *arguments], stdout=log, stderr=log
            ).returncode:
                raise LowtideError(f"Kafka could not prepare its data directory: see {self.log_file}.")

    def spawn_process(self) -> None:
        # The broker inherits this lock, so a new start waits for an orphan that is still shutting down.
        with (
            _acquire_file_lock(self.directory / "running.lock", STOP_TIMEOUT_SECONDS) as lock,
            self.log_file.open("wb") as log,
        ):
            require_free_port(self.port, PORT_IN_USE_HINT)
            command = [*build_java_command(), *JAVA_OPTIONS, *LOG_OPTIONS, "kafka.Kafka", self._write_properties()]
            # A new session isolates the broker from Ctrl-C, so that it is stopped after its clients.
            java = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        watchdog = subprocess.Popen(
            [sys.executable, "-ISc", WATCHDOG_SCRIPT, str(java.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._children = [java, watchdog]

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while STARTED_LOG_MESSAGE not in self.log_file.read_bytes():
            if not self.is_running or time.monotonic() > deadline:
                raise LowtideError(f"The local Kafka did not start: see {self.log_file}.")
            time.sleep(0.05)

    @property
    def is_running(self) -> bool:
        return bool(self._children) and self._children[0].poll() is None

    def stop(self) -> None:
        if self.is_running:
            self._children[0].terminate()
            with suppress(subprocess.TimeoutExpired):
                self._children[0].wait(STOP_TIMEOUT_SECONDS)
        self.kill()

    def kill(self) -> None:
        while self._children:
            with self._children.pop() as child:
                child.kill()

    def _write_properties(self) -> str:
        file = self.directory / "server.properties"
        properties = self.properties | {"log.dirs": str((self.directory / "log").resolve())}
        file.write_text("".join(f"{key}={_escape_property_value(value)}\n" for key, value in properties.items()))
        return str(file)


class LocalKafka:
    """A local Kafka cluster that stores its data in `directory`.

    `properties` override the defaults, with `{port}` and `{controller_port}` substituted for each broker.
    `format_arguments`, such as `--add-scram`, are passed to Kafka's storage tool.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        *,
        broker_count: int = 1,
        properties: Mapping[str, str] | None = None,
        format_arguments: Sequence[str] = (),
    ) -> None:
        self.directory, self._format_arguments = directory, format_arguments
        self._lock: IO[str] | None = None
        controller_ports = [find_free_port() for _ in range(broker_count)]
        self.brokers: list[BrokerProcess] = []
        for index, controller_port in enumerate(controller_ports):
            broker_port = port + index if port else find_free_port()
            broker_properties = {
                key: value.replace("{port}", str(broker_port)).replace("{controller_port}", str(controller_port))
                for key, value in (_build_broker_properties(index, controller_ports) | dict(properties or {})).items()
            }
            self.brokers.append(BrokerProcess(directory / f"broker-{index + 1}", broker_port, broker_properties))

    @property
    def address(self) -> str:
        return ",".join(f"{HOST}:{broker.port}" for broker in self.brokers)

    def __enter__(self) -> Self:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = _acquire_file_lock(self.directory / "owner.lock", 0)
        cluster_id = base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        try:
            for broker in self.brokers:
                broker.directory.mkdir(exist_ok=True)
                broker.format_storage(cluster_id, self._format_arguments)
                broker.spawn_process()
            for broker in self.brokers:
                broker.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for broker in self.brokers:
            # In a multi-broker cluster, the last broker's controlled shutdown would wait for a successor until the
            # timeout.
            broker.stop() if len(self.brokers) == 1 else broker.kill()
        if self._lock:
            self._lock.close()


def _build_broker_properties(index: int, controller_ports: list[int]) -> dict[str, str]:
    replication_factor = min(3, len(controller_ports))
    properties = {
        "process.roles": "broker,controller",
        "node.id": index + 1,
        "controller.quorum.voters": ",".join(
            f"{node_id}@{HOST}:{port}" for node_id, port in enumerate(controller_ports, 1)
        ),
        "listeners": f"PLAINTEXT://{HOST}:{{port}},CONTROLLER://{HOST}:{{controller_port}}",
        "controller.listener.names": "CONTROLLER",
        "default.replication.factor": replication_factor,
        "offsets.topic.replication.factor": replication_factor,
        "offsets.topic.num.partitions": 2,
        "transaction.state.log.replication.factor": replication_factor,
        "transaction.state.log.min.isr": max(1, replication_factor - 1),
        "transaction.state.log.num.partitions": 2,
        "group.initial.rebalance.delay.ms": 0,
        "log.cleaner.dedupe.buffer.size": 16 * 2**20,
        "log.index.size.max.bytes": 2**20,
        "num.network.threads": 2,
        "num.io.threads": 4,
    }
    return {key: str(value) for key, value in properties.items()}


def _escape_property_value(value: str) -> str:
    """Escape `value` for a Java properties file, which is ASCII with the same backslash escapes as JSON."""
    return json.dumps(value)[1:-1]


def _acquire_file_lock(file: Path, timeout_seconds: float) -> IO[str]:
    handle, deadline = file.open("w"), time.monotonic() + timeout_seconds
    while True:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                handle.close()
                raise LowtideError(
                    f"Another Kafka is using {file.parent}: join it with --broker, or choose another --data-dir."
                ) from None
            time.sleep(0.1)
        else:
            return handle
