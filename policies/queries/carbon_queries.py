"""Queries of the savings ledger and of each region's grid forecast."""

import math
from collections import defaultdict

from msgspec.structs import asdict, replace

from policies.accounting.ledger import get_total_cost, split_key, sum_accounts
from policies.accounting.saving_limits import describe_saving_limits, is_saving_small
from policies.contract.values import DAY, HOUR, format_time
from policies.grid.interval_series import Floats
from policies.grid.objective_forecast import RegionalSignal
from policies.grid.store import SIGNALS
from policies.queries.read_models.carbon import (
    BASELINE_DESCRIPTION,
    BudgetUsage,
    GridSignalSeries,
    RegionGridForecast,
    SavingsGroupTotals,
    SavingsReport,
    SavingsTotals,
)
from policies.queries.read_models.common import OMITTED
from policies.scheduler.cycle import Scheduler
from policies.settings.carbon import HORIZON_SLOTS
from policies.state.accounting_records import LedgerAccount, add_account

FORECAST_HOURS = 48
PAST_HOURS = 12
FLAT_GRID_WINDOW_SECONDS = 7 * DAY
LEDGER_KEY_FIELDS = ("month", "queue", "region")


def summarize_account(account: LedgerAccount) -> SavingsTotals:
    cost, carbon_covered_kwh = get_total_cost(account), account.kwh - account.no_carbon_kwh
    carbon_saved_kg, cost_saved = account.baseline_carbon_kg - account.carbon_kg, account.baseline_cost - cost
    modelled_kwh = account.kwh - account.stated_kwh - account.measured_kwh
    marginal_kwh = account.marginal_kwh
    return SavingsTotals(
        jobs=account.jobs,
        energy_kwh=account.kwh,
        carbon_kg=account.carbon_kg,
        baseline_carbon_kg=account.baseline_carbon_kg,
        carbon_saved_kg=carbon_saved_kg,
        carbon_saved_pct=_compute_percent(carbon_saved_kg, account.baseline_carbon_kg),
        carbon_lost_kg=account.carbon_lost_kg,
        cost=cost,
        energy_cost=account.energy_cost,
        node_cost=account.node_cost,
        transfer_cost=account.transfer_cost,
        baseline_cost=account.baseline_cost,
        cost_saved=cost_saved,
        cost_saved_pct=_compute_percent(cost_saved, account.baseline_cost),
        cost_lost=account.cost_lost,
        currency=account.currency,
        power=_join_labels(
            account.kwh, stated=account.stated_kwh, measured=account.measured_kwh, modelled=modelled_kwh
        ),
        intensity=_join_labels(account.kwh, average=carbon_covered_kwh - marginal_kwh, marginal=marginal_kwh),
        no_carbon_kwh=account.no_carbon_kwh,
        no_price_kwh=account.no_price_kwh,
        late_jobs=account.late_jobs,
        understated_jobs=account.understated_jobs,
        core_hours=account.core_hours,
        gpu_hours=account.gpu_hours,
        measured_share=min(account.measured_kwh / account.kwh, 1.0) if account.kwh > 1e-12 else None,
        slowing_saved_kwh=account.slowing_saved_kwh,
        slowing_saved_kg=account.slowing_saved_kg,
        slowing_saved_cost=account.slowing_saved_cost,
    )


def _compute_percent(value: float, total: float) -> float | None:
    return 100 * value / abs(total) if abs(total) > 1e-12 else None


def _join_labels(total_kwh: float, **kwh_by_label: float) -> str | None:
    """Return the labels that cover more than a millionth of `total_kwh`, joined by "and"."""
    return " and ".join(label for label, kwh in kwh_by_label.items() if kwh > 1e-6 * total_kwh) or None


