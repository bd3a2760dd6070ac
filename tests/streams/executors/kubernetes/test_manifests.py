import pytest
import yaml

from tests.streams.executors.kubernetes.control_plane import MANIFEST_DIRECTORY, ControlPlane

pytestmark = pytest.mark.slow


def test_api_server_accepts_every_manifest_under_the_restricted_pod_standard(control_plane: ControlPlane) -> None:
    listed = yaml.safe_load((MANIFEST_DIRECTORY / "kustomization.yaml").read_text())["resources"]
    assert {file.name for file in MANIFEST_DIRECTORY.iterdir()} == {*listed, "kustomization.yaml", "example-job.yaml"}
    control_plane.warnings.clear()
    for name in (*listed, "example-job.yaml"):
        control_plane.apply_manifest(name, "&dryRun=All")
    assert control_plane.warnings == []


@pytest.mark.parametrize(
    ("verb", "resource"),
    [("get", "secrets"), ("create", "pods"), ("delete", "pods"), ("create", "pods/exec"), ("patch", "nodes")],
)
def test_rbac_denies_unneeded_permissions(control_plane: ControlPlane, verb: str, resource: str) -> None:
    attributes = dict(zip(("resource", "subresource"), resource.split("/"), strict=False), verb=verb)
    spec = {"user": "system:serviceaccount:lowtide:lowtide-executor", "resourceAttributes": attributes}
    review = control_plane.send_request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    assert review["status"]["allowed"] is False
