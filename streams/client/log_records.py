"""The records of the logs topic. A job's output is encrypted to the Ed25519 public keys of its readers.

Each record is complete in itself, since retention deletes the older ones: it has the output under AES-GCM, and the
AES key under HPKE (RFC 9180) for each reader. Ed25519 keys are converted to X25519 with the map of RFC 7748.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct, structs

from streams.client.signing import decode_public_key, encode_public_key

LOG_FORMAT_VERSION = 1
HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
HPKE_INFO = b"lowtide-log-v1"
CURVE_PRIME = 2**255 - 19
NONCE_BYTES = 12
TASK_SUFFIX_PATTERN = re.compile(r"(_[0-9]+)+$")

StreamName = Literal["stdout", "stderr"]


class LogRecord(Struct, kw_only=True, omit_defaults=True):
    """A range of one stream of one replica, or with `outcome` its last record. Encoded as MessagePack."""

    version: int
    job: str
    attempt: int
    replica: int
    replicas: int
    decision_key: str  # distinguishes jobs that have used one id
    array: str | None = None
    stream: StreamName = "stdout"
    offset: int = 0  # of `data` in the stream; an offset beyond the previous record's end marks omitted output
    data: bytes = b""
    wrapped_keys: dict[str, bytes] = {}  # by public key
    outcome: str | None = None


def build_record_key(pool: str, job: str) -> str:
    """Return the Kafka key for `job`, which an array shares with its tasks."""
    return pool + "\n" + TASK_SUFFIX_PATTERN.sub("", job)


class LogEncryptor:
    def __init__(self, public_keys: Iterable[str]) -> None:
        content_key = AESGCM.generate_key(256)
        self._cipher, self._wrapped_keys = AESGCM(content_key), dict[str, bytes]()
        for public_key in public_keys:
            with suppress(ValueError):  # a point of low order, for which no private key exists
                recipient = _convert_public_key(public_key)
                self._wrapped_keys[public_key] = HPKE_SUITE.encrypt(content_key, recipient, HPKE_INFO)

    def encrypt_record(self, record: LogRecord) -> LogRecord:
        nonce = os.urandom(NONCE_BYTES)
        ciphertext = nonce + self._cipher.encrypt(nonce, record.data, _build_associated_data(record))
        return structs.replace(record, data=ciphertext, wrapped_keys=self._wrapped_keys)


class LogDecryptor:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._public_key = encode_public_key(key.public_key())
        self._private_key = X25519PrivateKey.from_private_bytes(hashlib.sha512(key.private_bytes_raw()).digest()[:32])

    def decrypt_data(self, record: LogRecord) -> bytes | None:
        """Return the output in `record`, or None if it was encrypted to other keys or has been modified."""
        try:
            content_key = HPKE_SUITE.decrypt(record.wrapped_keys[self._public_key], self._private_key, HPKE_INFO)
            nonce, ciphertext = record.data[:NONCE_BYTES], record.data[NONCE_BYTES:]
            return AESGCM(content_key).decrypt(nonce, ciphertext, _build_associated_data(record))
        except (KeyError, InvalidTag, ValueError):
            return None


def _convert_public_key(public_key: str) -> X25519PublicKey:
    """Return the X25519 key u = (1 + y) / (1 - y) of the Ed25519 `public_key`. Raises ValueError."""
    y = int.from_bytes(decode_public_key(public_key).public_bytes_raw(), "little") % 2**255
    u = (1 + y) * pow(1 - y, -1, CURVE_PRIME) % CURVE_PRIME
    return X25519PublicKey.from_public_bytes(u.to_bytes(32, "little"))


def _build_associated_data(record: LogRecord) -> bytes:
    return msgspec.msgpack.encode(
        (record.job, record.array, record.attempt, record.replica, record.decision_key, record.stream, record.offset)
    )
