"""Serialization of internal records: one format version byte, followed by MessagePack."""

from functools import cache
from typing import Any, TypeVar

import msgspec

from policies.errors import LowtideError

T = TypeVar("T")
FORMAT_VERSION = 1
_encoder = msgspec.msgpack.Encoder()


class StoredFormatError(LowtideError):
    """A stored record cannot be decoded by this version. Such a record is never skipped."""


def pack_record(value: Any, version: int = FORMAT_VERSION) -> bytes:
    return bytes([version]) + _encoder.encode(value)


def unpack_record(packed: bytes | None, value_type: type[T], max_version: int = FORMAT_VERSION) -> T:
    if packed and packed[0] > max_version:
        raise StoredFormatError(
            f"An internal topic holds format {packed[0]}, and this worker reads {max_version}: upgrade it."
        )
    try:
        value: T = _get_decoder(value_type).decode(memoryview(packed or b"")[1:])  # type: ignore[arg-type]
    except msgspec.DecodeError:
        raise StoredFormatError("An internal topic holds a record that this version did not write.") from None
    return value


@cache
def _get_decoder(value_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(value_type)
