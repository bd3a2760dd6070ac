"""The `[kafka]` table: connection, topic and team settings."""

from typing import Annotated, Literal

from msgspec import Meta

from policies.contract.events import TIERS, QueuePath, Tier
from policies.contract.values import Name
from policies.settings.section import SettingsSection

DEFAULT_BROKER = "127.0.0.1:9092"
TeamName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,40}$(?!\n)")]


class TlsSettings(SettingsSection, frozen=True, kw_only=True):
    ca_file: Annotated[str | None, Meta(description="PEM file of authorities to trust, if not the system's.")] = None
    cert_file: Annotated[str | None, Meta(description="PEM file of the client certificate, for mutual TLS.")] = None
    key_file: Annotated[str | None, Meta(description="PEM file of its key, if that is not in `cert_file`.")] = None
    key_password: Annotated[str | None, Meta(description="The key's password.", extra={"secret": True})] = None

    def __post_init__(self) -> None:
        if self.cert_file is None and (self.key_file or self.key_password):
            raise ValueError("`key_file` and `key_password` need a `cert_file`")


class SaslSettings(SettingsSection, frozen=True, kw_only=True):
    mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], Meta(description="The SASL mechanism.")
    ] = "SCRAM-SHA-512"
    username: Annotated[str, Meta(description="The SASL user name.")]
    password: Annotated[str, Meta(description="Its password. Prefer the variable to the file.", extra={"secret": True})]


class TeamSettings(SettingsSection, frozen=True, kw_only=True):
    """The permissions of a team's job topic, `lowtide.jobs-NAME`."""

    queue: Annotated[QueuePath | None, Meta(description="Its queue, with those below it. Default: its name.")] = None
    tiers: Annotated[tuple[Tier, ...], Meta(min_length=1, description="The tiers that it may use.")] = TIERS[1:]
    pools: Annotated[tuple[Name, ...], Meta(min_length=1, description="The pools that it may use.")] = ("default",)
    job_prefix: Annotated[
        str | None, Meta(description="Its job ids begin with this, and no other team's do. Default: `NAME-`.")
    ] = None
    isolations: Annotated[
        tuple[Name, ...], Meta(description="The `isolation` values that it may use, beside the paths of its queues.")
    ] = ()


class KafkaSettings(SettingsSection, frozen=True, kw_only=True):
    broker: Annotated[
        str | None, Meta(description="`HOST:PORT`, or several with commas. Without it, `serve` runs a local Kafka.")
    ] = None
    prefix: Annotated[
        str,
        Meta(pattern=r"^[A-Za-z0-9._-]{0,200}$(?!\n)", description="Prefix of topics, groups and transactional ids."),
    ] = "lowtide."
    instance: Annotated[
        str,
        Meta(
            pattern=r"^[A-Za-z0-9-]{0,20}$(?!\n)",
            description="Names a second scheduler on the same inputs, with its own groups, journal and outputs.",
        ),
    ] = ""
    partitions: Annotated[
        int, Meta(ge=1, le=1024, description="Partition count of created topics, and the limit on active workers.")
    ] = 8
    replication: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Replicas of those topics. Default: 3, or fewer on a smaller cluster."),
    ] = None
    protocol: Annotated[
        Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None,
        Meta(description="Default: `SASL_SSL` with `[kafka.sasl]`, else `SSL` with `[kafka.tls]`, else `PLAINTEXT`."),
    ] = None
    tls: TlsSettings | None = None
    sasl: SaslSettings | None = None
    teams: Annotated[
        dict[TeamName, TeamSettings],
        Meta(max_length=1_000, description="For workers: teams with a topic of their own."),
    ] = {}
    team: Annotated[TeamName | None, Meta(description="For submitters: send jobs to this team's topic.")] = None

    def __post_init__(self) -> None:
        protocol = self.security_protocol
        if protocol.startswith("SASL") != (self.sasl is not None):
            raise ValueError(f"protocol {protocol} {'takes no' if self.sasl else 'needs a'} [kafka.sasl] table")
        if self.tls is not None and not protocol.endswith("SSL"):
            raise ValueError(f"protocol {protocol} takes no [kafka.tls] table")
        for server in self.servers:
            host, _, port = server.rpartition(":")
            if (
                not host
                or not set(host).isdisjoint("/@ ")
                or not (port.isascii() and port.isdecimal() and len(port) < 6)
                or not 0 < int(port) < 65536
            ):
                raise ValueError("`broker` must be HOST:PORT, such as kafka-1:9092, or several with commas")

    def get_job_prefix(self, team_name: str | None) -> str:
        """Return the required prefix of the job ids of `team_name`, or an empty string if it is None."""
        if team_name is None:
            return ""
        prefix = self.teams.get(team_name, TeamSettings()).job_prefix
        return f"{team_name}-" if prefix is None else prefix

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in (self.broker or DEFAULT_BROKER).split(",")]

    @property
    def security_protocol(self) -> str:
        return self.protocol or ("SASL_SSL" if self.sasl else "SSL" if self.tls else "PLAINTEXT")
