"""Settings of one worker."""

from typing import Annotated

from msgspec import Meta

from policies.contract.values import Duration
from policies.settings.section import SettingsSection

Port = Annotated[int, Meta(ge=1, le=65535)]


class WorkerSettings(SettingsSection, frozen=True, kw_only=True):
    port: Annotated[Port, Meta(description="The HTTP port.")] = 6066
    bind: Annotated[str, Meta(description="The address that HTTP listens on.")] = "127.0.0.1"
    url: Annotated[
        str | None, Meta(description="This worker's URL for other workers. Default: from `bind` and `port`.")
    ] = None
    token: Annotated[
        Annotated[str, Meta(pattern=r"^[!-~]{16,}$")] | None,
        Meta(
            description="Bearer token for HTTP, the same on all workers. Needed off loopback.", extra={"secret": True}
        ),
    ] = None
    data_dir: Annotated[str, Meta(description="The local Kafka's data directory.")] = "lowtide-data"
    kafka_port: Annotated[Port, Meta(description="The local Kafka's port.")] = 9092
    session_timeout: Annotated[
        Duration, Meta(description="Time until a failed worker's shards move. The broker minimum is 6 s.")
    ] = 6.0
    slow_round: Annotated[
        Duration, Meta(description="A scheduling round slower than this disables the planner temporarily.")
    ] = 10.0
    snapshot_bytes: Annotated[
        int, Meta(ge=1, description="Minimum journal bytes between snapshots. A snapshot trims the journal.")
    ] = 32 * 2**20
