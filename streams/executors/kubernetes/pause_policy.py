"""Checks whether a pod can be evicted for a pause without counting against its Job's `backoffLimit`."""

import math
import time
from collections.abc import Iterable
from urllib.parse import quote

import msgspec

from streams.executors.kubernetes.api import KubernetesApiError, KubernetesClient
from streams.executors.kubernetes.objects import KubernetesStruct, StatusCondition
from streams.executors.kubernetes.pods import Pod

EVICTION_EXIT_CODES = frozenset({137, 143})  # SIGKILL and SIGTERM
RETRY_SECONDS = 60
MAX_CACHED_JOBS = 100_000
REQUIRED_RULE = "`{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}`"


class ExitCodeRequirement(KubernetesStruct, frozen=True):
    operator: str
    values: frozenset[int]


class FailureRule(KubernetesStruct, frozen=True):
    action: str
    on_exit_codes: ExitCodeRequirement | None = None
    on_pod_conditions: tuple[StatusCondition, ...] | None = None


class FailurePolicy(KubernetesStruct, frozen=True):
    rules: tuple[FailureRule, ...] = ()


class BatchJobSpec(KubernetesStruct, frozen=True):
    pod_failure_policy: FailurePolicy = FailurePolicy()


class BatchJobObject(KubernetesStruct, frozen=True):
    spec: BatchJobSpec


def ignores_eviction(rules: Iterable[FailureRule]) -> bool:
    """Return whether the first of `rules` that matches an evicted pod ignores it. With no match, the failure counts."""
    for rule in rules:
        if codes := rule.on_exit_codes:
            matching = (
                EVICTION_EXIT_CODES & codes.values if codes.operator == "In" else EVICTION_EXIT_CODES - codes.values
            )
            if matching and rule.action != "Ignore":
                return False
        elif StatusCondition("DisruptionTarget", "True") in (rule.on_pod_conditions or ()):
            return rule.action == "Ignore"
    return False


class PausePolicy:
    """Reads and caches each Job's `podFailurePolicy`, which is immutable."""

    def __init__(self, api: KubernetesClient) -> None:
        self._api = api
        self._cache: dict[str, tuple[float, str | None]] = {}  # by the Job's uid: expiry time and reason

    async def get_unpausable_reason(self, pods: Iterable[Pod]) -> str | None:
        """Return the reason that `pods` must not be evicted for a pause or migration, or None if they may be."""
        for pod in pods:
            for owner in pod.metadata.owner_references:
                if owner.controller and (owner.api_version, owner.kind) == ("batch/v1", "Job"):
                    if self._cache.get(owner.uid, (-math.inf, None))[0] < time.monotonic():
                        if len(self._cache) >= MAX_CACHED_JOBS:
                            self._cache.clear()
                        self._cache[owner.uid] = await self._read_job(pod.metadata.namespace, owner.name)
                    if reason := self._cache[owner.uid][1]:
                        return reason
        return None

    async def _read_job(self, namespace: str, name: str) -> tuple[float, str | None]:
        try:
            path = f"/apis/batch/v1/namespaces/{namespace}/jobs/{quote(name, safe='')}"
            body = await self._api.send_request("GET", path)
            rules = msgspec.json.decode(body, type=BatchJobObject).spec.pod_failure_policy.rules
        except (KubernetesApiError, msgspec.DecodeError) as error:
            return time.monotonic() + RETRY_SECONDS, f"the `podFailurePolicy` of Job {name} cannot be read. {error}"
        if ignores_eviction(rules):
            return math.inf, None
        return math.inf, (
            f"Job {name} would count each eviction as a failure against its `backoffLimit`. "
            f"Make {REQUIRED_RULE} the first rule of its `podFailurePolicy`."
        )
