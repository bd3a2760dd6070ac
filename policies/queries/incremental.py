"""Queries as generators that yield between batches, so that the caller can run the scheduler in between."""

from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
IncrementalQuery = Generator[None, None, T]

BATCH_SIZE = 200


def iter_batches(items: Sequence[T], size: int = BATCH_SIZE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
