import numpy as np
import pytest

from policies.planner.solver.arrays import PERIOD_SLOTS, JobArrays
from policies.planner.solver.arrivals import ArrivalForecast


def compute_hourly_forecast(hourly_job_counts: list[int]) -> list[float]:
    """Return the forecast work for each future hour, after `hourly_job_counts` one-hour jobs arrived."""
    arrivals, jobs = ArrivalForecast(24 * PERIOD_SLOTS), JobArrays.create_empty(max(hourly_job_counts), 1)
    jobs.rows["runtime"], jobs.kilowatts[:] = PERIOD_SLOTS, 1
    for hour, count in enumerate(hourly_job_counts):
        if count:
            arrivals.record_arrivals(jobs, np.arange(count), hour * PERIOD_SLOTS)
        arrivals.sample_jobs(hour * PERIOD_SLOTS, 1, share=1)
    rows = arrivals.forecast_jobs.rows[arrivals.forecast_jobs.rows["ready"] >= len(hourly_job_counts)]
    return np.bincount(rows["ready"].astype(int) - len(hourly_job_counts), rows["weight"] * rows["runtime"]).tolist()


def test_constant_arrival_rate_is_extrapolated() -> None:
    assert compute_hourly_forecast([3] * 96) == pytest.approx([3] * 47, rel=0.05)


def test_forecast_has_daily_seasonality() -> None:
    expected = compute_hourly_forecast([4 * (10 <= hour % 24 < 15) for hour in range(120)])
    assert expected[12] > 4 * expected[0]


def test_forecast_of_burst_decays() -> None:
    expected = compute_hourly_forecast([2] * 120 + [10] * 6)
    assert expected[0] > 1.1 * expected[24] > 1.1 * 2


def test_single_burst_produces_no_forecast() -> None:
    assert compute_hourly_forecast([500, 0, 0]) == []
