"""Grid files in the formats that market operators and carbon providers export."""

import asyncio
from pathlib import Path

import pytest

from policies.contract.values import HOUR, parse_time
from policies.errors import LowtideError
from streams.connectors.grid.feed import GridSlot
from streams.connectors.grid.files import FileFeed, read_grid_file
from tests.streams.connectors.test_import import SACCT, run_import

START = parse_time("2026-03-02T00:00:00Z")
ENTSOE = '"MTU (CET/CEST)","Day-ahead Price [EUR/MWh]","Currency","BZN|DE-LU"\n'
ENTSOE_2025 = (
    '"MTU (CET/CEST)","Area","Sequence","Day-ahead Price (EUR/MWh)","Intraday Period (CET/CEST)",'
    '"Intraday Price (EUR/MWh)"\n'
)
NORD_POOL = "Delivery Start (CET);Delivery End (CET);SE3 Price (SEK);SE4 Price (SEK)\n"
SMARD = (
    "Start date;End date;Germany/Luxembourg [€/MWh] Original resolutions;∅ DE/LU neighbours [€/MWh] Original "
    "resolutions;France [€/MWh] Original resolutions;DE/AT/LU [€/MWh] Original resolutions\n"
)
OASIS = "INTERVALSTARTTIME_GMT,INTERVALENDTIME_GMT,OPR_DT,OPR_HR,NODE,LMP_TYPE,MW,GROUP\n" + "".join(
    f"2026-03-02T00:00:00-00:00,2026-03-02T00:05:00-00:00,2026-03-01,17,{node},{component},{value},1\n"
    for node, component, value in (("NP15", "MCC", -2), ("NP15", "LMP", 31.5), ("SP15", "LMP", 20))
)


@pytest.fixture
def read_slots(tmp_path):
    def read_slots(text: str, region: str | None = None, signal: str = "price") -> list[GridSlot]:
        (tmp_path / "grid.csv").write_text(text)
        return read_grid_file(tmp_path / "grid.csv", region).signals[signal]

    return read_slots


@pytest.mark.parametrize(
    ("header", "cells", "value", "currency"),
    [
        ("Price (öre/kWh)", "85", 850, "SEK"),
        ("Price ¢/kWh", "85", 850, None),
        ("Hinta [snt/kWh]", "85", 850, "EUR"),
        ("price_ct_per_kwh", "8.5", 85, None),
        ("price per kWh", "0.085", 85, None),
        ("Price per kWh (GBP)", "0.085", 85, "GBP"),
        ("Unit price (p/kWh inc VAT)", "8.5", 85, "GBP"),
        ("SpotPriceDKK", "600", 600, "DKK"),
        ("Price (EUR/MWhe)", "85", 85, "EUR"),
        ("LBMP ($/MWHr)", "85", 85, "USD"),
        ("Price (DE-LU)", "85", 85, None),
        ("price", "8.5 ct/kWh", 85, None),
        ("price", "-€85.50", -85.5, "EUR"),
        ("price", "$0.085/kWh", 85, "USD"),
        ("price,unit", "0.085,EUR/kWh", 85, "EUR"),
        ("price,currency,unit", "0.41,PLN,kWh", 410, "PLN"),
        ("price,currency", "410,pln", 410, "PLN"),
        ("Price ($/MWh),currency", "85,AUD", 85, "AUD"),
        ("Price[Currency/MWh],Currency", "85,EUR", 85, "EUR"),
        ("carbon,price,unit", "300,0.085,EUR/kWh", 85, "EUR"),
        ("value,unit", "300,g/kWh\n2026-03-02T00:00Z,8.5,p/kWh", 85, "GBP"),
    ],
)
def test_price_unit_is_read_from_the_header_a_column_or_the_cell(read_slots, header, cells, value, currency):
    assert read_slots(f"time,{header}\n2026-03-02T00:00Z,{cells}\n") == [GridSlot(START, HOUR, value, currency)]


