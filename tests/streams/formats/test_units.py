import pytest

from streams.formats.units import UnitError, parse_unit


@pytest.mark.parametrize(
    ("text", "dimension", "scale", "currency"),
    [
        ("gCO₂eq/kWh", "carbon", 1, None),
        ("kg/MWh", "carbon", 1, None),
        ("kg CO2e per kWh", "carbon", 1000, None),
        ("tCO2/MWh", "carbon", 1000, None),
        ("lbs_co2_per_mwh", "carbon", 0.45359237, None),
        ("EUR / MWh", "price", 1, "EUR"),
        ("pln/MWH", "price", 1, "PLN"),
        ("£/kWh", "price", 1000, "GBP"),
        ("p/kWh", "price", 10, "GBP"),
        ("öre/kWh", "price", 10, "SEK"),
        ("¢/kWh", "price", 10, None),
        ("snt/kWh", "price", 10, "EUR"),
        ("euro cents/kWh", "price", 10, "EUR"),
        ("MiB", "bytes", 2**20, None),
        ("MB/s", "bytes/s", 1e6, None),
        ("Mb/s", "bytes/s", 125_000, None),
        ("mW", "watts", 1e-3, None),
        ("MW", "watts", 1e6, None),
        ("µs", "seconds", 1e-6, None),
    ],
)
def test_unit_has_its_dimension_scale_and_currency(text, dimension, scale, currency):
    unit = parse_unit(text, dimension)
    assert (unit.scale, unit.currency) == (pytest.approx(scale), currency)


@pytest.mark.parametrize("text", ["EUR/therm", "mills/kWh", "bulbs/MWh", "kEUR/MWh", "EUR/MW/h", "EUR/kW", ""])
def test_unknown_unit_is_rejected_by_name(text):
    with pytest.raises(UnitError, match=f"'{text}' is not a known unit"):
        parse_unit(text)


def test_unit_of_another_dimension_is_rejected():
    with pytest.raises(UnitError, match="'EUR/MWh' is not a unit of carbon intensity"):
        parse_unit("EUR/MWh", "carbon")
