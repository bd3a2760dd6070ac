"""The coordinator, which adds the mean update to the global weights each round without seeing individual updates."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from forecasting.load.model import Model
from forecasting.load.training.federated import build_model, get_weights
from policies.errors import LowtideError
from streams.offline.federation.protocol import MIN_SITES, PROTOCOL_VERSION, Handshake, MeanUpdate, StageRequest
from streams.offline.federation.secagg import aggregate_updates
from streams.offline.federation.server import FederationServer, ListenAddress, run_server

POLL_INTERVAL_SECONDS = 0.1  # while waiting for sites to join

ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage name and its completed and total counts."""


@dataclass(frozen=True, slots=True)
class FederationConfig:
    base: Model
    sites: int
    rounds: int
    steps: int  # training steps per site and round
    seed: int = 0
    timeout: float = 600


@dataclass(frozen=True, slots=True)
class FederationCoordinator:
    config: FederationConfig
    server: FederationServer

    def run_rounds(self, progress: ProgressCallback) -> Model:
        config, server = self.config, self.server
        while not server.start_if_full():
            progress("Sites joined", len(server.list_connected_sites()), config.sites)
            time.sleep(POLL_INTERVAL_SECONDS)
        weights, completed_rounds = get_weights(config.base.network), 0
        while completed_rounds < config.rounds:
            if len(sites := server.list_connected_sites()) < MIN_SITES:
                raise LowtideError(
                    f"In round {completed_rounds + 1}, too few sites are left to hide each other's updates: "
                    f"{len(sites)} of {config.sites}, and the minimum is {MIN_SITES}. Restart with more sites."
                )
            progress(f"Rounds among {len(sites)} sites", completed_rounds, config.rounds)
            # A round fails only if sites disconnect, and is then retried with the remaining sites.
            if (update := aggregate_updates(sites, self._exchange_records)) is not None:
                server.send_frames(dict.fromkeys(sites, MeanUpdate(update.astype("<f4").tobytes())))
                weights, completed_rounds = weights + update, completed_rounds + 1
        return build_model(weights, config.base)

    def _exchange_records(self, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        return self.server.exchange_frames(
            {site: StageRequest(records) for site, records in requests.items()}, self.config.timeout
        )


@contextmanager
def start_coordinator(config: FederationConfig, address: ListenAddress, token: str) -> Iterator[FederationCoordinator]:
    server = FederationServer(
        token,
        config.sites,
        lambda site: Handshake(PROTOCOL_VERSION, site, config.rounds, config.steps, config.seed, config.base.weights),
    )
    with run_server(server, address):
        yield FederationCoordinator(config, server)
