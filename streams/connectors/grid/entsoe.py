"""Day-ahead prices from the ENTSO-E Transparency Platform."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from policies.contract.convert import suggest_closest_match
from policies.contract.values import DAY, HOUR, MINUTE
from policies.errors import SettingsError
from streams.connectors.grid.feed import (
    GridSlot,
    ProviderFeed,
    check_zone,
    format_timestamp,
    parse_response_unit,
    parse_timestamp,
)
from streams.connectors.http_client import ServiceClient, ServiceError

PAGE_SIZE = 100
MAX_PAGES = 20
MAX_SLOTS = 100_000
MAX_DOCUMENT_BYTES = 16 * 2**20

EIC_CODES = {
    "AT": "10YAT-APG------L",
    "BE": "10YBE----------2",
    "CH": "10YCH-SWISSGRIDZ",
    "CZ": "10YCZ-CEPS-----N",
    "DE": "10Y1001A1001A82H",
    "DE-LU": "10Y1001A1001A82H",
    "DK1": "10YDK-1--------W",
    "DK2": "10YDK-2--------M",
    "ES": "10YES-REE------0",
    "FI": "10YFI-1--------U",
    "FR": "10YFR-RTE------C",
    "NL": "10YNL----------L",
    "NO1": "10YNO-1--------2",
    "NO2": "10YNO-2--------T",
    "PL": "10YPL-AREA-----S",
    "PT": "10YPT-REN------W",
    "SE1": "10Y1001A1001A44P",
    "SE2": "10Y1001A1001A45N",
    "SE3": "10Y1001A1001A46L",
    "SE4": "10Y1001A1001A47J",
}


class EntsoeFeed(ProviderFeed):
    """Day-ahead price feed. `zone` is a key of `EIC_CODES`, or an EIC code."""

    poll_interval_seconds = 30 * MINUTE

    def __init__(self, client: ServiceClient, zone: str, token: str) -> None:
        area = EIC_CODES.get(zone.upper(), zone)
        if not re.fullmatch(r"\d\dY[A-Z0-9-]{13}", area):
            hint = suggest_closest_match(zone, [name.lower() for name in EIC_CODES])
            raise SettingsError(f'name a bidding zone, as in "entsoe:FR", or give its 16-character EIC code{hint}')
        self._client = client
        self._query = {"securityToken": token, "documentType": "A44", "in_Domain": area, "out_Domain": area}
        self._query["contract_MarketAgreement.type"] = "A01"

    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        period = {"periodStart": start, "periodEnd": end + HOUR}
        query = self._query | {name: format_timestamp(time, "%Y%m%d%H00") for name, time in period.items()}
        series: list[Element] = []
        for page in range(MAX_PAGES):
            page_series = parse_time_series(
                await self._client.send_request("/api", query | {"offset": str(page * PAGE_SIZE)})
            )
            for element in page_series:
                check_zone("ENTSO-E", self._query["in_Domain"], _get_text(element, "in_Domain.mRID"))
            series += page_series
            if len(page_series) < PAGE_SIZE:
                return parse_prices(series)
        raise ServiceError(f"ENTSO-E returned more than {MAX_PAGES} pages for one range.")


def parse_time_series(document: bytes) -> list[Element]:
    # Bytes that are decoded here cannot hide an entity declaration in another encoding.
    text = document[:MAX_DOCUMENT_BYTES].decode("utf-8-sig", "replace")
    try:
        if "<!DOCTYPE" in text:
            raise ValueError
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError):
        raise ServiceError("ENTSO-E returned a response that is not plain XML.") from None
    if root.tag.endswith("Publication_MarketDocument"):
        return root.findall("{*}TimeSeries")
    if "No matching data" in root.findtext("{*}Reason/{*}text", ""):
        return []
    raise ServiceError("ENTSO-E rejected the request: check the token and the zone.")


def parse_prices(series: list[Element]) -> list[GridSlot]:
    """Return the price slots of `series`, sorted by start. Only auction sequence 1, the coupled auction, is read."""
    periods: dict[tuple[float, float], list[GridSlot]] = {}
    remaining_slot_count = MAX_SLOTS
    try:
        for element in series:
            if element.findtext("{*}classificationSequence_AttributeInstanceComponent.position", "1").strip() != "1":
                continue
            for period in element.findall("{*}Period"):
                start, end = (parse_timestamp(_get_text(period, "timeInterval", name)) for name in ("start", "end"))
                slots = list(_parse_period(element, period, start, end, remaining_slot_count))
                remaining_slot_count -= len(slots)
                periods[start, end] = max(slots, periods.get((start, end), []), key=len)  # keep the finer resolution
    except ValueError:
        raise ServiceError("ENTSO-E returned a price document that does not match its schema.") from None
    return sorted(slot for slots in periods.values() for slot in slots)


def _parse_period(
    series: Element, period: Element, start: float, end: float, max_slot_count: int
) -> Iterator[GridSlot]:
    resolution = re.fullmatch(r"PT([1-9]\d{0,3})([MH])", _get_text(period, "resolution"))
    if not resolution:
        raise ValueError
    step_seconds = int(resolution[1]) * (MINUTE if resolution[2] == "M" else HOUR)
    if end - start > 400 * DAY or (slot_count := int((end - start) // step_seconds)) > max_slot_count:
        raise ValueError
    prices_by_position = {
        int(_get_text(point, "position")): float(_get_text(point, "price.amount"))
        for point in period.findall("{*}Point")
    }
    omits_repeats, currency = _get_text(series, "curveType") == "A03", _get_text(series, "currency_Unit.name") or None
    energy_unit = _get_text(series, "price_Measure_Unit.name") or "MWH"
    scale = parse_response_unit("ENTSO-E", f"currency/{energy_unit}", "price").scale
    price = None
    for index in range(slot_count):  # curve type A03 omits a price that equals the previous one
        if (price := prices_by_position.get(index + 1, price if omits_repeats else None)) is not None:
            yield GridSlot(start + index * step_seconds, step_seconds, price * scale, currency)


def _get_text(element: Element, *path: str) -> str:
    return element.findtext("/".join(f"{{*}}{name}" for name in path), "").strip()
