"""A federation on one machine, with the coordinator in this process and one subprocess per site."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool

from forecasting.errors import ForecastError
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries
from forecasting.load.training.promotion import PromotionResult
from policies.errors import LowtideError
from streams.offline.federation.coordinator import FederationConfig, ProgressCallback, start_coordinator
from streams.offline.federation.server import ListenAddress
from streams.offline.federation.site import CoordinatorAddress, join_federation
from streams.runtime.process_pool import open_process_pool

SeriesLoader = Callable[[str], Sequence[LoadSeries]]


def run_local_federation(
    histories: Sequence[str], load_series: SeriesLoader, config: FederationConfig, progress: ProgressCallback
) -> tuple[Model, list[PromotionResult]]:
    """Return the federated model and each site's evaluation. `load_series` reads one of `histories`; it is pickled."""
    token, sites = secrets.token_hex(), list[Future[PromotionResult]]()

    def check_sites(stage: str, done: int, total: int) -> None:
        for site in sites:
            if site.done():
                site.result()
        progress(stage, done, total)

    try:
        with (
            open_process_pool(len(histories)) as pool,
            start_coordinator(config, ListenAddress(), token) as coordinator,
        ):
            sites += (
                pool.submit(_run_site, history, load_series, CoordinatorAddress(coordinator.server.url, token))
                for history in histories
            )
            return coordinator.run_rounds(check_sites), [site.result() for site in sites]
    except BrokenProcessPool:
        raise LowtideError("A site's process died, perhaps for lack of memory.") from None


def _run_site(history: str, load_series: SeriesLoader, address: CoordinatorAddress) -> PromotionResult:
    try:
        return join_federation(load_series(history), address).verdict
    except ForecastError as error:
        raise LowtideError(f"{history}: {error}") from None