@pytest.mark.parametrize(
    ("header", "cells", "value"),
    [
        ("Direct CO2 (kg/MWh)", "60", 60),
        ("Emission factor [tCO2e/MWh]", "0.06", 60),
        ("carbon_kgco2_per_kwh", "0.06", 60),
        ("carbon_lifecycle_g_per_kwh,carbon_direct_g_per_kwh", "60,40", 60),
        ("MOER", "1000", 453.59237),
        ("carbon", "0.06 kg/kWh", 60),
        ("carbon,units", "1000,lbs_co2_per_mwh", 453.59237),
        ("GAS,CARBON_INTENSITY,LOW_CARBON,ZERO_CARBON,ZERO_CARBON_perc", "9000,60,17000,15500,50", 60),
        ("forecast,actual,index", "70,60,low", 60),
        ("Actual Carbon Intensity (gCO2/kWh),Forecast Carbon Intensity (gCO2/kWh),Index", "60,70,low", 60),
    ],
)
def test_carbon_is_converted_to_grams_per_kwh(read_slots, header, cells, value):
    assert read_slots(f"time,{header}\n2026-03-02T00:00Z,{cells}\n", signal="carbon") == [GridSlot(START, HOUR, value)]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("Price (mills/kWh)", "85", "'mills/kWh'"),
        ("price_mills_per_kwh", "85", "'mills/kwh'"),
        ("Price (EUR/therm)", "85", "'EUR/therm'"),
        ("price_per_therm", "85", "per therm"),
        ("Price (1000 EUR/MWh)", "85", "'1000 EUR/MWh'"),
        ("Price (EUR/MWh/day)", "85", "'EUR/MWh/day'"),
        ("price_mmbtu", "85", "'mmbtu'"),
        ("Price (doubloons)", "85", "'doubloons'"),
        ("Price (cents)", "85", "'cents'"),
        ("CO2 (mTCO2/h)", "85", "'mTCO2/h'"),
        ("CO2 (kg)", "85", "'kg'"),
        ("price", "85 EUR/therm", "line 2, column price: 'EUR/therm'"),
        ("price,unit", "85,EUR/kW", "line 2, column unit: 'EUR/kW'"),
        ("price,unit", "85,g/kWh", "not one of price"),
        ("Price (EUR/MWh),unit", "85,EUR/kWh", "different units"),
        ("price,currency", "85,EUR\n2026-03-02T01:00Z,85,PLN", "EUR and PLN"),
    ],
)
def test_unknown_or_conflicting_unit_is_rejected(read_slots, header, cells, message):
    with pytest.raises(LowtideError, match=message):
        read_slots(f"time,{header}\n2026-03-02T00:00Z,{cells}\n")


