import json

import pytest

from streams.kafka.local import find_free_port
from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.kubernetes import factories
from tests.streams.executors.kubernetes.control_plane import ControlPlane

pytestmark = pytest.mark.slow


def test_every_pod_that_can_run_is_released_while_kafka_is_down(control_plane: ControlPlane, cli: CliLauncher) -> None:
    cli.env["LOWTIDE_KAFKA_BROKER"] = f"127.0.0.1:{find_free_port()}"
    control_plane.create_object(factories.build_node("de", labels={factories.REGION_LABEL: "DE"}))
    control_plane.create_object(factories.build_node("fr", labels={factories.REGION_LABEL: "FR"}))
    gang = {"group": "g", "group-size": "2"}
    for pod in (
        factories.build_pod(
            "gated", **factories.GATED_SPEC | {"schedulingGates": [{"name": "lowtide/hold"}, {"name": "theirs/gate"}]}
        ),
        factories.build_pod("confined", annotations={"regions": "FR"}, **factories.GATED_SPEC),
        factories.build_pod("french", "3", {"regions": "FR"}, priorityClassName="lowtide-gold"),
        factories.build_pod("gang-0", "2", gang),
        factories.build_pod("gang-1", "2", gang),
        factories.build_pod("huge", "5"),
        factories.build_pod("half", "0", {"group": "h", "group-size": "2"}),
        factories.build_pod("shy", "0", affinity=factories.build_anti_affinity("x")),
    ):
        control_plane.create_object(pod)
    release = ("kubernetes", "release", "--kubeconfig", control_plane.write_kubeconfig())
    assert "5 pods would be released, 3 still held." in cli.run_command(*release, "--dry-run").stdout
    assert control_plane.get_node_name("french") is None

    result = cli.run_command(*release, "--json")
    blocked = {entry["pod"] for entry in json.loads(result.stdout) if not entry["released"]}
    assert (result.returncode, blocked) == (1, {"default/huge", "default/half", "default/shy"})
    assert [control_plane.get_node_name(name) for name in ("french", "gang-0", "gang-1", "huge")] == [
        "fr",
        "de",
        "de",
        None,
    ]
    assert control_plane.get_pod("gated")["spec"]["schedulingGates"] == [{"name": "theirs/gate"}]
    assert control_plane.get_pod("confined")["spec"]["nodeSelector"] == {factories.REGION_LABEL: "FR"}


def test_missing_permission_or_invalid_kubeconfig_prints_no_traceback(
    control_plane: ControlPlane, cli: CliLauncher
) -> None:
    control_plane.send_request("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/lowtide-observe")
    forbidden_error = cli.run_command("kubernetes", "--kubeconfig", control_plane.write_kubeconfig()).stderr
    assert "Apply Lowtide's RBAC rules" in forbidden_error
    (invalid_config := cli.directory / "broken.yaml").write_text("users: [{token: secret")
    parse_error = cli.run_command("kubernetes", "release", "--kubeconfig", invalid_config).stderr
    assert "is not a kubeconfig" in parse_error
    assert "secret" not in parse_error
    assert "Traceback" not in forbidden_error + parse_error
