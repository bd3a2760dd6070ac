"""Maps one cluster's names, regions and resources to those of a pool."""

from typing import Any

from msgspec import Struct

from policies.contract.events import Tier
from policies.contract.values import round_up_memory
from streams.executors.kubernetes.objects import NodeObject
from streams.executors.kubernetes.resources import GPU_RESOURCE, ResourceList

REGION_LABELS = ("lowtide/region", "topology.kubernetes.io/region")
MIB = 2**20
# A kubelet refuses a pod whose CPU request does not fit, however idle the node is. So requests are also a counted
# resource, which bronze work cannot overcommit as it can `cpu`.
CPU_REQUESTS = "cpu-requests"
CONSTRAINT_LABEL_PREFIX = "fits-"  # of the label that a pod's job selects; nodes accept only such jobs


class ClusterMapping(Struct, frozen=True, kw_only=True):
    cluster: str  # the prefix of each job id
    prefix_nodes: bool = False
    binds_pods: bool = True  # whether a pod's assigned node is its actual node
    region: str | None = None
    regions: dict[str, str] = {}
    tiers: dict[str, Tier] = {}
    namespace_queues: bool = False

    def to_pool_node_name(self, node: str) -> str:
        return f"{self.cluster}.{node}" if self.prefix_nodes else node

    def to_cluster_node_name(self, pool_node_name: str) -> str | None:
        """Return the Kubernetes name of `pool_node_name`, or None if the node belongs to another cluster."""
        if not self.prefix_nodes:
            return pool_node_name
        cluster, _, node = pool_node_name.partition(".")
        return node if cluster == self.cluster else None

    def owns_job(self, job: str) -> bool:
        return job.startswith(f"{self.cluster}.") and job.count(".") >= 3

    def get_region(self, node: NodeObject) -> str:
        lowtide_region, cloud_region = (node.metadata.labels.get(label, "") for label in REGION_LABELS)
        return lowtide_region or self.regions.get(cloud_region) or self.region or cloud_region or "default"


def to_contract_resources(quantities: ResourceList, *, round_up: bool) -> dict[str, Any]:
    """Return the `cpu`, `memory`, `gpu` and `resources` fields for `quantities`.

    Storage and huge pages are converted to MiB, rounded according to `round_up`, to stay within the contract's limits.
    """
    resources = {CPU_REQUESTS: quantities["cpu"]}
    for name, amount in quantities.items():
        if name == "ephemeral-storage" or name.startswith("hugepages-"):
            resources[f"{name}-MiB"] = (amount + (MIB - 1 if round_up else 0)) // MIB
        elif name not in ("cpu", "memory", GPU_RESOURCE):
            resources[name] = amount
    resources = {name: amount for name, amount in resources.items() if amount > 0}
    memory = round_up_memory(quantities["memory"])
    return {"cpu": quantities["cpu"] / 1000, "memory": memory, "gpu": quantities[GPU_RESOURCE], "resources": resources}
