"""Feeds that require no credentials: NESO, Energy-Charts and Octopus Agile."""

import re
from datetime import UTC, datetime
from itertools import chain, repeat
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct, field

from policies.contract.values import DAY, MINUTE
from policies.errors import SettingsError
from streams.connectors.grid.feed import (
    LOOKBACK_SECONDS,
    GridSlot,
    ProviderFeed,
    build_slots_from_starts,
    check_zone,
    format_timestamp,
    parse_response_unit,
    parse_timestamp,
)
from streams.connectors.http_client import ServiceClient, ServiceError
from streams.formats.units import parse_unit

MAX_PAGES = 100
MINUTE_TIME_FORMAT = "%Y-%m-%dT%H:%MZ"
OCTOPUS_UNIT = parse_unit("p/kWh", "price")
ENERGY_CHARTS_COUNTRIES = {"gb": "uk"}  # where its code is not that of ISO 3166
ENERGY_CHARTS_BIDDING_ZONES = {"DE": "DE-LU", "LU": "DE-LU"}


class _NesoIntensity(Struct):
    forecast: float | None = None
    actual: float | None = None


class _NesoEntry(Struct):
    start: str = field(name="from", default="")
    to: str = ""
    intensity: _NesoIntensity | None = None
    data: "list[_NesoEntry]" = []  # set if this entry is a region that contains rows
    regionid: int | None = None
    postcode: str | None = None


class _NesoResponse(Struct):
    data: list[_NesoEntry] | _NesoEntry | None = None


class NesoFeed(ProviderFeed):
    """Carbon intensity feed. `zone` is `GB`, a region number, or the outward part of a postcode."""

    max_range_seconds = 13 * DAY
    notice = "CC BY 4.0, National Energy System Operator"

    def __init__(self, client: ServiceClient, zone: str) -> None:
        self._client, self._zone = client, zone
        if zone.upper() in ("GB", "UK"):
            self._path = "/intensity/{}/{}"
        elif re.fullmatch(r"[1-9]|1[0-7]", zone):
            self._path = "/regional/intensity/{}/{}/regionid/" + zone
        elif re.fullmatch(r"[A-Z]{1,2}\d[A-Z\d]?", zone.upper()):
            self._path = "/regional/intensity/{}/{}/postcode/" + zone.upper()
        else:
            raise SettingsError('write "neso:GB", a region from "neso:1" to "neso:17", or a postcode as in "neso:RG10"')

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        # Split the range at the year boundary, as other clients of this API do.
        new_year = datetime(datetime.fromtimestamp(start, UTC).year + 1, 1, 1, tzinfo=UTC).timestamp()
        slots = await self._request_slots(start, format_timestamp(min(end, new_year), MINUTE_TIME_FORMAT))
        return slots + await self.fetch_range(new_year + MINUTE, end) if end > new_year + MINUTE else slots

    async def fetch_current(self, now: float) -> list[GridSlot]:
        return await self.fetch_range(now - LOOKBACK_SECONDS, now) + await self._request_slots(now, "fw48h")

    async def _request_slots(self, start: float, end: str) -> list[GridSlot]:
        body = await self._client.send_request(self._path.format(format_timestamp(start, MINUTE_TIME_FORMAT), end))
        response: _NesoResponse | None = self._client.decode_response(body, _NesoResponse | None)
        data = (response and response.data) or []
        entries, slots = data if isinstance(data, list) else [data], []
        for entry in entries:
            check_zone("NESO", self._zone, str(entry.regionid or "") if self._zone.isdecimal() else entry.postcode)
        for row in chain.from_iterable(entry.data or [entry] for entry in entries):
            intensity = row.intensity or _NesoIntensity()
            if (value := intensity.forecast if intensity.actual is None else intensity.actual) is not None:
                slot_start = parse_timestamp(row.start)
                slots.append(GridSlot(slot_start, parse_timestamp(row.to) - slot_start, value))
        return slots