@pytest.mark.parametrize(
    ("text", "region", "expected"),
    [
        (ENTSOE + '"02.03.2026 01:00 - 02.03.2026 02:00","80.50","EUR"\n', None, (HOUR, 80.5, "EUR")),
        (
            ENTSOE_2025
            + '"02/03/2026 01:00:00 - 02/03/2026 01:15:00","BZN|DE-LU","Sequence Sequence 2","70","",""\n'
            + '"02/03/2026 01:00:00 - 02/03/2026 01:15:00","BZN|DE-LU","Sequence Sequence 1","80","",""\n',
            "DE",
            (900, 80, "EUR"),
        ),
        (NORD_POOL + "02.03.2026 01:00:00;02.03.2026 01:15:00;1 234,5;900\n", "se3", (900, 1234.5, "SEK")),
        ("Delivery Start (CET);SE3;SE4\n;Price (EUR);Price (EUR)\n02.03.2026 01:00;80;90\n", "SE4", (HOUR, 90, "EUR")),
        ("Elspot Prices in öre/kWh\n;Hours;SYS;SE3\n02.03.2026;00\xa0-\xa001;7,5;8,5\n", "SE3", (HOUR, 85, "SEK")),
        (SMARD + "Mar 2, 2026 1:00 AM;Mar 2, 2026 2:00 AM;80.5;70.5;60.5;-\n", "DE", (HOUR, 80.5, "EUR")),
        (SMARD + "Mar 2, 2026 1:00 AM;Mar 2, 2026 2:00 AM;80.5;70.5;60.5;-\n", "FR", (HOUR, 60.5, "EUR")),
        ("Datum;Anfang;Ende;Deutschland/Luxemburg [€/MWh]\n02.03.2026;01:00;01:15;8,5\n", None, (900, 8.5, "EUR")),
        (OASIS, "NP15", (300, 31.5, "USD")),
        ("Date,Hour Ending,Price,Time Zone\n2026-03-01,17,30,America/Los_Angeles\n", None, (HOUR, 30, None)),
        ("Date,Hour,price\n2026-03-02,0,30\n2026-03-02,1,31\n", None, (HOUR, 30, None)),
        ("Time (Europe/Helsinki),price\n2026-03-02 02:00,30\n", None, (HOUR, 30, None)),
        ("Time (UTC-5),price\n2026-03-01 19:00,30\n", None, (HOUR, 30, None)),
        ("Datetime (Local),Datetime (UTC),price\n2026-03-02 01:00,2026-03-02 00:00,30\n", None, (HOUR, 30, None)),
        ("time,price\n2026-03-02 00:00-00:30,30\n2026-03-02 00:30-01:00,31\n", None, (1800, 30, None)),
        ("time,price\n2026-03-02 00:00-07:00,30\n2026-03-02 07:00-24:00,31\n", None, (7 * HOUR, 30, None)),
        ("time,price\n2026-03-02 00:00 \u2013 00:59,30\n", None, (HOUR, 30, None)),
        ("time,price\n2026-03-02T00:00Z/2026-03-02T02:00Z,30\n", None, (2 * HOUR, 30, None)),
        ("time,price\n2026-03-01 19:00-05:00,30\n2026-03-01 20:00-05:00,31\n", None, (HOUR, 30, None)),
        ("Time Europe/Berlin,price\n2026-03-02 01-03,30\n", None, (2 * HOUR, 30, None)),
        ('Date,Auction (DE-LU)\n,"Price (EUR/MWh, EUR/tCO2)"\n2026-03-02T01:00+01:00,30\n', None, (HOUR, 30, "EUR")),
        ("time,price_de,price_fr\n2026-03-02,30,40\n", "FR", (HOUR, 40, None)),
        (",price\n2026-03-02 00:00:00+00:00,30\n", None, (HOUR, 30, None)),
    ],
)
def test_export_parses_to_expected_interval_and_price(read_slots, text, region, expected):
    assert read_slots(text, region)[0] == GridSlot(START, *expected)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (ENTSOE, ["{d} 01:00 - {d} 02:00,1", "{d} 02:00 - {d} 03:00,", "{d} 03:00 - {d} 04:00,2"]),
        (NORD_POOL, ["{d} 01:00;{d} 03:00;1", "{d} 03:00;{d} 04:00;2"]),
    ],
)
def test_spring_clock_change_leaves_no_gap(read_slots, header, rows):
    slots = read_slots(header + "\n".join(rows).format(d="29.03.2026"))
    start = parse_time("2026-03-29T00:00:00Z")
    assert [slot[:3] for slot in slots] == [(start, HOUR, 1), (start + HOUR, HOUR, 2)]


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "ranges",
    [
        ["01:00 - {d} 02:00", "02:00 - {d} 03:00", "02:00 - {d} 03:00", "03:00 - {d} 04:00"],
        ["01:00-02:00", "02:00-02:00", "02:00-03:00", "03:00-04:00"],
        ["01:00 - {d} 02:00 (CEST)", "02:00 (CEST) - {d} 02:00 (CET)", "02:00 (CET) - {d} 03:00", "03:00 - {d} 04:00"],
        ["01:00", "02:00", "02:00", "03:00"],
    ],
)
def test_autumn_clock_change_keeps_both_hours(read_slots, ranges, is_reversed):
    rows = [f"{{d}} {text},{index}\n".format(d="25.10.2026") for index, text in enumerate(ranges)]
    slots = read_slots(ENTSOE + "".join(reversed(rows) if is_reversed else rows))
    start = parse_time("2026-10-24T23:00:00Z")
    assert [slot[:3] for slot in slots] == [(start + index * HOUR, HOUR, index) for index in range(4)]


