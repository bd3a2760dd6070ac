"""Creates Kafka clients from settings, and diagnoses connection failures."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import lru_cache
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn
from aiokafka.errors import BrokerResponseError, IllegalSaslStateError, KafkaError, UnsupportedSaslMechanismError
from aiokafka.protocol.metadata import MetadataRequest

from policies.errors import LowtideError, SettingsError
from streams.kafka.aiokafka_internals import force_close_client
from streams.settings.kafka import KafkaSettings, TlsSettings

MAX_RECORD_BYTES = 1_000_000  # just below a broker's default limit
MAX_REQUEST_BYTES = 8 * 2**20  # `max.message.bytes` of created topics; a large gang's `place` decision needs it
CONNECT_TIMEOUT_SECONDS = 15
PROBE_TIMEOUT_SECONDS = 5
CLOSE_TIMEOUT_SECONDS = 3
_force_close_tasks: set[asyncio.Task[None]] = set()

# Without a handler, Python would print each aiokafka retry next to the command's error message.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())


class BrokerError(LowtideError):
    """Kafka is unreachable, or rejects the client's request."""


def create_producer(settings: KafkaSettings, **options: Any) -> AIOKafkaProducer:
    """Return an unstarted idempotent producer, so that retries neither duplicate nor reorder records."""
    defaults = {"enable_idempotence": True, "max_batch_size": 256 * 1024, "request_timeout_ms": 15_000}
    defaults["max_request_size"] = MAX_REQUEST_BYTES
    return AIOKafkaProducer(**_build_connection_options(settings) | defaults | options)


def create_consumer(settings: KafkaSettings, *topics: str, **options: Any) -> AIOKafkaConsumer:
    """Return an unstarted consumer that reads committed records from the earliest offset, with auto-commit off."""
    defaults = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "enable_auto_commit": False}
    return AIOKafkaConsumer(*topics, **_build_connection_options(settings) | defaults | options)


def create_admin_client(settings: KafkaSettings) -> AIOKafkaAdminClient:
    return AIOKafkaAdminClient(**_build_connection_options(settings), request_timeout_ms=15_000)


@asynccontextmanager
async def open_kafka_client(client: Any, settings: KafkaSettings) -> AsyncIterator[Any]:
    """Start `client` (a producer, consumer or admin client) and stop it on exit. Raises BrokerError."""
    try:
        try:
            await asyncio.wait_for(client.start(), CONNECT_TIMEOUT_SECONDS)
        except (KafkaError, OSError, ValueError) as error:
            raise BrokerError(await _describe_start_failure(settings, error)) from error
        yield client
    finally:
        await _close_client(client)


async def _close_client(client: Any) -> None:
    """Stop `client` in a separate task, since aiokafka's `stop` can suppress or spuriously raise CancelledError."""
    stop_task = asyncio.ensure_future(client.close() if isinstance(client, AIOKafkaAdminClient) else client.stop())
    try:
        await asyncio.wait([stop_task], timeout=CLOSE_TIMEOUT_SECONDS)
    finally:
        error = stop_task.exception() if stop_task.done() and not stop_task.cancelled() else None
        if error:
            logging.getLogger("lowtide").debug(
                "Stopping a Kafka client failed, so it is closed forcibly.", exc_info=error
            )
        if error or not stop_task.done() or stop_task.cancelled():
            _force_close_tasks.add(task := asyncio.create_task(force_close_client(client, stop_task)))
            task.add_done_callback(_force_close_tasks.discard)


def build_faust_credentials(settings: KafkaSettings) -> Any:
    from faust.auth import SASLCredentials, SSLCredentials

    context = _get_tls_context(settings)
    if sasl := settings.sasl:
        return SASLCredentials(
            username=sasl.username, password=sasl.password, mechanism=sasl.mechanism, ssl_context=context
        )
    return SSLCredentials(context) if context else None


def _build_connection_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": settings.servers,
        "client_id": "lowtide",
        "security_protocol": settings.security_protocol,
        "ssl_context": _get_tls_context(settings),
    }
    if sasl := settings.sasl:
        options |= {
            "sasl_mechanism": sasl.mechanism,
            "sasl_plain_username": sasl.username,
            "sasl_plain_password": sasl.password,
        }
    return options


