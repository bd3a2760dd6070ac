import subprocess
from collections.abc import Callable, Iterator

import pytest

from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.kubernetes.control_plane import RBAC_MANIFESTS, ControlPlane

StartExecutor = Callable[..., subprocess.Popen[bytes]]


@pytest.fixture(scope="package")
def shared_control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    control_plane = ControlPlane(tmp_path_factory.mktemp("plane"))
    try:
        control_plane.start_servers()
        yield control_plane
    finally:
        control_plane.kill_processes()


@pytest.fixture
def control_plane(shared_control_plane: ControlPlane) -> ControlPlane:
    """Return an empty cluster with the RBAC rules and priority classes in `compose/kubernetes`."""
    shared_control_plane.delete_objects()
    for name in (*RBAC_MANIFESTS, "priority-classes.yaml"):
        shared_control_plane.apply_manifest(name)
    return shared_control_plane


@pytest.fixture
def start_executor(control_plane: ControlPlane, cli: CliLauncher) -> StartExecutor:
    return lambda *flags: cli.start_command(
        "kubernetes", "--kubeconfig", control_plane.write_kubeconfig(), "--interval", 0.5, *flags
    )
