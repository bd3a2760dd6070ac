"""Tests each provider against a stub API, with recorded responses or ones built to the documented schemas."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from policies.contract.convert import convert_value
from policies.contract.values import DAY, HOUR, parse_time
from policies.errors import SettingsError
from streams.connectors.grid.entsoe import parse_prices, parse_time_series
from streams.connectors.grid.feed import GridSlot, build_slots_from_starts, format_timestamp
from streams.connectors.grid.poller import GridPoller
from streams.connectors.grid.providers import GridProviders
from streams.connectors.http_client import ServiceClient, ServiceError
from streams.connectors.status import ConnectorStatus
from streams.settings.connectors import ConnectorSettings
from tests.streams.connectors.fuzzing import mutate_bytes, mutate_json
from tests.streams.connectors.servers import RecordedRequest, StubApi, StubResponse

T = parse_time("2026-03-20T00:00:00Z")


class InMemoryPublisher:
    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self.cursors: dict[str, float] = {}

    async def publish_events(self, event_type: str, events: Sequence[dict[str, Any]]) -> None:
        self.events += events

    def get_cursor(self, name: str) -> float | None:
        return self.cursors.get(name)

    async def save_cursor(self, name: str, position: float) -> None:
        self.cursors[name] = position


def build_providers(api: StubApi, **grid: dict[str, str]) -> GridProviders:
    return GridProviders(convert_value(api.build_provider_settings() | {"grid": grid}, ConnectorSettings))


def fetch_current_slots(api: StubApi, now: float = T, **source: str) -> list[GridSlot]:
    async def fetch_slots() -> list[GridSlot]:
        providers = build_providers(api, R=source)
        try:
            return await providers.feeds["R", next(iter(source))].fetch_current(now)
        finally:
            await providers.close()

    return sorted({slot.start: slot for slot in asyncio.run(fetch_slots())}.values())


def run_poller(
    api: StubApi, publisher: InMemoryPublisher, poll_count: int = 1, backfill_seconds: float = 0, **source: str
) -> ConnectorStatus:
    status, (signal,) = ConnectorStatus("feed", "source"), source

    async def poll_repeatedly() -> None:
        providers = build_providers(api, R=source)
        poller = GridPoller(providers.feeds["R", signal], "R", signal, backfill_seconds, publisher, status)
        try:
            for _ in range(poll_count):
                await poller.poll_feed()
        finally:
            await providers.close()

    asyncio.run(poll_repeatedly())
    return status


def build_neso_entry(start: float, forecast: float, actual: float | None = None) -> dict[str, Any]:
    times = {
        "from": format_timestamp(start, "%Y-%m-%dT%H:%MZ"),
        "to": format_timestamp(start + 1800, "%Y-%m-%dT%H:%MZ"),
    }
    return times | {"intensity": {"forecast": forecast, "actual": actual, "index": "low"}}


def handle_neso_request(
    request: RecordedRequest, get_carbon: Callable[[int], float] = lambda start: 100 + start % DAY / 1800
) -> Any:
    """Return a NESO response for `request`. Like the real API, reject a range of over 14 days."""
    start, end = request.path.split("/")[2:4]
    first = int(parse_time(start) // 1800 * 1800)
    last = first + 2 * DAY if end == "fw48h" else int(parse_time(end))
    if last - first > 14 * DAY:
        return StubResponse(400, {"error": {"code": "400 Bad Request"}})
    return {"data": [build_neso_entry(slot_start, get_carbon(slot_start)) for slot_start in range(first, last, 1800)]}


def build_time_series_xml(points: dict[int, float], curve: str = "A03", sequence: int = 1, start: float = T) -> str:
    points_xml = "".join(
        f"<Point><position>{position}</position><price.amount>{price}</price.amount></Point>"
        for position, price in points.items()
    )
    tag = "classificationSequence_AttributeInstanceComponent.position"
    return (
        f"<TimeSeries><currency_Unit.name>EUR</currency_Unit.name><{tag}>{sequence}</{tag}><curveType>{curve}</curveType>"
        f"<Period><timeInterval><start>{format_timestamp(start)}</start>"
        f"<end>{format_timestamp(start + HOUR)}</end></timeInterval>"
        f"<resolution>PT15M</resolution>{points_xml}</Period></TimeSeries>"
    )


def build_market_document(*series: str) -> bytes:
    return f'<Publication_MarketDocument xmlns="urn:x:7:3">{"".join(series)}</Publication_MarketDocument>'.encode()


def build_watttime_response(units: str = "lbs_co2_per_mwh") -> dict[str, Any]:
    return {
        "data": [{"point_time": format_timestamp(T), "value": 1000}],
        "meta": {"units": units, "data_point_period_seconds": 300},
    }


@pytest.mark.parametrize(
    ("zone", "path", "wrap"),
    [
        ("", "/intensity/2026-03-20T00:00Z/fw48h", lambda rows: rows),
        (":13", "/regional/intensity/2026-03-20T00:00Z/fw48h/regionid/13", lambda rows: {"regionid": 13, "data": rows}),
        (":rg10", "/regional/intensity/2026-03-20T00:00Z/fw48h/postcode/RG10", lambda rows: [{"data": rows}]),
    ],
)
def test_neso_prefers_actual_value_in_every_response_format(api: StubApi, zone: str, path: str, wrap: Any) -> None:
    api.handler = lambda _: {"data": wrap([build_neso_entry(T, 180, 0), build_neso_entry(T + 1800, 165)])}
    assert fetch_current_slots(api, carbon=f"neso{zone}") == [GridSlot(T, 1800, 0), GridSlot(T + 1800, 1800, 165)]
    assert api.requests[-1].path == path


@pytest.mark.parametrize("body", [b"null", b"{}", b'{"data":[]}'])
def test_empty_response_raises_and_publishes_nothing(api: StubApi, body: bytes) -> None:
    api.handler, publisher = lambda _: body, InMemoryPublisher()
    with pytest.raises(ServiceError, match="no values"):
        run_poller(api, publisher, carbon="neso")
    assert not publisher.events


def test_history_is_backfilled_once_and_unchanged_slots_are_not_republished(api: StubApi) -> None:
    api.handler, publisher = handle_neso_request, InMemoryPublisher()
    run_poller(api, publisher, 2, 28 * DAY, carbon="neso")
    starts = [event["start"] for event in publisher.events]
    assert set(starts) == set(range(int(min(starts)), int(max(starts)) + 1, 1800))
    assert 30 * 48 <= len(starts) <= 30 * 48 + 8
    publisher.events.clear()
    run_poller(api, publisher, 1, 28 * DAY, carbon="neso")  # as after a restart
    assert len(publisher.events) <= 3 * 48 + 2


def test_backfill_resumes_from_cursor_after_outage(api: StubApi) -> None:
    api.handler, publisher = handle_neso_request, InMemoryPublisher()
    publisher.cursors["feed source"] = outage_start = time.time() - 5 * DAY
    run_poller(api, publisher, 1, 28 * DAY, carbon="neso")
    assert min(event["start"] for event in publisher.events) == outage_start // 1800 * 1800


def test_energy_charts_prefers_measured_value_to_forecast(api: StubApi) -> None:
    times = [T + 900 * step for step in range(4)]
    api.handler = lambda _: {
        "unix_seconds": times,
        "co2eq": [400, None, None, None],
        "co2eq_forecast": [1, 410, None, 5],
    }
    assert fetch_current_slots(api, carbon="energy-charts:DE") == [
        GridSlot(T, 900, 400),
        GridSlot(T + 900, 900, 410),
        GridSlot(T + 2700, 900, 5),
    ]
    assert (api.requests[0].path, api.requests[0].query["country"]) == ("/co2eq", "de")


def test_energy_charts_prices_may_be_negative_and_show_their_licence(api: StubApi) -> None:
    api.handler, publisher = (
        lambda _: {"unix_seconds": [T], "price": [-4.1], "license_info": "private"},
        InMemoryPublisher(),
    )
    assert run_poller(api, publisher, price="energy-charts:DE").notice == "private"
    assert publisher.events[0].items() >= {"region": "R", "price": -4.1, "currency": "EUR", "start": T}.items()
    assert api.requests[0].query["bzn"] == "DE-LU"


def test_slot_duration_follows_resolution_change_and_never_spans_gap() -> None:
    minutes = [0, 60, 120, 135, 150, 195, 210, 600]
    slots = build_slots_from_starts([60 * minute for minute in minutes], [1] * len(minutes))
    assert [slot.duration / 60 for slot in slots] == [60, 60, 15, 15, 15, 15, 15, 15]


def test_octopus_pages_are_followed_on_the_same_server(api: StubApi) -> None:
    def handle_request(request: RecordedRequest) -> Any:
        start, last = (T, True) if "page" in request.query else (T + 1800, False)
        rate = {
            "value_exc_vat": 17.42,
            "value_inc_vat": 18.3,
            "valid_from": format_timestamp(start),
            "valid_to": format_timestamp(start + 1800),
        }
        return {"results": [rate], "next": None if last else f"{api.url}/elsewhere?page=2"}

    api.handler = handle_request
    assert fetch_current_slots(api, price="octopus:c") == [
        GridSlot(T, 1800, 174.2, "GBP"),
        GridSlot(T + 1800, 1800, 174.2, "GBP"),
    ]
    tariff = "/v1/products/AGILE-24-10-01/electricity-tariffs/E-1R-AGILE-24-10-01-C/standard-unit-rates/"
    assert [request.path for request in api.requests] == [tariff] * 2


def test_electricity_maps_works_on_a_plan_without_forecasts_or_history(api: StubApi) -> None:
    rows = [
        {"datetime": format_timestamp(T), "carbonIntensity": 216},
        {"datetime": format_timestamp(T + HOUR), "carbonIntensity": None},
    ]
    api.handler, publisher = (
        lambda request: {"history": rows} if "history" in request.path else StubResponse(401),
        InMemoryPublisher(),
    )
    status = run_poller(api, publisher, 2, 28 * DAY, carbon="electricitymaps:DE")
    assert [event["carbon"] for event in publisher.events] == [216]
    assert [request.path.split("/")[-1] for request in api.requests] == ["history", "forecast", "past-range", "history"]
    assert api.requests[0].headers["auth-token"] == "s3cret-token"
    assert "No forecast" in status.notice
    assert "No history" in status.notice


async def test_electricity_maps_requests_direct_emissions_when_neso_is_configured(api: StubApi) -> None:
    api.handler = lambda _: {}
    for others in ({}, {"DE": {"carbon": "energy-charts"}}, {"GB": {"carbon": "neso"}}):
        providers = build_providers(api, FR={"carbon": "electricitymaps"}, **others)
        await providers.feeds["FR", "carbon"].fetch_range(T, T + HOUR)
        await providers.close()
    assert [request.query["emissionFactorType"] for request in api.requests] == ["lifecycle", "lifecycle", "direct"]


@pytest.mark.parametrize(
    ("source", "reply"),
    [
        (
            {"carbon": "electricitymaps:FR"},
            {"zone": "DE", "history": [{"datetime": format_timestamp(T), "carbonIntensity": 1}]},
        ),
        (
            {"carbon": "electricitymaps:FR"},
            {"history": [{"zone": "DE", "datetime": format_timestamp(T), "carbonIntensity": 1}]},
        ),
        (
            {"carbon": "watttime:FR"},
            {"token": "t", "data": [{"point_time": format_timestamp(T)}], "meta": {"region": "DE"}},
        ),
        ({"carbon": "neso:13"}, {"data": {"regionid": 11, "data": []}}),
        ({"carbon": "neso:RG10"}, {"data": [{"regionid": 11, "postcode": "BS7", "data": []}]}),
        (
            {"price": "entsoe:FR"},
            b"<Publication_MarketDocument><TimeSeries><in_Domain.mRID>10YBE----------2</in_Domain.mRID>"
            b"</TimeSeries></Publication_MarketDocument>",
        ),
    ],
)
def test_response_for_another_zone_is_rejected(api: StubApi, source: dict[str, str], reply: Any) -> None:
    api.handler = lambda _: reply
    with pytest.raises(ServiceError, match="answered for zone"):
        fetch_current_slots(api, **source)


def test_electricity_maps_disables_caller_lookup_and_rejects_other_scope(api: StubApi) -> None:
    api.handler = lambda _: {
        "history": [{"datetime": format_timestamp(T), "carbonIntensity": 1, "emissionFactorType": "direct"}]
    }
    with pytest.raises(ServiceError, match="did not give lifecycle"):
        fetch_current_slots(api, carbon="electricitymaps:FR")
    assert api.requests[0].query["disableCallerLookup"] == "true"


@pytest.mark.parametrize(("other_source", "has_warning"), [("energy-charts", False), ("neso:13", True)])
async def test_energy_charts_maps_gb_to_uk_and_warns_about_mixed_scopes(
    api: StubApi, other_source: str, has_warning: bool
) -> None:
    api.handler = lambda _: {}
    all_providers = build_providers(api, GB={"carbon": "energy-charts"}, other={"carbon": other_source})
    feed = all_providers.feeds["GB", "carbon"]
    await feed.fetch_range(T, T + HOUR)
    await all_providers.close()
    assert api.requests[0].query["country"] == "uk"
    assert ("states no scope" in feed.notice) is has_warning


def test_response_unit_is_converted_or_rejected(api: StubApi) -> None:
    api.handler = lambda _: {"unix_seconds": [T], "price": [0.25], "unit": "EUR / kWh"}
    assert fetch_current_slots(api, price="energy-charts:FR") == [GridSlot(T, HOUR, 250, "EUR")]
    api.handler = lambda _: {"unix_seconds": [T], "price": [0.25], "unit": "EUR/therm"}
    with pytest.raises(ServiceError, match="EUR/therm"):
        fetch_current_slots(api, price="energy-charts:FR")


def test_watttime_is_marginal_in_grams_and_logs_in_again_when_its_token_expires(api: StubApi) -> None:
    def handle_request(request: RecordedRequest) -> Any:
        if request.path == "/login":
            return {"token": f"t{len(api.requests)}"}
        return (
            StubResponse(401)
            if request.headers["authorization"] == "Bearer t1" and len(api.requests) > 2
            else build_watttime_response()
        )

    api.handler, publisher = handle_request, InMemoryPublisher()
    run_poller(api, publisher, carbon="watttime:CAISO_NORTH")
    assert publisher.events[0].items() >= {"carbon": 453.592, "kind": "marginal", "duration": 300}.items()
    assert [request.path for request in api.requests] == [
        "/login",
        "/v3/forecast",
        "/v3/historical",
        "/login",
        "/v3/historical",
    ]


def test_watttime_percentile_unit_is_rejected(api: StubApi) -> None:
    api.handler = lambda request: {"token": "t"} if request.path == "/login" else build_watttime_response("percentile")
    with pytest.raises(ServiceError, match="percentile"):
        fetch_current_slots(api, carbon="watttime:PJM_DC")


def test_entsoe_fills_omitted_points_and_takes_the_coupled_auction(api: StubApi) -> None:
    api.handler = lambda _: build_market_document(
        build_time_series_xml({1: 99}, sequence=2), build_time_series_xml({1: 5, 3: -7})
    )
    assert [slot.value for slot in fetch_current_slots(api, price="entsoe:DE")] == [5, 5, -7, -7]
    api.handler = lambda _: build_market_document(build_time_series_xml({1: 5, 3: -7}, "A01"))
    assert [slot.value for slot in fetch_current_slots(api, price="entsoe:DE")] == [5, -7]
    assert api.requests[0].query["in_Domain"] == "10Y1001A1001A82H"


def test_entsoe_is_paged_by_offset(api: StubApi) -> None:
    hours = [build_time_series_xml({1: hour}, start=T + hour * HOUR) for hour in range(130)]
    api.handler = lambda request: build_market_document(*hours[int(request.query["offset"]) :][:100])
    assert len(fetch_current_slots(api, price="entsoe:FR")) == 130 * 4


@pytest.mark.parametrize("source", ["entsoe:FR", "electricitymaps:FR", "watttime:X"])
@pytest.mark.parametrize("status", [200, 302, 401, 500])
def test_error_omits_token_echoed_by_response(api: StubApi, source: str, status: int) -> None:
    api.handler = lambda _: StubResponse(status, b"<a>s3cret-token", (("Location", f"{api.url}/moved"),))
    with pytest.raises(ServiceError) as raised:
        fetch_current_slots(api, **{"price" if "entsoe" in source else "carbon": source})
    assert "s3cret" not in str(raised.value)
    assert raised.value.__cause__ is None
    assert "/moved" not in [request.path for request in api.requests]


async def test_transient_error_is_retried_and_client_error_is_not(api: StubApi) -> None:
    responses = iter(
        [StubResponse(503), StubResponse(429, headers=(("Retry-After", "0"),)), b"fine", StubResponse(403)]
    )
    api.handler = lambda _: next(responses)
    async with ServiceClient("Test", api.url) as client:
        assert await client.send_request("/") == b"fine"
        with pytest.raises(ServiceError, match="403"):
            await client.send_request("/")
    assert len(api.requests) == 4


async def test_no_request_is_sent_during_rate_limit_cooldown(api: StubApi) -> None:
    api.handler = lambda _: StubResponse(429)
    async with ServiceClient("Test", api.url, cooldown_seconds=600) as client:
        with pytest.raises(ServiceError, match="rate limit"):
            await client.send_request("/")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.send_request("/"), 0.05)
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"carbon": "electricitymap"}, "did you mean `electricitymaps`"),
        ({"price": "neso"}, "not a source of price"),
        ({"carbon": "electricitymaps"}, "LOWTIDE_CONNECTORS_ELECTRICITYMAPS_TOKEN"),
        ({"carbon": "neso:London"}, "neso:17"),
        ({"price": "octopus"}, "letter"),
        ({"price": "csv:absent.csv"}, "no file"),
    ],
)
def test_invalid_feed_settings_are_rejected_at_startup(feeds: dict[str, str], cause: str) -> None:
    with pytest.raises((ValueError, SettingsError), match=cause):
        GridProviders(convert_value({"grid": {"DE": feeds}}, ConnectorSettings))


def test_file_feed_publishes_past_and_future_slots(api: StubApi, tmp_path: Path) -> None:
    hour, publisher = time.time() // HOUR * HOUR, InMemoryPublisher()
    (path := tmp_path / "a.csv").write_text(
        "time,price\n" + "".join(f"{hour + n * HOUR},{n}\n" for n in range(-99, 24))
    )
    run_poller(api, publisher, 1, 28 * DAY, price=f"csv:{path}")
    assert sorted(event["price"] for event in publisher.events) == list(range(-99, 24))


@pytest.mark.parametrize(
    ("name", "source", "count", "first", "steps"),
    [
        ("carbon/neso_regional_range.json", "neso:11", 5, 152, {1800}),
        ("carbon/made_neso_national.json", "neso", 2, 171, {1800}),
        ("carbon/electricitymaps_history.json", "electricitymaps:DE", 24, 599, {3600}),
        ("carbon/made_electricitymaps_forecast.json", "electricitymaps:DE", 5, 550, {3600}),
        ("carbon/made_energy_charts_co2eq.json", "energy-charts", 4, 424.7, {900}),
        ("carbon/made_watttime_forecast.json", "watttime:CAISO_NORTH", 4, 475.546, {300}),
        ("price/energy_charts_price.json", "energy-charts", 24, 93.91, {3600}),
        ("price/octopus_agile_page.json", "octopus:C", 5, 214.7, {1800}),
        ("price/entsoe_a44_de_two_sequences.xml", "entsoe:DE", 48, 67.04, {3600}),
        ("price/entsoe_a44_be_omitted_tail.xml", "entsoe:BE", 216, None, {900, 3600}),
        ("price/entsoe_a44_es_60_to_15_min.xml", "entsoe:ES", 240, None, {3600, 900}),
        ("price/made_entsoe_no_data.xml", "entsoe:NL", 0, None, set()),
    ],
)
def test_recorded_responses_parse_to_contiguous_slots(
    api: StubApi, samples: Path, name: str, source: str, count: int, first: float | None, steps: set[int]
) -> None:
    api.handler = lambda request: {"token": "t"} if request.path == "/login" else (samples / name).read_bytes()
    slots = fetch_current_slots(api, **{name.partition("/")[0]: source})
    assert (len(slots), {slot.duration for slot in slots}) == (count, steps)
    assert first is None or slots[0].value == first
    assert all(previous.start + previous.duration == following.start for previous, following in pairwise(slots))


RATE = {"value_exc_vat": 1, "valid_from": format_timestamp(T), "valid_to": format_timestamp(T + 1800)}
RESPONSES = {
    ("carbon", "neso"): {"data": {"data": [build_neso_entry(T, 1, 2)]}},
    ("carbon", "energy-charts"): {"unix_seconds": [T, T + 900], "co2eq": [1, None], "co2eq_forecast": [1, 2]},
    ("carbon", "electricitymaps"): {"history": [{"datetime": format_timestamp(T), "carbonIntensity": 1}]},
    ("carbon", "watttime"): build_watttime_response() | {"token": "t"},
    ("price", "octopus:C"): {"results": [RATE], "next": None},
}


@pytest.mark.parametrize(("signal", "source"), RESPONSES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_mutated_json_response_yields_valid_events_or_service_error(
    monkeypatch: pytest.MonkeyPatch, api: StubApi, signal: str, source: str, data: st.DataObject
) -> None:
    seeds = [orjson.dumps(RESPONSES[signal, source])]
    body, publisher = data.draw(mutate_bytes(seeds) | mutate_json(seeds)), InMemoryPublisher()

    async def send_request(*_: Any, **__: Any) -> bytes:
        return body

    monkeypatch.setattr(ServiceClient, "send_request", send_request)
    with suppress(ServiceError):
        run_poller(api, publisher, **{signal: source})
    assert all(event["duration"] > 0 and abs(event[signal]) <= 1e9 for event in publisher.events)


@given(mutate_bytes([build_market_document(build_time_series_xml({1: 5, 3: -7}))]))
def test_mutated_price_document_is_parsed_or_rejected(document: bytes) -> None:
    with suppress(ServiceError):
        assert all(slot.duration > 0 for slot in parse_prices(parse_time_series(document)))


def test_price_document_with_entity_declaration_is_rejected() -> None:
    with pytest.raises(ServiceError, match="plain XML"):
        parse_time_series(b'<!DOCTYPE a [<!ENTITY e "x">]>' + build_market_document())
