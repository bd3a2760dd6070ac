"""Values that may exceed Kafka's record size, as consecutive records with the keys `1/3`, `2/3` and `3/3`."""

from streams.kafka.batches import KeyValue
from streams.kafka.clients import MAX_RECORD_BYTES


def split_record(packed: bytes, key_prefix: bytes = b"") -> list[KeyValue]:
    starts = range(0, len(packed), MAX_RECORD_BYTES)
    return [
        (b"%b%d/%d" % (key_prefix, part_number, len(starts)), packed[start : start + MAX_RECORD_BYTES])
        for part_number, start in enumerate(starts, 1)
    ]


class RecordAssembler:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self.has_gap = False  # a part arrived without the part before it

    def add_part(self, key: bytes, value: bytes | None) -> bytes | None:
        """Return the value that this part completes, or None. An incomplete value is dropped at the next first part."""
        part_number, part_count = map(int, key.split(b"/"))
        if part_number == 1:
            self._parts = []
        if part_number != len(self._parts) + 1:
            self.has_gap = True
            return None
        self._parts.append(value or b"")
        if part_number < part_count:
            return None
        parts, self._parts = self._parts, []
        return b"".join(parts)
