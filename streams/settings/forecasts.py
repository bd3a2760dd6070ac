"""Settings of the forecast agent."""

from typing import Annotated

from msgspec import Meta

from policies.contract.values import DAY, HOUR, MINUTE, Duration
from policies.settings.section import SettingsSection


class ForecastSettings(SettingsSection, frozen=True, kw_only=True):
    checkpoint_every: Annotated[
        Duration, Meta(description="How often history is saved to Kafka. A restart replays the samples since.")
    ] = 10 * MINUTE
    forget_after: Annotated[Duration, Meta(description="A node's history is deleted after this idle time.")] = 2 * DAY
    model_timeout: Annotated[
        Duration, Meta(description="Inference timeout for one batch, after which the fallback model is used.")
    ] = 20.0
    fine_tune_every: Annotated[
        Duration, Meta(description="How often a candidate is trained on recent history. 0 disables it.")
    ] = 12 * HOUR
    fine_tune_steps: Annotated[int, Meta(ge=1, description="Training steps for each candidate.")] = 600
