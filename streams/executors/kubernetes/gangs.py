"""Groups the pending pods of a scheduling unit into jobs."""

import time
from urllib.parse import quote

import msgspec
from msgspec import Struct

from streams.executors.kubernetes.api import KubernetesApiError, KubernetesClient
from streams.executors.kubernetes.jobs import MAX_GANG_SIZE, get_declared_gang_size
from streams.executors.kubernetes.pods import GROUP_SIZE_KEY, Pod, SchedulingUnit

SIZE_CACHE_TTL_SECONDS = 20


class PodGroupSpec(Struct, rename="camel", frozen=True):
    min_member: int = 1


class PodGroup(Struct):
    spec: PodGroupSpec = PodGroupSpec()


class GangResolver:
    def __init__(self, api: KubernetesClient) -> None:
        self._api = api
        self._sizes: dict[SchedulingUnit, int | str] = {}  # the gang size, or an error message
        self._previous_sizes: dict[SchedulingUnit, int | str] = {}
        self._cache_expiry_time = 0.0

    async def build_batches(self, unit: SchedulingUnit, members: list[Pod]) -> list[list[Pod]]:
        """Return the schedulable `members` of `unit` in batches, one for each job.

        An incomplete gang gives one batch that completes it. Otherwise each pod is a batch. Raises ValueError with the
        reason if the gang cannot be completed.
        """
        pending_pods = [pod for pod in members if pod.is_schedulable]
        pending_pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, pod.metadata.name))
        if not unit.is_gang or not pending_pods:
            return [[pod] for pod in pending_pods]
        size = get_declared_gang_size(members) or await self._get_gang_size(unit)
        if size > MAX_GANG_SIZE:
            raise ValueError(f"its group has {size} pods, and the maximum is {MAX_GANG_SIZE}")
        missing_count = size - sum(bool(pod.node or pod.is_released) and not pod.is_deleting for pod in members)
        if missing_count > len(pending_pods):
            raise ValueError(f"it waits until all {size} pods of its group are ready to be scheduled")
        return [pending_pods[:missing_count]] if missing_count > 0 else [[pod] for pod in pending_pods]

    async def _get_gang_size(self, unit: SchedulingUnit) -> int:
        if unit.api_version is None:
            raise ValueError(f"its group has no size: add the annotation `{GROUP_SIZE_KEY}`")
        if time.monotonic() > self._cache_expiry_time:
            self._previous_sizes, self._sizes = self._sizes, {}
            self._cache_expiry_time = time.monotonic() + SIZE_CACHE_TTL_SECONDS
        if unit not in self._sizes:
            path = f"/apis/{unit.api_version}/namespaces/{unit.namespace}/podgroups/{quote(unit.name, safe='')}"
            self._sizes[unit] = await self._fetch_gang_size(unit, path)
        if isinstance(size := self._sizes[unit], str):
            raise ValueError(size)
        return size

    async def _fetch_gang_size(self, unit: SchedulingUnit, path: str) -> int | str:
        try:
            return msgspec.json.decode(await self._api.send_request("GET", path), type=PodGroup).spec.min_member
        except KubernetesApiError as error:
            if error.status != 404 and unit in self._previous_sizes:  # a transient error must not cancel a pending gang
                return self._previous_sizes[unit]
            return f"its PodGroup cannot be read. {error}"
        except msgspec.DecodeError:
            return "its PodGroup's `minMember` is not an integer"
