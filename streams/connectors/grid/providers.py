"""Builds feeds from settings. The feeds of one provider share an HTTP client and its rate limit."""

from pathlib import Path
from typing import Any

from policies.contract.values import MINUTE
from policies.errors import SettingsError
from streams.connectors.grid.authenticated_feeds import ElectricityMapsFeed, WattTimeFeed
from streams.connectors.grid.entsoe import EntsoeFeed
from streams.connectors.grid.feed import ProviderFeed
from streams.connectors.grid.open_data import EnergyChartsFeed, NesoFeed, OctopusFeed
from streams.connectors.http_client import ServiceClient
from streams.settings.connectors import ConnectorSettings


class GridProviders:
    """The configured `feeds`, by region and signal. The constructor sends no request, and may raise SettingsError."""

    def __init__(self, settings: ConnectorSettings) -> None:
        self._settings = settings
        self.clients: dict[str, ServiceClient] = {}
        self.feeds: dict[tuple[str, str], ProviderFeed] = {}
        for region, feeds in settings.grid.items():
            for signal, source in (("carbon", feeds.carbon), ("price", feeds.price)):
                if source is not None:
                    try:
                        self.feeds[region, signal] = self._build_feed(region, signal, source)
                    except SettingsError as error:
                        raise SettingsError(f"Bad setting `connectors.grid.{region}.{signal}`: {error}.") from None

    async def close(self) -> None:
        for client in self.clients.values():
            await client.close()

    def _build_feed(self, region: str, signal: str, source: str) -> ProviderFeed:
        provider, _, argument = source.partition(":")
        zone, settings = argument or region, self._settings
        match provider:
            case "neso":
                return NesoFeed(self._get_client("NESO", settings.neso.url, 1), argument or "GB")
            case "energy-charts":  # limited to two requests per minute for each endpoint
                client = self._get_client(f"Energy-Charts ({signal})", settings.energy_charts.url, 31)
                warning = _get_scope_warning(settings) if signal == "carbon" else ""
                return EnergyChartsFeed(client, zone, signal, warning)
            case "octopus":
                client = self._get_client("Octopus", settings.octopus.url, 1)
                return OctopusFeed(client, argument, settings.octopus.product)
            case "electricitymaps":
                headers = {"auth-token": _require_credential(settings.electricitymaps.token, "electricitymaps.token")}
                client = self._get_client("Electricity Maps", settings.electricitymaps.url, 1, headers=headers)
                return ElectricityMapsFeed(client, zone, get_emissions_scope(settings))
            case "watttime":
                user = _require_credential(settings.watttime.user, "watttime.user")
                password = _require_credential(settings.watttime.password, "watttime.password")
                return WattTimeFeed(self._get_client("WattTime", settings.watttime.url, 0.2), zone, user, password)
            case "entsoe":  # 400 requests per minute cause a 10-minute ban
                client = self._get_client("ENTSO-E", settings.entsoe.url, 0.5, 10 * MINUTE, timeout_seconds=90)
                return EntsoeFeed(client, zone, _require_credential(settings.entsoe.token, "entsoe.token"))
        if not argument or not Path(argument).is_file():
            raise SettingsError(f'there is no file "{argument}": write "csv:" and then its path')
        from streams.connectors.grid.files import FileFeed  # imports pandas

        return FileFeed(Path(argument), region, signal, get_emissions_scope(settings))

    def _get_client(
        self, name: str, url: str, min_interval_seconds: float, cooldown_seconds: float = MINUTE, **options: Any
    ) -> ServiceClient:
        """Return the client of provider `name`, creating it with these `ServiceClient` arguments on first use."""
        options |= {"min_interval_seconds": min_interval_seconds, "cooldown_seconds": cooldown_seconds}
        return self.clients.setdefault(name, ServiceClient(name, url, **options))


def get_emissions_scope(settings: ConnectorSettings) -> str:
    """Return the emissions scope to request: `settings.emissions`, else `direct` if NESO is used, else `lifecycle`.

    Regions must be ranked on one scope, and only NESO is known to report direct emissions.
    """
    return settings.emissions or ("direct" if "neso" in _get_carbon_providers(settings) else "lifecycle")


def _get_scope_warning(settings: ConnectorSettings) -> str:
    """Return a warning if `settings` rank Energy-Charts carbon against direct emissions, else an empty string."""
    providers = _get_carbon_providers(settings) - {"watttime"}  # marginal intensity is never ranked against these
    if len(providers) < 2 or (get_emissions_scope(settings) != "direct" and "neso" not in providers):
        return ""
    return (
        "Energy-Charts states no scope, and reads higher than the direct emissions that other regions use here, "
        "so their comparison is biased: take every region's carbon from one provider."
    )


def _get_carbon_providers(settings: ConnectorSettings) -> set[str]:
    return {feeds.carbon.partition(":")[0] for feeds in settings.grid.values() if feeds.carbon}


def _require_credential(value: str | None, key: str) -> str:
    if not value or not value.strip():
        variable = "LOWTIDE_CONNECTORS_" + key.replace(".", "_").upper()
        raise SettingsError(f"this source requires credentials: set {variable}, or `connectors.{key}`")
    return value.strip()
