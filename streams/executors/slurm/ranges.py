"""Expands Slurm's compressed lists of array indexes and host names."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, product

_HOST_PATTERN = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")


def expand_indexes(text: str) -> Iterator[str]:
    """Yield the numbers in `text`, such as `1,04-10:2`, with their leading zeros."""
    for part in text.split(","):
        bounds, _, step = part.partition(":")
        first, _, last = bounds.partition("-")
        yield from (str(index).zfill(len(first)) for index in range(int(first), int(last or first) + 1, int(step or 1)))


@lru_cache(4096)
def expand_hosts(text: str) -> tuple[str, ...]:
    """Return the names in `text`, such as `login,rack[1-2]-node[01-04,07]`."""
    return tuple(chain.from_iterable(map(_expand_pattern, _HOST_PATTERN.findall(text))))


def _expand_pattern(pattern: str) -> Iterator[str]:
    parts = _BRACKETS.split(pattern)  # literals at even indexes, ranges at odd ones
    return map("".join, product(*(expand_indexes(part) if index % 2 else [part] for index, part in enumerate(parts))))
