"""A unit or a zone that a file states is applied or rejected, never ignored."""

from pathlib import Path

import pytest

from policies.contract.values import parse_time
from policies.errors import LowtideError
from streams.connectors.grid.feed import GridSlot
from streams.connectors.grid.files import read_grid_file
from streams.history.reading import read_history


def write_table(directory: Path, header: str, *rows: str) -> Path:
    path = directory / "table.csv"
    path.write_text("\n".join([header, *(f"2026-03-02 {hour:02}:00,{row}" for hour, row in enumerate(rows))]))
    return path


def read_first_slot(directory: Path, header: str, row: str, region: str | None = None) -> GridSlot:
    [slots] = read_grid_file(write_table(directory, header, row, row), region).signals.values()
    return slots[0]


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("time,price (GBp/kWh)", "8.5", (85, "GBP")),
        ("time,price (GBP/kWh)", "0.085", (85, "GBP")),
        ("time,price (NOK øre/kWh)", "85", (850, "NOK")),
        ("time,price (p/kWh)", "8.5p", (85, "GBP")),
        ("time,price per kWh", "8.5p", (85, "GBP")),
        ("time,price (/kWh),currency", "8.5,ct", (85, None)),
        ("time,price,price_units", "8.5,ct/kWh", (85, None)),
        ("time,price,unit_of_measure", "8.5,ct/kWh", (85, None)),
        ("time,price,enhet", "85,öre/kWh", (850, "SEK")),
        ("time,price,ccy", "410,PLN", (410, "PLN")),
        ("Unit: ct/kWh\ntime,price", "8.5", (85, None)),
    ],
)
def test_a_stated_unit_is_applied(tmp_path: Path, header: str, row: str, expected: tuple[float, str | None]) -> None:
    assert read_first_slot(tmp_path, header, row)[2:] == expected


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("time,price (ct/kWh),note", "0.085 €,x", "different units"),
        ("time,carbon (g/kWh)", "0.4 kg", "different units"),
        ("time,price (EUR/kWh),unit", "8.5,ct", "different units"),
        ("time,price_milli_eur_per_kwh", "85", "milli eur"),
        ("time,price thousand EUR/MWh", "85", "thousand EUR"),
        ("# unit: groszy/kWh\ntime,price", "85", "groszy/kWh"),
        ("time,DE,FR", "80.5,61.25", "may hold carbon or price"),
        ("time (Pacific Standard Time),price", "85", "does not identify a time zone"),
        ("time (MSK),price", "85", "does not identify a time zone"),
    ],
)
def test_ambiguous_unit_or_zone_is_rejected(tmp_path: Path, header: str, row: str, message: str) -> None:
    with pytest.raises(LowtideError, match=message):
        read_first_slot(tmp_path, header, row, "DE")


@pytest.mark.parametrize(
    ("zone", "offset"),
    [("Berlin", "+01:00"), ("New York time", "-05:00"), ("Etc/GMT+5", "-05:00"), ("Pacific", "-08:00")],
)
def test_a_zone_in_the_header_is_applied(tmp_path: Path, zone: str, offset: str) -> None:
    assert read_first_slot(tmp_path, f"time ({zone}),price", "85").start == parse_time(f"2026-03-02T00:00:00{offset}")


def test_a_load_metric_may_have_its_own_unit_column(tmp_path: Path) -> None:
    path = write_table(tmp_path, "time,host,rss,rss_unit,threads", "a,512,MiB,3", "a,1,GiB,4")
    values = {series.metric: series.values.tolist() for series in read_history(path).series}
    assert values == {"rss": [2**29, 2**30], "threads": [3, 4]}


def test_a_temperature_in_c_is_not_read_as_cents(tmp_path: Path) -> None:
    [series] = read_history(write_table(tmp_path, "time,host,temperature", "a,50 C", "a,51 C")).series
    assert series.values.tolist() == [50, 51]


def test_a_mode_label_separates_series(tmp_path: Path) -> None:
    path = tmp_path / "modes.csv"
    rows = [f"2026-03-02 00:0{minute},a,{cells}" for minute in range(5) for cells in ("user,0.5", "system,0.25")]
    path.write_text("\n".join(["time,host,mode,cpu", *rows]))
    first_values = {series.name: series.values[0] for series in read_history(path).series}
    assert first_values == {"a/mode=user": 0.5, "a/mode=system": 0.25}


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("time,host,used,free,unit", ("a,900,800,MiB", "a,1,2,GiB"), "several units"),
        ("time,host,used,unit", ("a,900,pages", "a,1,blocks"), "'pages' is not a known unit"),
        ("time,host,cpu", ("a,50%", "a,40"), "line 3: cpu has no %"),
    ],
)
def test_ambiguous_load_units_are_rejected(tmp_path: Path, header: str, rows: tuple[str, ...], message: str) -> None:
    with pytest.raises(LowtideError, match=message):
        read_history(write_table(tmp_path, header, *rows))
