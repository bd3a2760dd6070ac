"""Day-ahead carbon intensity against DACF's published forecasts: `python -m benchmarks.grid_forecast`.

Each day of the second half of 2021 is forecast at midnight UTC, from the days of that file before it. The first
two days are history only, for DACF too.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from forecasting.grid import GridForecaster
from forecasting.grid.series import DAY_HOURS, Floats
from streams.runtime.text import format_table

DAY_AHEAD_MARKETS = {"CISO": "US-CAL-CISO", "DE": "DE", "ERCO": "US-TEX-ERCO"}
# Hours of prices that are published by midnight UTC. California and Texas have tomorrow's, and Germany today's.
PUBLISHED_PRICE_HOURS = {"CISO": 31, "DE": 22, "ERCO": 29}
WARM_UP_HOURS = 2 * DAY_HOURS


def forecast_day_ahead(
    region: str, start: float, actual: Floats, prices: Floats | None = None, provider: Floats | None = None
) -> Floats:
    model, days = GridForecaster(), []
    for now in range(WARM_UP_HOURS, len(actual), DAY_HOURS):
        covariates = (
            None if prices is None else prices[: now + PUBLISHED_PRICE_HOURS[region]],
            None if provider is None else provider[: now + DAY_HOURS],
        )
        days.append(model.carbon(region, start, actual[:now], DAY_HOURS, *covariates)[1])
    return np.concatenate(days)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", type=Path, default=Path("../shared"))
    directory = parser.parse_args().shared / "data/grid"
    markets, scores = pd.read_parquet(directory / "grid_hourly.parquet"), {}
    for region, rows in pd.read_parquet(directory / "dacf_day_ahead_2021h2.parquet").groupby("region"):
        first_time = rows.time_utc.iloc[0]
        actual, dacf = rows.actual_g_per_kwh.to_numpy(), rows.forecast_g_per_kwh.to_numpy()
        market = markets[(markets.region == DAY_AHEAD_MARKETS.get(str(region))) & (markets.time_utc >= first_time)]
        start, prices = first_time.timestamp(), market.price_usd_per_mwh.to_numpy() if len(market) else None
        forecasts = {
            "Yesterday": actual[WARM_UP_HOURS - DAY_HOURS : -DAY_HOURS],
            "DACF": dacf[WARM_UP_HOURS:],
            "History alone": forecast_day_ahead(str(region), start, actual),
            "With day-ahead prices": forecast_day_ahead(str(region), start, actual, prices),
            "With prices, and DACF as provider": forecast_day_ahead(str(region), start, actual, prices, dacf),
        }
        scores[region] = {
            name: 100 * np.abs(forecast / actual[WARM_UP_HOURS:] - 1).mean() for name, forecast in forecasts.items()
        }
    frame = pd.DataFrame(scores)
    frame["Mean"] = frame.mean(axis=1)
    lines = ([name, *(f"{value:.2f}" for value in row)] for name, row in frame.iterrows())
    print(*format_table(["MAPE, %", *frame.columns], lines, right_aligned=list(frame.columns)), sep="\n")


if __name__ == "__main__":
    main()
