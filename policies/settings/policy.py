"""Settings that affect scheduling decisions."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from policies.contract.convert import convert_value
from policies.contract.events import TIERS, QueuePath, Tier
from policies.contract.values import DAY, HOUR, MINUTE, Amount, Bytes, Cores, Count, Duration, Name, check_memory_unit
from policies.settings.canary import CanarySettings
from policies.settings.carbon import CarbonSettings
from policies.settings.section import SettingsSection

PolicyName = Literal[
    "lowtide", "learned", "run-at-once", "fifo", "easy", "best-fit", "cleanest-region", "threshold", "best-window"
]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class Quota(SettingsSection, frozen=True, kw_only=True):
    """Resource amounts for a queue. GPUs are weighted by `gpu_units`."""

    cpu: Cores | None = None
    memory: Bytes | None = None
    gpu: Amount | None = None

    def __post_init__(self) -> None:
        check_memory_unit("memory", self.memory)


class QueueSettings(SettingsSection, frozen=True, kw_only=True):
    guarantee: Annotated[Quota, Meta(description="Borrowable while unused; reclaimed by preemption")] = Quota()
    limit: Annotated[Quota, Meta(description="Hard limit for the queue and its descendants")] = Quota()
    weight: Annotated[Amount, Meta(description="Fair-share weight among siblings; 0 gets only unused capacity")] = 1.0
    tiers: Annotated[tuple[Tier, ...], Meta(description="Tiers allowed in the queue")] = TIERS[1:]
    max_jobs: Annotated[Count | None, Meta(description="Maximum unfinished jobs in the queue")] = None
    max_jobs_per_user: Annotated[Count | None, Meta(description="Maximum unfinished jobs per user")] = None


class SchedulingSettings(SettingsSection, frozen=True, kw_only=True):
    half_life: Annotated[Duration, Meta(description="Half-life of past usage in fair share")] = DAY
    starve_after: Annotated[Duration, Meta(description="Wait until a job is starving; shorter if large")] = 80 * HOUR
    firm_within: Annotated[Duration, Meta(description="A reservation due within this time is pinned")] = HOUR
    spare: Annotated[Fraction, Meta(description="Pool fraction reserved for short jobs, if they are common")] = 0.07
    width_weight: Annotated[Fraction, Meta(description="Exponent of job width in the queue order")] = 0.2
    history_weight: Annotated[Fraction, Meta(description="Weight of a user's past runtimes in queue order")] = 0.3
    assumed_runtime: Annotated[Duration, Meta(description="Used for reservations if a runtime is unknown")] = HOUR
    retry_backoff: Annotated[Duration, Meta(description="Delay before the first retry; doubles per retry")] = 10
    grace: Annotated[Duration, Meta(description="Grace period for a stopped job to exit")] = 30
    min_runtime: Annotated[Duration, Meta(description="Minimum silver runtime before preemption")] = 5 * MINUTE
    max_preemptions: Annotated[Count, Meta(description="Maximum silver attempts preempted per minute")] = 100
    overload: Annotated[Fraction, Meta(description="Fraction of samples that bronze jobs may overload")] = 0.01
    topology: Annotated[tuple[Name, ...], Meta(description="Topology labels for gangs, narrowest first")] = (
        "rack",
        "zone",
    )
    silent_after: Annotated[Duration, Meta(description="Heartbeat timeout for new placements")] = 2 * MINUTE
    lost_after: Annotated[Duration, Meta(description="Heartbeat timeout for running attempts")] = 15 * MINUTE
    dependency_timeout: Annotated[Duration, Meta(description="Timeout for an unsubmitted parent in `after`")] = DAY
    max_nodes: Annotated[Count, Meta(description="Maximum nodes per pool")] = 100_000
    max_jobs: Annotated[Count, Meta(description="Maximum unfinished jobs per pool")] = 1_000_000


class ScalingSettings(SettingsSection, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Whether `scale` decisions are sent")] = True
    lead: Annotated[Duration, Meta(description="Lead time of scale-up requests")] = 30 * MINUTE
    idle_after: Annotated[Duration, Meta(description="Idle time before a node is released")] = 30 * MINUTE
    min_nodes: Annotated[Count, Meta(description="Minimum nodes per region")] = 1


class PolicySettings(CarbonSettings, frozen=True, kw_only=True):
    policy: Annotated[PolicyName, Meta(description="The heuristic or learned policy, or a baseline")] = "lowtide"
    policy_file: Annotated[str | None, Meta(description="Weights for `learned`; default: the bundled ones")] = None
    queues: dict[QueuePath, QueueSettings] = {}
    gpu_units: Annotated[dict[Name, Amount], Meta(description="Quota units per GPU, by model; default 1")] = {}
    licences: Annotated[dict[Name, Count], Meta(description="`resources` counted per pool, not per node")] = {}
    scheduling: SchedulingSettings = SchedulingSettings()
    scaling: ScalingSettings = ScalingSettings()
    canary: CanarySettings | None = None


def get_policy_values(settings: PolicySettings) -> dict[str, Any]:
    """Return the PolicySettings fields of `settings` as built-in types. They include no addresses or secrets."""
    return {name: msgspec.to_builtins(getattr(settings, name)) for name in PolicySettings.__struct_fields__}


def compute_digest(values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:12]


def build_canary_settings(settings: PolicySettings) -> PolicySettings:
    """Return `settings` with `canary.settings` applied. Raises ValueError if an override is invalid."""
    assert settings.canary
    values, changes = get_policy_values(settings), {}
    for key, value in settings.canary.settings.items():
        changes[key] = values[key] | value if type(value) is dict and type(values[key]) is dict else value
    try:
        overrides = convert_value(changes, PolicySettings)
    except ValueError as error:
        raise ValueError(f"in `canary.settings`, {error}") from None
    return msgspec.structs.replace(settings, **{key: getattr(overrides, key) for key in changes})