def build_savings_report(
    scheduler: Scheduler, now: float, accounts: dict[str, LedgerAccount] | None = None
) -> SavingsReport:
    """Return the totals of `accounts`, overall and by month, queue and region. The default is the whole ledger."""
    accounting = scheduler.accounting
    accounts = accounting.ledger.compute_lines(now) if accounts is None else accounts
    total = sum_accounts(accounts)
    report = SavingsReport(
        **asdict(summarize_account(total)),
        pool=scheduler.state.name,
        baseline=BASELINE_DESCRIPTION,
        months=_group_accounts(accounts, "month"),
        queues=_group_accounts(accounts, "queue"),
        regions=_group_accounts(accounts, "region"),
        budgets=[BudgetUsage(**usage) for usage in accounting.budgets.describe_usage(now)],
    )
    if is_saving_small(report.carbon_saved_pct, report.cost_saved_pct):
        regions = {split_key(key)[2] for key in accounts}
        regions |= {node.region for node in scheduler.state.schedulable_nodes.values()}
        report.limits = describe_saving_limits(total, accounting.store, regions, now - FLAT_GRID_WINDOW_SECONDS, now)
    return report


def _group_accounts(accounts: dict[str, LedgerAccount], field: str) -> list[SavingsGroupTotals]:
    """Return the totals for each value of `field`, which is one of `LEDGER_KEY_FIELDS`."""
    totals, index = defaultdict[str, LedgerAccount](LedgerAccount), LEDGER_KEY_FIELDS.index(field)
    for key, account in accounts.items():
        add_account(totals[split_key(key)[index]], account)
    lines = []
    for name, total in sorted(totals.items()):
        line = SavingsGroupTotals(**asdict(summarize_account(total)), month=OMITTED, queue=OMITTED, region=OMITTED)
        lines.append(replace(line, **{field: name}))
    return lines


def build_grid_forecast(scheduler: Scheduler, now: float, region: str) -> RegionGridForecast | None:
    """Return the carbon and price of `region` for `FORECAST_HOURS`, or None if it has no grid data.

    A signal without a fresh feed is None.
    """
    store, forecasts = scheduler.accounting.store, scheduler.planner.forecasts
    if forecasts is None or region not in store.list_regions():
        return None
    slot_seconds = scheduler.settings.planner.slot
    start_time, step_count = (
        now // slot_seconds * slot_seconds,
        min(int(FORECAST_HOURS * HOUR / slot_seconds), HORIZON_SLOTS),
    )
    past_step_count, limits = int(PAST_HOURS * HOUR / slot_seconds), store.limits.get(region)
    signals, notes = [], []
    for name in SIGNALS:
        series, past = RegionalSignal(name, [region], store, forecasts, now), []
        if source := store.select_source(name, region, now, store.select_intensity_kind(now)):
            past_start_time = start_time - past_step_count * slot_seconds
            means = source.feed.values.compute_means(past_start_time, slot_seconds, past_step_count)
            past = _to_nullable_list(means * (source.rate or 1))
        signals.append(_build_signal_forecast(name, series, step_count, past))
        if note := series.exclusion_reasons[0] or store.unit_warnings.get((name, region)):
            notes.append(note)
    return RegionGridForecast(
        region=region,
        issued=format_time(now),
        start=format_time(start_time),
        step_seconds=slot_seconds,
        steps=step_count,
        carbon=signals[0],
        price=signals[1],
        power_limit=_to_nullable_list(limits.compute_means(start_time, slot_seconds, step_count)) if limits else None,
        notes=notes,
    )


def _to_nullable_list(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.round(3).tolist()]


def _build_signal_forecast(
    name: str, series: RegionalSignal, step_count: int, past: list[float | None]
) -> GridSignalSeries | None:
    if (forecast := series.forecasts.get(0)) is None:
        return None
    p10, p50, p90 = (forecast.quantiles[:, :step_count] * series.rates[0]).round(3).tolist()
    fallback_model = "ridge" if forecast.is_modelled else "feed, then its worst value"
    return GridSignalSeries(
        now=p50[0],
        model="feed" if forecast.known_step_count >= step_count else fallback_model,
        known_steps=min(forecast.known_step_count, step_count),
        past=past,
        p10=p10,
        p50=p50,
        p90=p90,
        intensity=series.units[0] if name == "carbon" else OMITTED,
        currency=series.units[0] if name == "price" else OMITTED,
    )
