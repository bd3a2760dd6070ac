"""Restricts a pod to a region when kube-scheduler selects its node."""

from collections.abc import Iterable

from streams.executors.kubernetes.naming import REGION_LABELS, ClusterMapping
from streams.executors.kubernetes.objects import NodeObject
from streams.executors.kubernetes.pods import KEY_PREFIX, Pod

AMBIGUOUS_REGIONS_REASON = f"no node label distinguishes this cluster's regions: set `{REGION_LABELS[0]}` on every node"


def get_allowed_regions(pod: Pod) -> list[str]:
    """Return the regions in the `regions` or `home` annotation of `pod`. An empty list allows all regions."""
    text = pod.metadata.annotations.get(f"{KEY_PREFIX}regions") or pod.metadata.annotations.get(f"{KEY_PREFIX}home")
    return [region.strip() for region in text.split(",")] if text else []


def build_region_selector(node: NodeObject) -> dict[str, str]:
    """Return a node selector for the region label of `node`, or an empty one if it has no such label."""
    labels = node.metadata.labels
    return next(({label: labels[label]} for label in REGION_LABELS if labels.get(label)), {})


def has_region_selectors(nodes: Iterable[NodeObject], mapping: ClusterMapping) -> bool:
    """Return whether the region selector of each of `nodes` matches only nodes of the same region."""
    distinct_nodes = {tuple(map(node.metadata.labels.get, REGION_LABELS)): node for node in nodes}.values()
    return all(
        mapping.get_region(other) == mapping.get_region(node)
        for node in distinct_nodes
        for other in distinct_nodes
        if build_region_selector(node).items() <= other.metadata.labels.items()
    )
