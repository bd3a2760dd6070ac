"""Settings of `lowtide slurm`."""

from typing import Annotated

from msgspec import Meta

from policies.contract.values import Duration, Name
from policies.settings.section import SettingsSection


class SlurmSettings(SettingsSection, frozen=True, kw_only=True):
    partitions: Annotated[
        dict[Name, Duration], Meta(description="The `max_delay` of batch jobs in these Slurm partitions.")
    ] = {}
    qos: Annotated[
        dict[Name, Duration], Meta(description="The same by Slurm QOS. It takes precedence over `partitions`.")
    ] = {}
    poll_interval: Annotated[
        Duration, Meta(description="Time between polls of Slurm. It is at least twice the last poll's duration.")
    ] = 10.0
    max_updates: Annotated[int, Meta(ge=1, description="Maximum begin times that are changed after one poll.")] = 2_000

    def __post_init__(self) -> None:
        if not 0.1 <= self.poll_interval <= 60:
            raise ValueError("`poll_interval` must be from 0.1 to 60 seconds")
