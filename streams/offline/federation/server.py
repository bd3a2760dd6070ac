"""The coordinator's WebSocket server, which authenticates sites and keeps one connection per site."""

import hmac
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import count
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.protocol import State
from websockets.sync.server import ServerConnection, serve

from policies.errors import LowtideError
from streams.offline.federation.protocol import SOCKET_OPTIONS, FailureNotice, Frame, encode_frame
from streams.runtime.addresses import is_loopback

FULL_MESSAGE = "The federation already has all its sites."


@dataclass(frozen=True, slots=True)
class ListenAddress:
    host: str = "127.0.0.1"
    port: int = 0
    cert_file: Path | None = None
    key_file: Path | None = None

    def build_tls_context(self) -> ssl.SSLContext | None:
        if self.cert_file is None:
            if self.key_file or not is_loopback(self.host):
                cause = "--key-file" if self.key_file else f"Listening on {self.host}"
                raise LowtideError(f"{cause} needs TLS: give --cert-file and --key-file.")
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert_file, self.key_file)
        except ssl.SSLError:
            raise LowtideError(f"{self.cert_file} is not a PEM certificate that matches the key given.") from None
        return context


class FederationServer:
    def __init__(self, token: str, site_count: int, build_handshake: Callable[[int], Frame]) -> None:
        self.url, self._token, self._site_count, self._build_handshake = "", token, site_count, build_handshake
        self._sites: dict[int, ServerConnection] = {}
        self._site_ids, self._lock = count(1), threading.Lock()
        self._is_started, self._ended = False, threading.Event()

    def list_connected_sites(self) -> list[int]:
        return [site for site, connection in self._sites.copy().items() if connection.state is State.OPEN]

    def start_if_full(self) -> bool:
        with self._lock:
            self._is_started = len(self.list_connected_sites()) == self._site_count
            return self._is_started

    def send_frames(self, frames: Mapping[int, Frame]) -> None:
        for site, frame in frames.items():
            with suppress(ConnectionClosed):
                self._sites[site].send(encode_frame(frame))

    def exchange_frames(self, frames: Mapping[int, Frame], timeout_seconds: float) -> dict[int, bytes]:
        """Send `frames` and return the responses by site.

        A site that exceeds `timeout_seconds` is disconnected, so that its response cannot be matched to a later
        request.
        """
        self.send_frames(frames)
        responses, deadline = {}, time.monotonic() + timeout_seconds
        for site in frames:
            try:
                responses[site] = self._sites[site].recv(max(deadline - time.monotonic(), 0), decode=False)
            except TimeoutError:
                _close_connection(
                    self._sites[site], FailureNotice(f"This site took over {timeout_seconds:g} s to answer.")
                )
            except ConnectionClosed:
                continue
        return responses

    def close_connections(self, final_frame: Frame) -> None:
        with self._lock:
            self._is_started = True
        for connection in self._sites.values():
            _close_connection(connection, final_frame)
        self._ended.set()

    def check_token(self, connection: ServerConnection, request: Request) -> Response | None:
        authorization = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if hmac.compare_digest(authorization, f"Bearer {self._token}".encode()):
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, "Wrong token.\n")

    def handle_connection(self, connection: ServerConnection) -> None:
        """Register `connection` if there is a free slot. Runs in the connection's thread; returning closes it."""
        with self._lock:
            admitted = not self._is_started and len(self.list_connected_sites()) < self._site_count
            if admitted:
                site = next(self._site_ids)
                connection.send(encode_frame(self._build_handshake(site)))
                self._sites[site] = connection
        if admitted:
            self._ended.wait()
        else:
            _close_connection(connection, FailureNotice(FULL_MESSAGE))


def _close_connection(connection: ServerConnection, final_frame: Frame) -> None:
    with suppress(ConnectionClosed):
        connection.send(encode_frame(final_frame))
    connection.close()


@contextmanager
def run_server(federation_server: FederationServer, address: ListenAddress) -> Iterator[None]:
    tls, is_v6 = address.build_tls_context(), ":" in address.host
    try:
        server_socket = socket.create_server(
            (address.host, address.port), family=socket.AF_INET6 if is_v6 else socket.AF_INET
        )
    except OSError as error:
        raise LowtideError(f"Cannot listen on {address.host}:{address.port}: {error.strerror}.") from None
    federation_server.url = (
        f"{'wss' if tls else 'ws'}://{f'[{address.host}]' if is_v6 else address.host}:{server_socket.getsockname()[1]}"
    )
    with serve(
        federation_server.handle_connection,
        sock=server_socket,
        ssl=tls,
        process_request=federation_server.check_token,
        **SOCKET_OPTIONS,
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        except LowtideError as error:
            federation_server.close_connections(FailureNotice(str(error)))
            raise
        finally:
            federation_server.close_connections(FailureNotice("The coordinator was stopped."))
