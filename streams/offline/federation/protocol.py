"""The WebSocket protocol between the coordinator and a site.

Flower's own servers send executable code to sites, which could read their metrics. In this protocol a site receives
only data, and replies only with SecAgg+ messages.
"""

import logging
import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from policies.errors import LowtideError

PROTOCOL_VERSION = 1
MIN_SITES = 3  # with two, each site could subtract its own update from the sum
MAX_SITES = 50  # key exchange is quadratic in the site count
MAX_ROUNDS, MAX_STEPS = 1_000, 10_000
TOKEN_VARIABLE, MIN_TOKEN_LENGTH = "LOWTIDE_FEDERATION_TOKEN", 16


def _is_unexpected_error(record: logging.LogRecord) -> bool:
    """Return False for connection errors, which are already reported as LowtideError."""
    from websockets.exceptions import WebSocketException  # `lowtide --help` imports this module without the extra

    return not (record.exc_info and isinstance(record.exc_info[1], WebSocketException | OSError | EOFError))


_socket_log = logging.Logger(__name__, logging.ERROR)
_socket_log.addFilter(_is_unexpected_error)
SOCKET_OPTIONS: dict[str, Any] = {"max_size": 2**24, "compression": None, "ping_timeout": 120, "logger": _socket_log}


class Handshake(Struct, tag="Terms"):
    """The training parameters and initial model, sent when a site connects."""

    format: int
    site: int
    rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)]
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)]
    seed: Annotated[int, Meta(ge=0)]
    model: bytes


class StageRequest(Struct, tag="Ask"):
    """The request for one of a round's four SecAgg+ stages. The site replies with serialized Flower records."""

    records: bytes


class MeanUpdate(Struct, tag="Mean"):
    """The mean of the sites' updates, as little-endian float32. It ends a round."""

    update: bytes


class FailureNotice(Struct, tag="Failed"):
    reason: str


Frame = Handshake | StageRequest | MeanUpdate | FailureNotice


def encode_frame(frame: Frame) -> bytes:
    return msgspec.msgpack.encode(frame)


def decode_frame(data: bytes) -> Frame:
    try:
        frame: Frame = msgspec.msgpack.decode(data, type=Frame)
    except msgspec.DecodeError:
        frame = Handshake(0, 0, 0, 0, 0, b"")
    if isinstance(frame, Handshake) and frame.format != PROTOCOL_VERSION:
        raise LowtideError("The coordinator runs another version of Lowtide. Use the same one at every site.")
    return frame


def read_shared_token() -> str:
    """Return the token in `TOKEN_VARIABLE`.

    It is required on loopback too: a client that impersonated the other sites could recover a site's update.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise LowtideError(
            f"Set {TOKEN_VARIABLE} to a secret that all sites share, of {MIN_TOKEN_LENGTH} or more ASCII characters, "
            "such as one from `openssl rand -hex 16`."
        )
    return token