class _EnergyChartsResponse(Struct):
    unix_seconds: list[float] | None = None
    price: list[float | None] | None = None
    co2eq: list[float | None] | None = None
    co2eq_forecast: list[float | None] | None = None
    license_info: str = ""
    unit: str | None = None


class EnergyChartsFeed(ProviderFeed):
    """Carbon or price feed. `zone` is a country for carbon, and a bidding zone for price."""

    poll_interval_seconds = 30 * MINUTE
    max_range_seconds = 90 * DAY

    def __init__(self, client: ServiceClient, zone: str, signal: str, warning: str = "") -> None:
        self._client, self._is_price, self._warning = client, signal == "price", warning
        if not self._is_price:
            self._zone = {"country": ENERGY_CHARTS_COUNTRIES.get(zone.lower(), zone.lower())}
        else:
            self._zone = {"bzn": ENERGY_CHARTS_BIDDING_ZONES.get(zone.upper(), zone)}

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        # The API takes local dates, so pad the range for the zone's UTC offset.
        date_range = {
            "start": format_timestamp(start - DAY / 2, "%Y-%m-%d"),
            "end": format_timestamp(end + DAY / 2, "%Y-%m-%d"),
        }
        path = "/price" if self._is_price else "/co2eq"
        chart = await self._client.request_json(path, _EnergyChartsResponse, self._zone | date_range)
        self.notice = f"{self._warning} {chart.license_info[:500]}".strip()
        times = chart.unix_seconds or []
        if self._is_price:
            values, dimension, documented_unit = chart.price or [], "price", "EUR/MWh"
        else:
            measured, forecast = (chain(column or [], repeat(None)) for column in (chart.co2eq, chart.co2eq_forecast))
            rows = zip(times, measured, forecast, strict=False)
            values = [predicted if actual is None else actual for _, actual, predicted in rows]
            dimension, documented_unit = "carbon", "gCO2eq/kWh"
        stated_unit = chart.unit if chart.unit != "No Unit" else None
        unit = parse_response_unit("Energy-Charts", stated_unit or documented_unit, dimension)
        return build_slots_from_starts(times, [value and value * unit.scale for value in values], unit.currency)


class _OctopusRate(Struct):
    value_exc_vat: float
    valid_from: str
    valid_to: str | None = None


class _OctopusResponse(Struct):
    results: list[_OctopusRate] = []
    next: str | None = None


class OctopusFeed(ProviderFeed):
    """Agile price feed, excluding VAT. `zone` is the tariff's region letter."""

    poll_interval_seconds = 30 * MINUTE

    def __init__(self, client: ServiceClient, zone: str, product: str) -> None:
        if not re.fullmatch("[A-HJ-NP]", zone.upper()):
            raise SettingsError('name the tariff\'s region by its letter, as in "octopus:C" for London')
        self._client = client
        self._path = f"/v1/products/{product}/electricity-tariffs/E-1R-{product}-{zone.upper()}/standard-unit-rates/"

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        query = {"period_from": format_timestamp(start), "period_to": format_timestamp(end), "page_size": "1500"}
        slots = []
        for _ in range(MAX_PAGES):
            page = await self._client.request_json(self._path, _OctopusResponse, query)
            for rate in page.results:
                if rate.valid_to:
                    slot_start, slot_end = parse_timestamp(rate.valid_from), parse_timestamp(rate.valid_to)
                    price = round(rate.value_exc_vat * OCTOPUS_UNIT.scale, 6)
                    slots.append(GridSlot(slot_start, slot_end - slot_start, price, OCTOPUS_UNIT.currency))
            if not page.next:
                return sorted(slots)
            # Use only the query of the `next` link, so that a response cannot redirect to another host.
            query = dict(parse_qsl(urlsplit("?" + page.next.partition("?")[2]).query))
        raise ServiceError(f"Octopus returned more than {MAX_PAGES} pages for one range.")