def _get_tls_context(settings: KafkaSettings) -> ssl.SSLContext | None:
    if not settings.security_protocol.endswith("SSL"):
        return None
    tls = settings.tls or TlsSettings()
    try:
        modification_times = tuple(
            os.stat(file).st_mtime_ns for file in (tls.ca_file, tls.cert_file, tls.key_file) if file
        )
    except OSError as error:
        raise SettingsError(f"Cannot use {error.filename} for TLS to Kafka: {error.strerror}.") from None
    return _load_tls_context(tls, modification_times)


@lru_cache(4)
def _load_tls_context(tls: TlsSettings, modification_times: tuple[int, ...]) -> ssl.SSLContext:
    """Return the SSL context for `tls`.

    `modification_times` is only a cache key: loading is slow enough to delay jobs.
    """
    problem = f"{tls.ca_file} must be a readable PEM file of certificates"
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            files = " and ".join(filter(None, (tls.cert_file, tls.key_file)))
            problem = f"{files} must be readable, and hold a PEM certificate and its key, which `key_password` opens"
            # Without a password argument, OpenSSL would prompt on the terminal.
            context.load_cert_chain(tls.cert_file, tls.key_file, tls.key_password or "")
    except (OSError, ValueError):
        raise SettingsError(f"For TLS to Kafka, {problem}.") from None
    return context


async def _describe_start_failure(settings: KafkaSettings, error: Exception) -> str:
    """Return the message for a failed start. aiokafka's `error` is generic, so a test connection finds the cause."""
    servers = ", ".join(settings.servers)
    if message := _describe_authorization_error(settings, error):
        return message
    cause = await diagnose_connection(settings, settings.servers[0])
    return f"Cannot reach Kafka at {servers}: {cause or f'it responds, but is not ready ({type(error).__name__})'}."


def _describe_authorization_error(settings: KafkaSettings, error: Exception) -> str | None:
    if "Authorization" not in type(error).__name__:
        return None
    return (
        f"Kafka at {', '.join(settings.servers)} denies access ({type(error).__name__}): "
        "`lowtide doctor --role ROLE` names the ACLs that are missing."
    )


@contextmanager
def translate_authorization_errors(settings: KafkaSettings) -> Iterator[None]:
    """Convert Kafka authorization errors raised in the block to BrokerError."""
    try:
        yield
    except KafkaError as error:
        if message := _describe_authorization_error(settings, error):
            raise BrokerError(message) from None
        raise


async def diagnose_connection(settings: KafkaSettings, server: str) -> str | None:
    """Return the cause of and remedy for a failure to connect to `server`, or None if the connection succeeds."""
    host, _, port = server.rpartition(":")
    options = {
        name: value for name, value in _build_connection_options(settings).items() if name != "bootstrap_servers"
    }
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            with closing(await create_conn(host.strip("[]"), int(port), **options)) as connection:
                await connection.send(MetadataRequest([]))
    except (KafkaError, OSError, ValueError) as error:
        return _describe_connection_error(settings, error)
    return None


def _describe_connection_error(settings: KafkaSettings, error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); check `kafka.tls.ca_file` and the address"
    if settings.sasl and isinstance(error, UnsupportedSaslMechanismError):
        return f"it does not offer {settings.sasl.mechanism}; check `kafka.sasl.mechanism`"
    if isinstance(error, BrokerResponseError | ValueError) and not isinstance(error, IllegalSaslStateError):
        return "it refuses the login; check the user name, password and mechanism in [kafka.sasl]"
    if isinstance(error, KafkaError | ssl.SSLError | ConnectionResetError):
        protocol = settings.security_protocol
        certificate_hint = ", and whether it requires `kafka.tls.cert_file`" * (protocol == "SSL")
        return f"it closes {protocol} connections; check `kafka.protocol` against that listener{certificate_hint}"
    return "check --broker, or start a local one with `lowtide serve`"
