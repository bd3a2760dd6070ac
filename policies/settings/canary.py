"""The `[canary]` table."""

from typing import Annotated, Any

from msgspec import Meta

from policies.contract.values import MINUTE, Duration, Name
from policies.settings.section import SettingsSection

PER_JOB_TABLES = ("objective", "planner")
QUEUE_POLICIES = ("fifo", "easy", "best-fit")


class CanarySettings(SettingsSection, frozen=True, kw_only=True):
    # The sequential test on wait times is valid only if the canary is the smaller group.
    share: Annotated[float, Meta(gt=0, le=0.5, description="Fraction of new jobs assigned to the canary")]
    settings: Annotated[dict[str, Any], Meta(description="Canary overrides of `policy`, `objective`, `planner`")]
    name: Annotated[Name, Meta(description="Changing it reassigns jobs and restarts the test")] = "canary"
    extra_wait: Annotated[Duration, Meta(description="Additional wait tolerated per canary job")] = 15 * MINUTE
    false_alarm: Annotated[
        float, Meta(ge=1e-9, le=0.5, description="Probability of rolling back a canary with no regression")
    ] = 0.05

    def __post_init__(self) -> None:
        for key, value in self.settings.items():
            if key != "policy" and key not in PER_JOB_TABLES:
                raise ValueError(
                    f"`settings.{key[:64]}` cannot apply to single jobs: a canary may change `policy`, `objective` "
                    "and `planner`. Try the rest with `simulate --set` or `serve --shadow`"
                )
            if key == "policy" and value in QUEUE_POLICIES:
                raise ValueError(
                    f"the policy `{value}` orders the whole queue, so it cannot apply to single jobs. "
                    "Try it with `simulate --policy` or `serve --shadow`"
                )
