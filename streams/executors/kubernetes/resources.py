"""Resource quantities as Kubernetes counts them: CPU in millicores, all others in whole units, rounded up."""

import math
from collections import Counter
from functools import lru_cache

from policies.contract.values import convert_to_millis, parse_cores
from streams.executors.kubernetes.objects import ContainerStatus, PodObject, PodStatus, Quantities, ResourceRequirements

GPU_RESOURCE = "nvidia.com/gpu"
ResourceList = Counter[str]  # by resource, `+` adds, `|` takes the maximum and `-` saturates at zero


def parse_quantities(quantities: Quantities) -> ResourceList:
    return Counter({name: parse_resource_quantity(text, name == "cpu") for name, text in quantities.items()})


def compute_pod_requests(pod: PodObject) -> ResourceList:
    """Return the effective resource requests of `pod`, as the kubelet and kube-scheduler compute them.

    Pods may share the result, so it must not be modified.
    """
    spec, status = pod.spec, pod.status
    if not (spec.init_containers or spec.overhead or spec.resources.requests or status.container_statuses):
        return _sum_container_requests(tuple(tuple(entry.resources.requests.items()) for entry in spec.containers))
    is_infeasible = status.is_resize_infeasible
    statuses = {entry.name: entry for entry in status.init_container_statuses + status.container_statuses}
    sidecars, init_peak = ResourceList(), ResourceList()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _get_requests(container.resources, statuses.get(container.name), is_infeasible)
        else:
            init_peak |= sidecars + parse_quantities(container.resources.requests)
    requests = (_get_requests(entry.resources, statuses.get(entry.name), is_infeasible) for entry in spec.containers)
    total = sum(requests, sidecars) | init_peak
    if spec.resources.requests:
        pod_requests = _get_requests(spec.resources, status, is_infeasible)
        for name in spec.resources.requests:
            total[name] = pod_requests[name]
    return total + parse_quantities(spec.overhead) + Counter(pods=1)


@lru_cache(4096)
def _sum_container_requests(requests: tuple[tuple[tuple[str, str], ...], ...]) -> ResourceList:
    return sum((parse_quantities(dict(items)) for items in requests), ResourceList()) + Counter(pods=1)


def _get_requests(
    resources: ResourceRequirements, status: ContainerStatus | PodStatus | None, is_infeasible: bool
) -> ResourceList:
    """Return the maximum of `resources.requests` and the grant in `status`, or only the grant if `is_infeasible`."""
    requested = parse_quantities(resources.requests)
    if status is None:
        return requested
    granted = parse_quantities(status.resources.requests) | parse_quantities(status.allocated_resources)
    return Counter({**requested, **granted}) if is_infeasible else requested | granted


@lru_cache(4096)
def parse_resource_quantity(text: str, in_millis: bool = False) -> int:
    try:
        number = parse_cores(text.removeprefix("+"))  # parses any Kubernetes quantity
        return convert_to_millis(number) if in_millis else math.ceil(number)
    except ValueError:  # the API server accepts quantities beyond any node's capacity
        return 2**63
