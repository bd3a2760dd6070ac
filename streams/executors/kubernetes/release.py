"""Releases all blocked pods when Lowtide is down, using only the API server."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from streams.executors.kubernetes import actions
from streams.executors.kubernetes.api import KubernetesApiError, KubernetesClient
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.gangs import GangResolver
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.pods import SCHEDULING_GATE, Pod
from streams.executors.kubernetes.regions import (
    AMBIGUOUS_REGIONS_REASON,
    build_region_selector,
    get_allowed_regions,
    has_region_selectors,
)
from streams.executors.kubernetes.resources import ResourceList
from streams.executors.kubernetes.service import load_cluster


class ReleaseResult(NamedTuple):
    pod: str
    released: bool
    detail: str


class PodReleaser:
    """Removes gates, and binds `schedulerName: lowtide` pods by first fit, since that field is immutable."""

    def __init__(self, api: KubernetesClient, cluster: ClusterCache, mapping: ClusterMapping, dry_run: bool) -> None:
        self._api, self._cluster, self._dry_run = api, cluster, dry_run
        self._free_resources = {name: cluster.get_free_resources(name) for name in cluster.nodes}
        self._nodes_by_region = defaultdict(list)
        for _, node in sorted(cluster.nodes.items()):
            self._nodes_by_region[mapping.get_region(node)].append(node)
        self._has_region_selectors = has_region_selectors(cluster.nodes.values(), mapping)
        self._results: list[ReleaseResult] = []

    async def release_pods(self, namespace: str | None) -> list[ReleaseResult]:
        index, gang_resolver = self._cluster.pods_by_unit, GangResolver(self._api)
        units = [unit for unit in index if namespace in (None, unit.namespace)]
        for unit in sorted(units, key=lambda unit: min(_get_priority_key(pod) for pod in index[unit])):
            gated_pods = [pod for pod in index[unit] if pod.is_blocked and not pod.uses_lowtide_scheduler]
            await asyncio.gather(*map(self._release_gated_pod, gated_pods))
            attempted_uids = set[str]()
            reason = "another scheduling gate blocks it, or the rest of its group is not bound"
            try:
                for _ in range(2):  # a gang's first members, then those beyond its size
                    members = [pod for pod in index[unit] if pod.uid not in attempted_uids or pod.is_released]
                    for pods in await gang_resolver.build_batches(unit, members):
                        attempted_uids.update(pod.uid for pod in pods)
                        await self._bind_pods([pod for pod in pods if pod.uses_lowtide_scheduler])
            except ValueError as error:
                reason = str(error)
            for pod in index[unit]:
                if pod.is_blocked and pod.uses_lowtide_scheduler and pod.uid not in attempted_uids:
                    self._record_result(pod, False, reason)
        return sorted(self._results)

    async def _release_gated_pod(self, pod: Pod) -> None:
        selector: dict[str, str] = {}
        if regions := get_allowed_regions(pod):  # a region restriction is a hard constraint
            if not self._has_region_selectors:
                return self._record_result(pod, False, AMBIGUOUS_REGIONS_REASON)
            candidates = (node for region in regions for node in self._nodes_by_region[region])
            nodes = filter(pod.constraints.allows_node, candidates)
            if (node := next(nodes, None)) is None:
                return self._record_result(pod, False, "no node in its regions meets its constraints: see --region-map")
            selector = build_region_selector(node)
        return await self._release_pod(pod, None, selector)

    async def _bind_pods(self, pods: list[Pod]) -> None:
        reason = next(filter(None, map(self._cluster.get_unbindable_reason, pods)), None)
        if reason:
            reason += f", so recreate it for the default scheduler, with the gate `{SCHEDULING_GATE}`"
        elif nodes := next(filter(None, (self._reserve_nodes(pods, region) for region in self._nodes_by_region)), None):
            await asyncio.gather(*(self._release_pod(pod, node, {}) for pod, node in zip(pods, nodes, strict=True)))
            return
        for pod in pods:
            self._record_result(pod, False, reason or "no eligible node has enough free capacity: retry later")

    def _reserve_nodes(self, pods: list[Pod], region: str) -> list[str]:
        """Reserve capacity in `region` and return a node name for each of `pods`, or [] if any does not fit."""
        node_names, remaining = [], dict[str, ResourceList]()
        for pod in pods:
            constraints, regions = pod.constraints, get_allowed_regions(pod)
            for node in self._nodes_by_region[region] if not regions or region in regions else ():
                name = node.metadata.name
                free = remaining.get(name, self._free_resources[name])
                if pod.requests <= free and constraints.allows_node(node):
                    remaining[name] = free - pod.requests
                    node_names.append(name)
                    break
            else:
                return []
        self._free_resources |= remaining
        return node_names

    async def _release_pod(self, pod: Pod, node: str | None, selector: dict[str, str]) -> None:
        try:
            if self._dry_run:
                pass
            elif node:
                await actions.bind_pod(self._api, pod, node, None)
            else:
                await actions.remove_gate(self._api, pod, selector, None)
        except KubernetesApiError as error:
            self._record_result(pod, False, str(error))
        else:
            self._record_result(pod, True, f"bound to {node}" if node else "gate lifted")
            if pod.unit.is_gang:
                self._cluster.set_assignment(pod, None)

    def _record_result(self, pod: Pod, released: bool, detail: str) -> None:
        self._results.append(ReleaseResult(f"{pod.metadata.namespace}/{pod.metadata.name}", released, detail))


def _get_priority_key(pod: Pod) -> tuple[int, str]:
    return -pod.spec.priority, pod.metadata.creation_timestamp or ""


async def release_pods(
    api: KubernetesClient, mapping: ClusterMapping, namespace: str | None, dry_run: bool
) -> list[ReleaseResult]:
    await load_cluster(api, cluster := ClusterCache())
    return await PodReleaser(api, cluster, mapping, dry_run).release_pods(namespace)
