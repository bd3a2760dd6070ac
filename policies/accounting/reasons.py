"""Formats the carbon and cost estimates in the reasons of decisions."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from policies.accounting.ledger import get_total_cost
from policies.contract.values import DAY, format_duration
from policies.grid.objective_forecast import ObjectiveForecast
from policies.state.accounting_records import LedgerAccount
from policies.state.records import Job


class RunEstimate(NamedTuple):
    """The mean intensity and price of a run, and its totals. A field is None if no fresh feed covers it."""

    region: str
    start: float
    intensity: float | None
    price: float | None
    carbon_kg: float | None
    cost: float | None


def estimate_run(objective: ObjectiveForecast, pieces: list[tuple[int, float, float]], kilowatts: float) -> RunEstimate:
    """Return the estimate for a run of `kilowatts`.

    Each of `pieces` is a region index, a start slot and an end slot.
    """
    means: list[float | None] = []
    totals: list[float | None] = []
    for signal in (objective.carbon, objective.price):
        weighted_sum = total = slot_count = 0.0
        for region, start, stop in pieces:
            if (mean := signal.compute_mean(region, start - objective.first_slot, stop - objective.first_slot)) is None:
                slot_count = 0.0
                break
            weighted_sum, slot_count = weighted_sum + mean * (stop - start), slot_count + stop - start
            total += mean * (stop - start) * objective.pues[region]
        means.append(weighted_sum / slot_count if slot_count else None)
        totals.append(total * kilowatts * objective.slot_seconds / 3600 / 1000 if slot_count else None)
    return RunEstimate(
        objective.regions[pieces[0][0]], pieces[0][1] * objective.slot_seconds, means[0], means[1], totals[0], totals[1]
    )


@lru_cache(1024)
def _format_utc_time(time: int, includes_date: bool) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M UTC" if includes_date else "%H:%M UTC")


def format_clock_time(time: float, now: float) -> str:
    return _format_utc_time(round(time), time - now >= DAY * 0.75)


def format_watts(watts: float) -> str:
    return f"{watts / 1000:,.1f} kW" if watts >= 10_000 else f"{watts:,.0f} W"


def format_carbon(kg: float) -> str:
    if abs(kg) >= 1:
        return f"{kg:,.1f} kg"
    return f"{kg * 1000:.0f} g" if abs(kg) >= 0.01 else f"{kg * 1000:.2g} g"


def format_money(amount: float, currency: str | None) -> str:
    number = f"{amount:,.2f}" if abs(amount) >= 0.1 else f"{amount:.4f}"
    return f"{number} {currency}" if currency else f"{number} in cost"


def format_rates(objective: ObjectiveForecast, run: RunEstimate) -> str:
    """Return text such as "212 gCO2e/kWh and 41 EUR/MWh" for `run`, omitting an objective with no weight."""
    index, parts = objective.index[run.region], []
    if run.intensity is not None and objective.carbon_weight:
        parts.append(f"{run.intensity:.0f} gCO2e/kWh{' (marginal)' * (objective.carbon.units[index] == 'marginal')}")
    if run.price is not None and objective.cost_weight:
        unit = objective.price.units[index]
        parts.append(f"{run.price:.4g} {unit}/MWh" if unit else f"{run.price:.4g} per MWh")
    return " and ".join(parts)


def compute_savings(
    objective: ObjectiveForecast, plan: RunEstimate, alternative: RunEstimate
) -> tuple[float | None, float | None]:
    """Return the kg and the cost that `plan` saves relative to `alternative`; None where not comparable."""
    plan_index, alternative_index = objective.index[plan.region], objective.index[alternative.region]
    carbon, cost = (
        other - planned
        if planned is not None and other is not None and signal.units[plan_index] == signal.units[alternative_index]
        else None
        for signal, planned, other in (
            (objective.carbon, plan.carbon_kg, alternative.carbon_kg),
            (objective.price, plan.cost, alternative.cost),
        )
    )
    return carbon, cost


def format_savings(objective: ObjectiveForecast, plan: RunEstimate, alternative: RunEstimate) -> str:
    """Return text such as "saves about 1.2 kg and adds 0.04 EUR" for `plan` relative to `alternative`."""
    carbon, cost = compute_savings(objective, plan, alternative)
    parts = []
    if carbon and abs(carbon) > 1e-6:
        parts.append(f"saves about {format_carbon(carbon)}" if carbon > 0 else f"emits {format_carbon(-carbon)} more")
    if cost and abs(cost) > 5e-5:
        money = format_money(abs(cost), objective.price.units[objective.index[plan.region]])
        parts.append(f"saves about {money}" if cost > 0 else f"adds {money}")
    return " and ".join(parts).replace("and saves about", "and") if carbon and carbon > 0 else " and ".join(parts)


def get_deferral_code(objective: ObjectiveForecast, plan: RunEstimate, alternative: RunEstimate) -> str:
    """Return the objective that `plan` improves most over `alternative`, or `capacity` if it improves none."""
    shares = [
        weight * (saving or 0) / (abs(reference or 0) + 1e-12)
        for weight, saving, reference in zip(
            (objective.carbon_weight, objective.cost_weight),
            compute_savings(objective, plan, alternative),
            (alternative.carbon_kg, alternative.cost),
            strict=True,
        )
    ]
    return "capacity" if max(shares) < 0.005 else "carbon" if shares[0] >= shares[1] else "price"


def describe_deferral(
    objective: ObjectiveForecast, job: Job, now: float, plan: RunEstimate, alternative: RunEstimate, end: float
) -> tuple[str, str]:
    """Return the code and reason for deferring `job` to `plan`, which ends at `end`, from `alternative`."""
    code, start = get_deferral_code(objective, plan, alternative), format_clock_time(plan.start, now)
    if code == "capacity":
        rate = f", at {text}" if (text := format_rates(objective, plan)) else ""
        reason = f"It is planned in {plan.region} from {start}{rate}: better slots are reserved for other jobs"
    else:
        region_suffix = "" if alternative.region == plan.region else f" in {alternative.region}"
        baseline_start = "now" if alternative.start <= now + 1 else f"from {format_clock_time(alternative.start, now)}"
        reason = (
            f"{plan.region} is forecast at {format_rates(objective, plan)} from {start}, "
            f"against {format_rates(objective, alternative)}{region_suffix} if it ran {baseline_start}: "
            f"waiting {format_savings(objective, plan, alternative) or 'gains little'}"
        )
    if job.deadline is not None:
        reason += f"; that still leaves {format_duration(max(job.deadline - end, 0))} before the deadline"
    elif job.max_delay is not None:
        reason += f"; that is within its max_delay of {format_duration(job.max_delay)}"
    return code, f"{reason}. {objective.describe_exclusions(job.regions)}".strip()


def describe_pause(objective: ObjectiveForecast, now: float, plan: RunEstimate | None, current: RunEstimate) -> str:
    if plan is None:
        return f"Its capacity in {current.region} is needed by jobs with less slack."
    action = (
        f"It moves to {plan.region}"
        if plan.start <= now + 1
        else f"It resumes in {plan.region} from {format_clock_time(plan.start, now)}"
    )
    if get_deferral_code(objective, plan, current) == "capacity":
        return f"{action}, since its capacity in {current.region} is needed by jobs with less slack or larger savings."
    return (
        f"{action}, forecast at {format_rates(objective, plan)} for the rest of its work, "
        f"against {format_rates(objective, current)} "
        f"if it stayed: that {format_savings(objective, plan, current) or 'gains little'}."
    )


def describe_usage(total: LedgerAccount) -> str:
    """Return a sentence describing the usage `total` of an ended job; empty without energy or grid data."""
    if not total.kwh or total.no_carbon_kwh >= total.kwh <= total.no_price_kwh:
        return ""
    parts = []
    if total.no_carbon_kwh < total.kwh:
        parts.append((f"{format_carbon(total.carbon_kg)} of CO2e", format_carbon(total.baseline_carbon_kg)))
    if total.no_price_kwh < total.kwh:
        parts.append(
            (format_money(get_total_cost(total), total.currency), format_money(total.baseline_cost, total.currency))
        )
    actual, baseline = (" and ".join(side) for side in zip(*parts, strict=True))
    text = f"It used {total.kwh:.3g} kWh, {actual}, against {baseline} with no deferral or change of region."
    if kwh := total.slowing_saved_kwh:
        text += f" Its GPU power limits {'saved' if kwh > 0 else 'added'} an estimated {abs(kwh):.3g} kWh."
    return text
