"""A real etcd and kube-apiserver on loopback. No kubelet runs, so tests set pods' status themselves."""

import http.client
import secrets
import shutil
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import orjson
import pytest
import yaml

from streams.kafka.local import find_free_port
from tests.live import wait_until
from tests.streams.executors.harness import Json

MANIFEST_DIRECTORY = Path(__file__).parents[4] / "compose" / "kubernetes"
RBAC_MANIFESTS = ("rbac-observe.yaml", "rbac-gate.yaml", "rbac-bind.yaml")
HOST = "127.0.0.1"
PODS_PATH = "/api/v1/namespaces/default/pods"
CLUSTER_SCOPED_KINDS = {
    "Namespace",
    "Node",
    "ClusterRole",
    "ClusterRoleBinding",
    "PriorityClass",
    "CustomResourceDefinition",
}
CLUSTER_SCOPED_KINDS |= {"DeviceClass", "ResourceSlice"}
DRA_API = "/apis/resource.k8s.io/v1"
FEATURE_GATES = "--feature-gates=DRAExtendedResource=true"


def require_programs(*programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH: see .ci/servers-hosts.sh")


class ControlPlane:
    def __init__(self, directory: Path) -> None:
        require_programs("etcd", "kube-apiserver", "openssl")
        self.directory, self.port, self._token = directory, find_free_port(), secrets.token_hex(16)
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._etcd = f"http://{HOST}:{find_free_port()}"
        self.warnings: list[str] = []

    def start_servers(self) -> None:
        (self.directory / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
        request += f" -addext subjectAltName=IP:{HOST}"
        subprocess.run(["openssl", *request.split()], cwd=self.directory, check=True, capture_output=True)
        peer = f"http://{HOST}:{find_free_port()}"
        self.spawn_process(
            "etcd",
            f"--data-dir=etcd --unsafe-no-fsync --listen-client-urls={self._etcd} --advertise-client-urls={self._etcd} "
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self.start_api_server()

    def start_api_server(self) -> None:
        self.spawn_process(
            "kube-apiserver",
            f"--etcd-servers={self._etcd} --bind-address={HOST} --advertise-address={HOST} --secure-port={self.port} "
            "--tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv "
            f"--authorization-mode=RBAC --service-account-issuer=https://{HOST} --service-account-key-file=key.pem "
            "--service-account-signing-key-file=key.pem --endpoint-reconciler-type=none "
            f"{FEATURE_GATES} "
            "--service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        wait_until(self._is_ready)

    def spawn_process(self, program: str, flags: str) -> None:
        with (self.directory / f"{program}.log").open("ab") as log:
            self._children[program] = subprocess.Popen(
                [program, *flags.split()], cwd=self.directory, stdout=log, stderr=log
            )

    @contextmanager
    def run_scheduler(self) -> Iterator[None]:
        require_programs("kube-scheduler")
        flags = f"--kubeconfig={self.write_kubeconfig(admin=True)} --leader-elect=false --secure-port=0"
        self.spawn_process("kube-scheduler", f"{flags} --bind-address={HOST} {FEATURE_GATES}")
        try:
            yield
        finally:
            self.kill_processes("kube-scheduler")

    def kill_processes(self, *programs: str) -> None:
        for program in programs or list(self._children):
            child = self._children.pop(program)
            child.kill()
            child.wait()

    def send_request(self, method: str, path: str, body: object = None, allowed_status: int = 0) -> Any:
        tls = ssl.create_default_context(cafile=self.directory / "cert.pem")
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with closing(http.client.HTTPSConnection(HOST, self.port, context=tls, timeout=60)) as connection:
            headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
            connection.request(method, path, None if body is None else orjson.dumps(body), headers)
            response = connection.getresponse()
            text = response.read()
        self.warnings += response.headers.get_all("Warning", [])
        if response.status >= 300 and response.status != allowed_status:
            raise http.client.HTTPException(f"{method} {path}: {text.decode()}")
        return orjson.loads(text) if text.startswith(b"{") else text

    def create_object(self, manifest: Json, query: str = "") -> Any:
        version, kind = manifest["apiVersion"], manifest["kind"]
        scope = (
            "" if kind in CLUSTER_SCOPED_KINDS else f"/namespaces/{manifest['metadata'].get('namespace', 'default')}"
        )
        plural = kind.lower() + ("es" if kind.endswith("s") else "s")
        path = f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{plural}?fieldValidation=Strict{query}"
        return self.send_request("POST", path, manifest, allowed_status=409)

    def apply_manifest(self, name: str, query: str = "") -> None:
        for manifest in yaml.safe_load_all((MANIFEST_DIRECTORY / name).read_text()):
            self.create_object(manifest, query)

    def write_kubeconfig(self, *, admin: bool = False) -> Path:
        """Write a kubeconfig for the executor's service account, or an administrator if `admin`; return its path."""
        path = "/api/v1/namespaces/lowtide/serviceaccounts/lowtide-executor/token"
        token = self._token if admin else self.send_request("POST", path, {"spec": {}})["status"]["token"]
        server = {"server": f"https://{HOST}:{self.port}", "certificate-authority": str(self.directory / "cert.pem")}
        config_path = self.directory / ("admin.yaml" if admin else "executor.yaml")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        config_path.write_text(yaml.safe_dump(config))
        return config_path

    def get_pod(self, name: str) -> Any:
        return self.send_request("GET", f"{PODS_PATH}/{name}")

    def get_node_name(self, name: str) -> str | None:
        return self.get_pod(name)["spec"].get("nodeName") or None

    def wait_for_binding(self, name: str) -> str:
        return wait_until(lambda: self.get_node_name(name))

    def set_phase(self, name: str, phase: str) -> None:
        self.send_request("PATCH", f"{PODS_PATH}/{name}/status", {"status": {"phase": phase}})

    def delete_pod(self, name: str) -> None:
        self.send_request("DELETE", f"{PODS_PATH}/{name}?gracePeriodSeconds=0")

    def wait_for_event(self, pod: str, reason: str) -> str:
        path = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={pod},reason={reason}"
        return str(wait_until(lambda: self.send_request("GET", path)["items"])[-1]["message"])

    def delete_objects(self) -> None:
        dra_paths = (f"{DRA_API}/deviceclasses", f"{DRA_API}/resourceslices")
        for path in (PODS_PATH, "/api/v1/nodes", "/api/v1/namespaces/default/events", *dra_paths):
            self.send_request("DELETE", path, {"gracePeriodSeconds": 0})

    def _is_ready(self) -> bool:
        try:
            return all(self.send_request("GET", path) for path in ("/readyz", "/api/v1/namespaces/default"))
        except (OSError, http.client.HTTPException):
            return False
