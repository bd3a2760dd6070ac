"""`torch.distributed` across two agents, each in a network namespace of its own."""

import ctypes
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from streams.settings.kafka import KafkaSettings
from tests.live import LOWTIDE, wait_until
from tests.streams.executors.harness import CliLauncher, TopicClient

CLONE_NEWNET = 0x40000000
PROGRAM = """
import os, torch, torch.distributed as distributed
distributed.init_process_group("gloo")
total = torch.tensor([10.0 ** distributed.get_rank()])
distributed.all_reduce(total)
with open(f"rank-{distributed.get_rank()}", "w") as file:
    print(os.environ["MASTER_ADDR"], distributed.get_world_size(), int(total), file=file)
distributed.destroy_process_group()
"""


@contextmanager
def open_namespace() -> Iterator[int]:
    """Yield the id of a process in a new network namespace, which is removed with its last process."""
    script = "ip link set lo up && echo && exec cat"
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs root, with the right to create network namespaces")
        yield holder.pid


def run_in_namespace(pid: int, script: str) -> None:
    subprocess.run(["nsenter", "--target", str(pid), "--net", "sh", "-ec", script], check=True)


def is_interface_up(pid: int, name: str) -> bool:
    """Return whether the link is operational, which the kernel reports up to a second after it is enabled."""
    return b"state UP" in subprocess.check_output(
        ["nsenter", "--target", str(pid), "--net", "ip", "link", "show", name]
    )


def copy_socket(source: socket.socket, destination: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


@contextmanager
def forward_broker(pid: int, broker: str) -> Iterator[None]:
    """Make the loopback address `broker` of this namespace reachable, at that address, in the namespace of `pid`."""
    address = broker.rpartition(":")[0], int(broker.rpartition(":")[2])

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(address) as upstream:
                threading.Thread(target=copy_socket, args=(self.request, upstream), daemon=True).start()
                copy_socket(upstream, self.request)

    def bind_server() -> socketserver.ThreadingTCPServer:
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0  # only for this thread
        return socketserver.ThreadingTCPServer(address, Handler)

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(bind_server).result()
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter"))),
    reason="needs root, iproute2 and util-linux",
)
def test_torch_distributed_needs_no_wrapper(
    topic_client: TopicClient, cli: CliLauncher, kafka: KafkaSettings, tmp_path: Path
) -> None:
    with ExitStack() as stack:
        pids = {node: stack.enter_context(open_namespace()) for node in ("h1", "h2")}
        run_in_namespace(pids["h1"], f"ip link add h1 type veth peer name h2 netns {pids['h2']}")
        for number, (node, pid) in enumerate(pids.items(), 1):
            run_in_namespace(pid, f"ip address add 192.0.2.{number}/24 dev {node}; ip link set {node} up")
        for node, pid in pids.items():
            wait_until(partial(is_interface_up, pid, node))
            stack.enter_context(forward_broker(pid, kafka.servers[0]))
            flags = "--node", node, "--cpu", "1", "--interval", "1"
            command = ["nsenter", "--target", str(pid), "--net", *LOWTIDE, "agent", *flags]
            stack.callback(stack.enter_context(subprocess.Popen(command, env=cli.env, cwd=tmp_path)).kill)
        for node in pids:
            topic_client.wait_for_heartbeat(node)
        # The time limit ends the processes if the test fails.
        topic_client.send_place(
            "gang", "h2", "h1", payload={"command": [sys.executable, "-c", PROGRAM]}, time_limit=300
        )
        for replica in (0, 1):
            topic_client.wait_for_record("job.finished", job="gang", replica=replica)
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["192.0.2.2 2 11\n"] * 2
