"""A federation site, which trains on its own history, sends masked updates and evaluates the result locally."""

import ssl
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count
from pathlib import Path

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus, InvalidURI
from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from forecasting.load.dimensions import Floats
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries
from forecasting.load.training.federated import build_local_corpus, train_in_rounds
from forecasting.load.training.promotion import evaluate_candidate
from policies.errors import LowtideError
from streams.history.api import TrainingResult
from streams.offline.federation.coordinator import ProgressCallback
from streams.offline.federation.protocol import (
    SOCKET_OPTIONS,
    TOKEN_VARIABLE,
    FailureNotice,
    Frame,
    Handshake,
    MeanUpdate,
    StageRequest,
    decode_frame,
)
from streams.offline.federation.secagg import SecAggClient
from streams.runtime.addresses import is_loopback
from streams.runtime.text import escape_control_characters

OPEN_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class CoordinatorAddress:
    """The URL and credentials for connecting to a coordinator."""

    url: str
    token: str = field(repr=False)
    ca_file: Path | None = None

    def build_tls_context(self) -> ssl.SSLContext | None:
        try:
            uri = parse_uri(self.url)
        except (InvalidURI, ValueError):
            raise LowtideError("Write the coordinator's address as wss://HOST:PORT, or ws://127.0.0.1:PORT.") from None
        if not uri.secure:
            if self.ca_file or not is_loopback(uri.host):
                cause = "--ca-file" if self.ca_file else f"A coordinator on {uri.host}"
                raise LowtideError(f"{cause} needs TLS: write its address with wss://.")
            return None
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except ssl.SSLError:
            raise LowtideError(f"{self.ca_file} holds no PEM certificate.") from None

    def open_connection(self, stack: ExitStack) -> ClientConnection:
        tls, headers = self.build_tls_context(), {"Authorization": f"Bearer {self.token}"}
        try:
            connection = connect(
                self.url,
                ssl=tls,
                proxy=None if is_loopback(parse_uri(self.url).host) else True,
                additional_headers=headers,
                open_timeout=OPEN_TIMEOUT_SECONDS,
                **SOCKET_OPTIONS,
            )
            opened: ClientConnection = stack.enter_context(connection)
            return opened
        except ssl.SSLCertVerificationError as error:
            raise LowtideError(f"Cannot trust {self.url}: {error.verify_message}. Check --ca-file.") from None
        except (OSError, InvalidHandshake, ConnectionClosed) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise LowtideError(f"The coordinator refused the token. Check {TOKEN_VARIABLE}.") from None
            raise LowtideError(
                f"No coordinator answers at {self.url} ({error}). Start it first, and check ws:// against wss://."
            ) from None


def join_federation(
    series: Sequence[LoadSeries], address: CoordinatorAddress, progress: ProgressCallback = lambda *_: None
) -> TrainingResult:
    """Train with the federation at `address`, and evaluate the result against its initial model on `series`."""
    base, model = train_federated_model(series, address, progress)
    return TrainingResult(model, evaluate_candidate(model, base, series))


def train_federated_model(
    series: Sequence[LoadSeries], address: CoordinatorAddress, progress: ProgressCallback = lambda *_: None
) -> tuple[Model, Model]:
    """Train on `series` with the federation at `address`. Return its initial and final models."""
    build_local_corpus(series, 0)  # raises before joining if the series are too short
    with ExitStack() as stack:
        connection, round_counter = address.open_connection(stack), count(1)
        handshake = _receive_frame(connection)
        assert isinstance(handshake, Handshake)

        def average_update(update: Floats) -> Floats:
            client = SecAggClient(handshake.site, update)
            while isinstance(frame := _receive_frame(connection), StageRequest):
                with suppress(ConnectionClosed):  # the coordinator's final frame has the reason
                    connection.send(client.handle_request(frame.records))
            assert isinstance(frame, MeanUpdate)
            progress("Rounds", next(round_counter), handshake.rounds)
            return np.frombuffer(frame.update, "<f4")

        progress("Rounds", 0, handshake.rounds)
        base = Model(handshake.model)
        return base, train_in_rounds(
            build_local_corpus(series, handshake.seed), base, handshake.rounds, handshake.steps, average_update
        )


def _receive_frame(connection: ClientConnection) -> Frame:
    try:
        frame = decode_frame(connection.recv(decode=False))
    except ConnectionClosed:
        raise LowtideError("The connection to the coordinator was lost, so this site has no model.") from None
    if isinstance(frame, FailureNotice):
        raise LowtideError(f"The coordinator reported an error: {escape_control_characters(frame.reason)}")
    return frame
