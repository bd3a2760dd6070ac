"""The decoded fields of `resource.k8s.io/v1` objects, and the evaluation of DeviceClass selectors."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cel

from streams.executors.kubernetes.objects import KubernetesStruct, NodeSelector, ObjectMetadata, Taint
from streams.executors.kubernetes.resources import parse_resource_quantity

log = logging.getLogger(__name__)

# The part of Kubernetes' CEL library that selectors commonly use. A quantity is represented by its number.
CEL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": parse_resource_quantity,
    "compareTo": lambda left, right: (left > right) - (left < right),
    "isGreaterThan": lambda left, right: left > right,
    "isLessThan": lambda left, right: left < right,
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
}


class CelSelector(KubernetesStruct, frozen=True):
    expression: str = "true"


class DeviceSelector(KubernetesStruct, frozen=True):
    cel: CelSelector = CelSelector()


class DeviceClassSpec(KubernetesStruct, frozen=True):
    selectors: tuple[DeviceSelector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(KubernetesStruct, frozen=True):
    metadata: ObjectMetadata
    spec: DeviceClassSpec = DeviceClassSpec()


class DeviceCapacity(KubernetesStruct, frozen=True):
    value: str = "0"


class NodeSelection(KubernetesStruct, frozen=True):
    """The nodes that can use a slice's devices, or one device."""

    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False


class DraDevice(NodeSelection, frozen=True):
    name: str = ""
    attributes: dict[str, dict[str, Any]] = {}  # each value has one key: int, bool, string or version
    capacity: dict[str, DeviceCapacity] = {}
    taints: tuple[Taint, ...] = ()


class DevicePool(KubernetesStruct, frozen=True):
    name: str = ""
    generation: int = 0


class ResourceSliceSpec(NodeSelection, frozen=True):
    driver: str = ""
    pool: DevicePool = DevicePool()
    devices: tuple[DraDevice, ...] | None = None

    @property
    def pool_id(self) -> tuple[str, str]:
        return self.driver, self.pool.name


class ResourceSlice(KubernetesStruct, frozen=True):
    metadata: ObjectMetadata
    spec: ResourceSliceSpec


class AllocationResult(KubernetesStruct, frozen=True):
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None


class AllocatedDevices(KubernetesStruct, frozen=True):
    results: tuple[AllocationResult, ...] = ()


class ClaimAllocation(KubernetesStruct, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()


class ResourceClaimStatus(KubernetesStruct, frozen=True):
    allocation: ClaimAllocation = ClaimAllocation()


class ResourceClaim(KubernetesStruct, frozen=True):
    metadata: ObjectMetadata
    status: ResourceClaimStatus = ResourceClaimStatus()


def build_cel_context(driver: str, device: DraDevice) -> Any:
    """Return the CEL context for `device`. An attribute or capacity name without a domain has the domain `driver`."""

    def group_by_domain(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        grouped = defaultdict[str, dict[str, Any]](dict, {driver: {}})
        for qualified_name, value in values.items():
            domain, _, name = qualified_name.rpartition("/")
            grouped[domain or driver][name] = value
        return dict(grouped)

    attributes = {name: next(iter(value.values()), None) for name, value in device.attributes.items()}
    capacity = {name: parse_resource_quantity(entry.value) for name, entry in device.capacity.items()}
    variable = {"driver": driver, "attributes": group_by_domain(attributes), "capacity": group_by_domain(capacity)}
    return cel.Context({"device": variable}, CEL_FUNCTIONS)


def matches_class(device_class: DeviceClass, context: Any) -> bool:
    return all(_evaluate_selector(selector.cel.expression, context) for selector in device_class.spec.selectors)


def _evaluate_selector(expression: str, context: Any) -> bool:
    """Return whether `expression` is true in `context`.

    An unsupported expression matches: kube-scheduler makes the final check, and an undercount would block pods.
    """
    try:
        return _compile_selector(expression).execute(context) is True
    except KeyError:  # the device lacks the attribute
        return False
    except (ValueError, TypeError, RuntimeError, ArithmeticError, LookupError):
        _warn_unsupported(expression)
        return True


_compile_selector = lru_cache(1024)(cel.compile)


@lru_cache(1024)
def _warn_unsupported(expression: str) -> None:
    log.warning("The DeviceClass selector %r cannot be evaluated, so it is assumed to match.", expression[:300])
