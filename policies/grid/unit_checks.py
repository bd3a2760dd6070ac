"""Detects feeds whose values are implausible in gCO2e/kWh or in currency per MWh."""

from policies.contract.values import DAY
from policies.grid.interval_series import IntervalSeries

MAX_KG_PER_KWH = 1.5  # above lignite
MAX_GRAMS_PER_KWH = 2_500.0
MIN_FOSSIL_GRAMS_PER_KWH = 150.0  # a grid that reaches this does not fall below 1.5 g/kWh
MAX_PRICE_PER_KWH = 1.5
PRICE_WINDOW_SECONDS = 2 * DAY  # a wholesale price can stay near 0 for hours


def check_carbon_unit(region: str, values: IntervalSeries, highest_value: float) -> str | None:
    """Return a warning if the last of `values` is not plausible in gCO2e/kWh."""
    value = values.values[-1]
    is_fraction = value < MAX_KG_PER_KWH and not value.is_integer()  # feeds that round to whole grams can give 0 or 1
    if is_fraction and not MAX_KG_PER_KWH <= highest_value < MIN_FOSSIL_GRAMS_PER_KWH:
        return f"the carbon of {region} is {value:g}, which looks like kg/kWh: `carbon` is in g/kWh"
    if value > MAX_GRAMS_PER_KWH:
        return f"the carbon of {region} is {value:g}, which is above any grid's: `carbon` is in g/kWh"
    return None


def check_price_unit(region: str, values: IntervalSeries) -> str | None:
    """Return a warning if no price in the last `PRICE_WINDOW_SECONDS` of `values` is plausible per MWh."""
    window = values.find_overlapping(values.ends[-1] - PRICE_WINDOW_SECONDS, values.ends[-1])
    return check_highest_price(region, max(map(abs, values.values[window.start : window.stop])))


def check_highest_price(region: str, highest_price: float) -> str | None:
    if highest_price < MAX_PRICE_PER_KWH and highest_price % 1:
        return f"the price of {region} is at most {highest_price:g}, which looks like one per kWh: `price` is per MWh"
    return None
