"""Factories for Kubernetes manifests."""

from typing import Any

from policies.contract.values import format_time
from tests.streams.executors.harness import Json

REGION_LABEL = "topology.kubernetes.io/region"
GATED_SPEC = {"schedulerName": "default-scheduler", "schedulingGates": [{"name": "lowtide/hold"}]}
UNMANAGED_SPEC = {"schedulerName": "default-scheduler"}
WHOLE_GPU_SELECTOR = "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"


def build_node(
    name: str, cpu: str = "4", labels: Json | None = None, extra_resources: Json | None = None, **spec: Any
) -> Json:
    capacity = {"cpu": cpu, "memory": "16Gi", "pods": "110"} | (extra_resources or {})
    status = {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}


def build_container(name: str, cpu: str, limits: Json | None = None, **fields: Any) -> Json:
    return {"name": name, "image": "none", "resources": {"requests": {"cpu": cpu}, "limits": limits or {}}} | fields


def build_pod(
    name: str, cpu: str = "1", annotations: Json | None = None, labels: Json | None = None, **spec: Any
) -> Json:
    annotations = {f"lowtide/{key}": text for key, text in (annotations or {}).items()}
    metadata = {"name": name, "namespace": "default", "annotations": annotations, "labels": labels or {}}
    spec = {"schedulerName": "lowtide", "containers": [build_container("main", cpu)]} | spec
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def build_ended_status(phase: str, start_time: float, end_time: float) -> Json:
    terminated = {"exitCode": 0, "startedAt": format_time(start_time), "finishedAt": format_time(end_time)}
    return {"phase": phase, "containerStatuses": [{"name": "main", "state": {"terminated": terminated}}]}


def build_dra_object(kind: str, name: str, **spec: Any) -> Json:
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def build_device_class(expression: str = WHOLE_GPU_SELECTOR) -> Json:
    selectors = [{"cel": {"expression": expression}}]
    return build_dra_object("DeviceClass", "gpu.nvidia.com", extendedResourceName="nvidia.com/gpu", selectors=selectors)


def build_resource_slice(node_name: str, gpu_count: int, generation: int = 1) -> Json:
    """Return a ResourceSlice in NVIDIA's format, with `gpu_count` GPUs of 24 GiB and one MIG instance of 5 GiB."""
    devices = [
        {
            "name": f"{kind}-{index}",
            "attributes": {"type": {"string": kind}, "productName": {"string": "NVIDIA L4"}},
            "capacity": {"memory": {"value": memory}},
        }
        for kind, count, memory in (("gpu", gpu_count, "24Gi"), ("mig", 1, "5Gi"))
        for index in range(count)
    ]
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": node_name, "pool": pool, "devices": devices}
    return build_dra_object("ResourceSlice", f"{node_name}-{generation}", **spec)


def build_anti_affinity(app: str) -> Json:
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "kubernetes.io/hostname"}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
