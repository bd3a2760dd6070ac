"""Fills numba's cache after installation, to shorten the first start: `python -m streams.precompile`."""

from concurrent.futures import ProcessPoolExecutor

from streams.worker import warmup


def _compile_forecaster_kernels() -> None:
    from forecasting.load.fleet import FleetForecaster, compile_fallback

    compile_fallback()
    FleetForecaster().warm_up()


if __name__ == "__main__":
    with ProcessPoolExecutor(1) as pool:
        future = pool.submit(_compile_forecaster_kernels)
        warmup.compile_scheduler_kernels()
        future.result()