def test_wide_file_selects_region_column_and_treats_minus_one_as_missing(read_slots, tmp_path):
    text = "datetime,North Scotland,London\n2026-03-02T00:00,-1,190\n2026-03-02T00:30,12,191\n"
    assert read_slots(text, "north scotland", "carbon") == [GridSlot(START + 1800, 1800, 12)]
    feed = FileFeed(tmp_path / "grid.csv", "london", "carbon", "lifecycle")
    assert [slot.value for slot in asyncio.run(feed.fetch_range(START, START + HOUR))] == [190, 191]


@pytest.mark.parametrize(
    ("text", "region", "message"),
    [
        (NORD_POOL + "02.03.2026 01:00;02.03.2026 02:00;1;2\n", "SE", "regions SE3, SE4"),
        ("time,SE3,SE4\n2026-03-02,1,2\n", "SE3", "may hold carbon or price"),
        ("time,London,Wales\n2026-03-02,1,2\n", None, "--region"),
        ("time (IST),price\n2026-03-02 00:00,1\n", None, "does not identify a time zone"),
        ("time (CET),price\n2026-03-29 02:00,1\n", None, "line 2.*does not exist"),
        ("time (CET),price\n2026-10-25 02:00,1\n", None, "line 2.*occurs twice"),
        ("time,price\n2026-03-02 00:00-01:00,1\n", None, "range or a time with a UTC offset"),
        ("date,hour,price\n2026-03-02,1,1\n2026-03-02,2,1\n", None, "from 0 or from 1"),
    ],
)
def test_ambiguous_file_is_rejected_with_cause(read_slots, text, region, message):
    with pytest.raises(LowtideError, match=message):
        read_slots(text, region)


def test_column_of_another_zone_is_not_used(tmp_path):
    (path := tmp_path / "grid.csv").write_text("time,Carbon DE,Price DE,Price FR\n2026-03-02,400,80,60\n")
    assert read_grid_file(path, "FR").signals == {"price": [GridSlot(START, HOUR, 60)]}


def write_grid_file(path: Path, header: str, cells: str, hours: range = range(24)) -> list[str]:
    path.write_text(f"time,{header}\n" + "".join(f"2026-03-02T{hour:02}:00Z,{cells}\n" for hour in hours))
    return ["--grid", str(path)]


def test_import_uses_only_the_files_of_the_requested_region(tmp_path):
    germany = write_grid_file(tmp_path / "de.csv", "zone,carbon", "DE,400")
    france = write_grid_file(tmp_path / "fr.csv", "zone,carbon,price", "FR,40,10")
    prices = write_grid_file(tmp_path / "prices.csv", "area,price", "BZN|DE-LU,80")
    result, events = run_import(tmp_path, SACCT, *germany, *prices, *france, "--region", "DE")
    assert {event.get("carbon") or event["price"] for event in events if event["type"] == "grid"} == {400, 80}
    assert "fr.csv, which is for FR and not DE" in result.output
    assert "are for FR, but --region is DE" in run_import(tmp_path, SACCT, *france, "--region", "DE")[0].output


def test_import_rejects_conflicting_grid_files(tmp_path):
    flags = write_grid_file(tmp_path / "a.csv", "carbon", "400") + write_grid_file(tmp_path / "b.csv", "carbon", "40")
    result, events = run_import(tmp_path, SACCT, *flags)
    assert (events, "different carbon values for 2026-03-02T00:00:00Z" in result.output) == ([], True)


def test_coverage_counts_the_jobs_whose_run_has_values(tmp_path):
    carbon = write_grid_file(tmp_path / "carbon.csv", "carbon", "400", [0, 1, 2, 9, 10, 11])
    prices = write_grid_file(tmp_path / "prices.csv", "price", "80")
    output = run_import(tmp_path, SACCT, *carbon, *prices)[0].output
    assert "carbon of default, covering 66% of the jobs" in output
    assert "price of default, covering 100% of the jobs" in output


def test_import_fails_if_every_job_lies_in_a_gap(tmp_path):
    result, events = run_import(
        tmp_path, SACCT, *write_grid_file(tmp_path / "a.csv", "carbon", "400", [0, 1, 2, 20, 21])
    )
    assert (result.exit_code, events, "No carbon value covers any job" in result.output) == (1, [], True)
