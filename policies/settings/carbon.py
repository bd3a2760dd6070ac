"""Settings of the planner and the ledger."""

import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta

from policies.contract.events import QueuePath
from policies.contract.values import HOUR, MINUTE, Amount, Bytes, Duration, Name
from policies.settings.section import SettingsSection

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
QUARTER_HOURS_PER_DAY = 96
HORIZON_SLOTS = 512  # the length of a plan, in units of `planner.slot`
Currency = Annotated[str, Meta(pattern="^[A-Z]{3}$")]
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]


class ObjectiveSettings(SettingsSection, frozen=True, kw_only=True):
    """At equal weights, a 1% carbon reduction equals a 1% cost reduction. A weight of 0 disables that term."""

    carbon: Annotated[Amount, Meta(description="Weight of carbon emissions")] = 1.0
    cost: Annotated[Amount, Meta(description="Weight of electricity, node rental and transfer cost")] = 1.0


class TariffPeriod(SettingsSection, frozen=True, kw_only=True):
    """A price for a period in local time. If periods overlap, the last one applies."""

    price: Annotated[float, Meta(ge=-1e9, le=1e9, description="Per MWh, in the pool's currency")]
    days: Annotated[tuple[Weekday, ...], Meta(description="Days on which the period starts")] = WEEKDAYS
    start: Annotated[str, Meta(description='Local time on a quarter hour, such as "07:30"')] = "00:00"
    end: Annotated[str, Meta(description="Local time; on the next day if not after `start`")] = "24:00"

    def __post_init__(self) -> None:
        _parse_quarter_hour(self.start), _parse_quarter_hour(self.end)

    def list_quarter_hours(self) -> list[int]:
        """Return the indexes of the quarter hours in this period, counted from Monday 00:00."""
        first_quarter = _parse_quarter_hour(self.start)
        length = (_parse_quarter_hour(self.end) - first_quarter - 1) % QUARTER_HOURS_PER_DAY + 1
        starts = [WEEKDAYS.index(day) * QUARTER_HOURS_PER_DAY + first_quarter for day in self.days]
        return [(start + step) % (7 * QUARTER_HOURS_PER_DAY) for start in starts for step in range(length)]


def _parse_quarter_hour(text: str) -> int:
    if not (match := re.fullmatch(r"([01]?\d|2[0-3]|24(?=:00)):(00|15|30|45)", text)):
        raise ValueError(f'"{text[:20]}" is not a quarter of an hour: write it like "07:30"')
    return 4 * int(match[1]) + int(match[2]) // 15


class RegionSettings(SettingsSection, frozen=True, kw_only=True):
    latency_ms: Annotated[dict[Name, Amount], Meta(description="Network latency to each other region")] = {}
    pue: Annotated[float, Meta(ge=1, le=10, description="Power usage effectiveness: site power / IT power")] = 1.0
    egress_per_gb: Annotated[Amount, Meta(description="Price per GB transferred out of the region")] = 0.02
    egress_per_second: Annotated[Bytes, Meta(description="Bandwidth out of the region, in bytes per second")] = (
        125_000_000
    )
    timezone: Annotated[str, Meta(description='Time zone of `tariff`, such as "Europe/Berlin"')] = "UTC"
    tariff: Annotated[tuple[TariffPeriod, ...], Meta(description="Time-of-use prices that replace the price feed")] = ()
    check_units: Annotated[bool, Meta(description="Flag carbon that looks like kg/kWh, or prices per kWh")] = True

    def __post_init__(self) -> None:
        if self.egress_per_second == 0:
            raise ValueError("`egress_per_second` must be above 0")
        try:
            self.timezone == "UTC" or ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f'"{self.timezone}" is not a time zone: write one like "Europe/Berlin"') from None
        missing = set(range(7 * QUARTER_HOURS_PER_DAY)).difference(
            *(period.list_quarter_hours() for period in self.tariff)
        )
        if self.tariff and missing:
            day, quarter = divmod(min(missing), QUARTER_HOURS_PER_DAY)
            raise ValueError(
                f"the tariff has no price for {WEEKDAYS[day]} {quarter // 4:02}:{quarter % 4 * 15:02}: "
                "put a period with only a `price` first"
            )


class BudgetSettings(SettingsSection, frozen=True, kw_only=True):
    """A budget per UTC calendar month, for a queue and its descendants."""

    carbon_kg: Annotated[Amount | None, Meta(description="Monthly limit in kg of CO2e")] = None
    cost: Annotated[Amount | None, Meta(description="Monthly limit on electricity, node rental and transfer cost")] = (
        None
    )


class PlannerSettings(SettingsSection, frozen=True, kw_only=True):
    hold: Annotated[bool, Meta(description="Whether jobs may be deferred or paused for carbon and price")] = True
    slot: Annotated[Duration, Meta(description="Plan resolution; the horizon is 512 slots")] = 15 * MINUTE
    min_saving: Annotated[Share, Meta(description="Minimum relative saving for deferring a job")] = 0.02
    caution: Annotated[Share, Meta(description="Fraction of a small job's slack left unplanned")] = 0.05
    hedge: Annotated[Share, Meta(description="Fraction of the p90 - p50 spread added to forecasts")] = 0.1
    margin: Annotated[Duration, Meta(description="Safety margin before each deadline")] = 10 * MINUTE
    margin_share: Annotated[Share, Meta(description="Fraction of a job's runtime added to `margin`")] = 0.01
    wait_price: Annotated[Share, Meta(description="Cost of a 1 h wait, relative to an average job")] = 0.0016
    arrivals: Annotated[Weight, Meta(description="Fraction of expected arrivals that is planned for")] = 0.85
    crowding: Annotated[Weight, Meta(description="Slope of a slot's price in its planned load")] = 1.0
    price_step: Annotated[Share, Meta(description="Step size of shadow price updates")] = 0.1
    restart_price: Annotated[Weight, Meta(description="Minimum pause or move gain, in restart costs")] = 1.5
    restart: Annotated[Duration, Meta(description="Progress lost when a paused job restarts")] = 5 * MINUTE
    stale_after: Annotated[Duration, Meta(description="Age of its last value at which a feed is stale")] = 3 * HOUR
    intensity: Annotated[Literal["average", "marginal"], Meta(description="Preferred kind of intensity")] = "average"

    def __post_init__(self) -> None:
        if not 1 <= self.slot <= HOUR or HOUR % self.slot:
            raise ValueError('`slot` must divide an hour, such as "5m" or "15m"')


class CarbonSettings(SettingsSection, frozen=True, kw_only=True):
    """Top-level keys of the settings file."""

    objective: ObjectiveSettings = ObjectiveSettings()
    planner: PlannerSettings = PlannerSettings()
    regions: dict[Name, RegionSettings] = {}
    budgets: dict[QueuePath, BudgetSettings] = {}
    currency: Annotated[Currency | None, Meta(description="Of all costs; default: the first in a feed")] = None
    rates: Annotated[dict[Currency, Amount], Meta(description="Exchange rates: one unit in `currency`")] = {}

    def __post_init__(self) -> None:
        if self.rates and self.currency is None:
            raise ValueError("`rates` needs a `currency` to convert to")

    def get_region(self, name: str) -> RegionSettings:
        return self.regions.get(name, _DEFAULT_REGION)


_DEFAULT_REGION = RegionSettings()
