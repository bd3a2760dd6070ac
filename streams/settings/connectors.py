"""Settings of the connectors."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from policies.contract.convert import suggest_closest_match
from policies.contract.values import DAY, MINUTE, Duration, Name
from policies.settings.section import SettingsSection

# `@` is rejected, because a password in the URL would appear in logs.
Url = Annotated[str, Meta(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$(?!\n)", description="Base URL")]
Token = Annotated[str | None, Meta(description="Preferably set in its LOWTIDE_* variable", extra={"secret": True})]
CaFile = Annotated[str | None, Meta(description="Certificates to trust for HTTPS, if not the system's")]
Topic = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9._-]{1,249}$(?!\n)")]
Label = Annotated[str, Meta(pattern=r"^[a-zA-Z_][a-zA-Z0-9_.]*$(?!\n)")]

PROVIDERS = {
    "carbon": ("neso", "energy-charts", "csv", "electricitymaps", "watttime"),
    "price": ("energy-charts", "octopus", "csv", "entsoe"),
}


class PrometheusSettings(SettingsSection, frozen=True, kw_only=True):
    url: Annotated[Url | None, Meta(description="The Prometheus to poll for node_exporter and DCGM")] = None
    token: Token = None
    ca_file: CaFile = None
    selector: Annotated[str, Meta(description='Label matchers added to each query, such as cluster="a"')] = ""
    every: Annotated[Duration, Meta(description="Time between samples")] = 30
    window: Annotated[Duration, Meta(description="Rate window for counters; at least two scrapes")] = 3 * MINUTE
    warm_start: Annotated[Duration, Meta(description="Length of the history read at the first start")] = DAY

    def __post_init__(self) -> None:
        if min(self.every, self.window) < 1:
            raise ValueError("`every` and `window` must be at least 1 s")


class InfluxSettings(SettingsSection, frozen=True, kw_only=True):
    url: Annotated[Url | None, Meta(description="The InfluxDB to write to and read history from")] = None
    token: Token = None
    ca_file: CaFile = None
    org: Annotated[Name, Meta(description="The organisation, for InfluxDB 2")] = "-"
    bucket: Annotated[Name, Meta(description="A bucket, or `database` or `database/policy` before 2")] = "lowtide"
    write: Annotated[
        tuple[Literal["metrics", "forecasts", "decisions", "savings"], ...], Meta(description="The data to write")
    ] = ("metrics", "forecasts", "decisions", "savings")
    history_bucket: Annotated[Name | None, Meta(description="Where history is read from; default `bucket`")] = None
    warm_start: Annotated[Duration, Meta(description="Length of the history read at the first start")] = DAY


class RegionFeedSettings(SettingsSection, frozen=True, kw_only=True):
    """A region's grid feeds, each `provider` or `provider:zone`. The zone defaults to the region's name."""

    carbon: Annotated[Name | None, Meta(description='Such as "neso" or "electricitymaps:DE"')] = None
    price: Annotated[Name | None, Meta(description='Such as "energy-charts:DE-LU" or "csv:prices.csv"')] = None

    def __post_init__(self) -> None:
        if self.carbon is None and self.price is None:
            raise ValueError("a region's feeds need `carbon` or `price`")
        for signal, providers in PROVIDERS.items():
            feed = getattr(self, signal)
            if feed is not None and (provider := feed.partition(":")[0]) not in providers:
                hint = suggest_closest_match(provider, list(providers)) or f": use one of {', '.join(providers)}"
                raise ValueError(f"`{provider[:64]}` is not a source of {signal}{hint}")


class NesoSettings(SettingsSection, frozen=True, kw_only=True):
    url: Url = "https://api.carbonintensity.org.uk"


class EnergyChartsSettings(SettingsSection, frozen=True, kw_only=True):
    url: Url = "https://api.energy-charts.info"


class OctopusSettings(SettingsSection, frozen=True, kw_only=True):
    url: Url = "https://api.octopus.energy"
    product: Annotated[str, Meta(pattern=r"^[A-Z0-9-]+$", description="The Agile product code")] = "AGILE-24-10-01"


class ElectricityMapsSettings(SettingsSection, frozen=True, kw_only=True):
    url: Url = "https://api.electricitymaps.com/v3"
    token: Token = None


class WattTimeSettings(SettingsSection, frozen=True, kw_only=True):
    url: Url = "https://api.watttime.org"
    user: Annotated[str | None, Meta(description="The account's user name")] = None
    password: Token = None


class EntsoeSettings(SettingsSection, frozen=True, kw_only=True):
    url: Url = "https://web-api.tp.entsoe.eu"
    token: Token = None


class ConnectorSettings(SettingsSection, frozen=True, kw_only=True):
    metric_topics: Annotated[
        tuple[Topic, ...], Meta(description="Your topics of Telegraf, OTLP or prometheus-kafka-adapter records")
    ] = ()
    host_labels: Annotated[
        tuple[Label, ...], Meta(min_length=1, description="Tags or labels that name the host; the first present wins")
    ] = ("k8s.node.name", "host.name", "node", "host", "Hostname", "hostname", "instance")
    host_pattern: Annotated[
        str | None, Meta(description="A regular expression whose first group extracts the node name from the host")
    ] = None
    hosts: Annotated[dict[Name, Name], Meta(description="Nodes whose host has another name: host = node")] = {}
    prometheus: PrometheusSettings = PrometheusSettings()
    influxdb: InfluxSettings = InfluxSettings()
    grid: Annotated[dict[Name, RegionFeedSettings], Meta(description="Each region's sources of carbon and price")] = {}
    grid_backfill: Annotated[Duration, Meta(description="Length of the grid history fetched at first start")] = 28 * DAY
    emissions: Annotated[
        Literal["lifecycle", "direct"] | None,
        Meta(description="Which Electricity Maps figure to use; default: direct beside NESO"),
    ] = None
    neso: NesoSettings = NesoSettings()
    energy_charts: EnergyChartsSettings = EnergyChartsSettings()
    octopus: OctopusSettings = OctopusSettings()
    electricitymaps: ElectricityMapsSettings = ElectricityMapsSettings()
    watttime: WattTimeSettings = WattTimeSettings()
    entsoe: EntsoeSettings = EntsoeSettings()

    def __post_init__(self) -> None:
        try:
            if self.host_pattern is not None and not re.compile(self.host_pattern).groups:
                raise ValueError("`host_pattern` needs a group in brackets, such as '^([^.]+)'")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"`host_pattern` is not a regular expression: {error}") from None
