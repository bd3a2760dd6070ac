"""Carbon intensity feeds that require credentials: Electricity Maps and WattTime."""

import time

from msgspec import Struct

from policies.contract.values import DAY, HOUR, MINUTE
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
from streams.connectors.http_client import ServiceClient, ServiceError, encode_basic_auth

UNSUBSCRIBED_CODES = (400, 401, 402, 403, 404)
FORECAST_RETRY_SECONDS = 6 * HOUR
TOKEN_LIFETIME_SECONDS = 25 * MINUTE  # the token expires after 30 minutes


class _ElectricityMapsRow(Struct, rename="camel"):
    datetime: str
    carbon_intensity: float | None = None
    zone: str | None = None
    emission_factor_type: str | None = None


class _ElectricityMapsResponse(Struct):
    zone: str | None = None
    history: list[_ElectricityMapsRow] = []
    forecast: list[_ElectricityMapsRow] = []
    data: list[_ElectricityMapsRow] = []


class ElectricityMapsFeed(ProviderFeed):
    max_range_seconds = 10 * DAY

    def __init__(self, client: ServiceClient, zone: str, emissions: str) -> None:
        self._client = client
        self._zone, self._emissions = zone, emissions
        # By default the API answers an unknown zone with the data of the caller's location.
        self._query = {"zone": zone, "emissionFactorType": emissions, "disableCallerLookup": "true"}
        self._next_forecast_time = 0.0

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        return await self._request_slots("past-range", {"start": format_timestamp(start), "end": format_timestamp(end)})

    async def fetch_current(self, now: float) -> list[GridSlot]:
        measured, forecast = await self._request_slots("history", {}), []
        if now >= self._next_forecast_time:
            try:
                forecast, self.notice = await self._request_slots("forecast", {}), ""
            except ServiceError as error:
                self.notice = f"No forecast from the provider, so Lowtide computes one. {error}"
                self._next_forecast_time = now + (FORECAST_RETRY_SECONDS if error.status in UNSUBSCRIBED_CODES else 0)
        return forecast + measured

    async def _request_slots(self, endpoint: str, query: dict[str, str]) -> list[GridSlot]:
        path = f"/carbon-intensity/{endpoint}"
        response = await self._client.request_json(path, _ElectricityMapsResponse, self._query | query)
        rows = response.history or response.forecast or response.data
        for zone in {response.zone, *(row.zone for row in rows)}:
            check_zone("Electricity Maps", self._zone, zone)
        if any(row.emission_factor_type not in (None, self._emissions) for row in rows):
            raise ServiceError(
                f"Electricity Maps did not give {self._emissions} emissions: check `connectors.emissions`."
            )
        starts = [parse_timestamp(row.datetime) for row in rows]
        return build_slots_from_starts(starts, [row.carbon_intensity for row in rows])


class _WattTimePoint(Struct):
    point_time: str
    value: float | None = None


class _WattTimeMetadata(Struct):
    units: str = ""
    region: str | None = None
    data_point_period_seconds: float | None = None


class _WattTimeResponse(Struct):
    data: list[_WattTimePoint] = []
    meta: _WattTimeMetadata | None = None


class _WattTimeLogin(Struct):
    token: str


class WattTimeFeed(ProviderFeed):
    kind = "marginal"
    poll_interval_seconds = 5 * MINUTE
    notice = "Marginal intensity, which is never ranked against another region's average"

    def __init__(self, client: ServiceClient, zone: str, user: str, password: str) -> None:
        self._client, self._query = client, {"region": zone, "signal_type": "co2_moer"}
        self._credentials = {"Authorization": encode_basic_auth(f"{user}:{password}")}
        self._token_headers, self._token_expiry_time = dict[str, str](), 0.0

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        query = {"start": format_timestamp(start), "end": format_timestamp(end)}
        return await self._request_slots("/v3/historical", query)

    async def fetch_current(self, now: float) -> list[GridSlot]:
        forecast = await self._request_slots("/v3/forecast", {"horizon_hours": "72"})
        return forecast + await self.fetch_range(now - LOOKBACK_SECONDS, now)

    async def _request_slots(self, path: str, query: dict[str, str]) -> list[GridSlot]:
        response = await self._request_with_token(path, self._query | query)
        if not response.data:
            return []
        metadata = response.meta or _WattTimeMetadata()
        check_zone("WattTime", self._query["region"], metadata.region)
        scale = parse_response_unit("WattTime", metadata.units, "carbon").scale
        step_seconds = metadata.data_point_period_seconds or 5 * MINUTE
        return [
            GridSlot(parse_timestamp(point.point_time), step_seconds, round(point.value * scale, 3))
            for point in response.data
            if point.value is not None
        ]

    async def _request_with_token(self, path: str, query: dict[str, str]) -> _WattTimeResponse:
        if time.monotonic() < self._token_expiry_time:
            try:
                return await self._client.request_json(path, _WattTimeResponse, query, self._token_headers)
            except ServiceError as error:
                if error.status != 401:
                    raise
        login = await self._client.request_json("/login", _WattTimeLogin, headers=self._credentials)
        self._token_headers = {"Authorization": f"Bearer {login.token}"}
        self._token_expiry_time = time.monotonic() + TOKEN_LIFETIME_SECONDS
        return await self._client.request_json(path, _WattTimeResponse, query, self._token_headers)
