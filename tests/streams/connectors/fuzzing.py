"""Hypothesis strategies that mutate valid input, which covers more parser branches than random bytes."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson
from hypothesis import strategies as st

EDGE_CASE_BYTES = [
    b"",
    b"\\",
    b'"',
    b"\n",
    b"\0",
    b" ",
    b",",
    b"=",
    b"|",
    b"-",
    b"\xff",
    b"nan",
    b"1e999",
    b"9" * 400,
    b"0",
]
EDGE_CASE_VALUES = [
    None,
    True,
    "",
    "NaN",
    "\0",
    "0001-01-01T00:00+23:59",
    "9" * 400,
    -1,
    0,
    1e308,
    2**63,
    [],
    {},
    [None],
    [[]],
]


@st.composite
def mutate_bytes(draw: st.DrawFn, seeds: Sequence[bytes]) -> bytes:
    """Return one of `seeds` with 1 to 3 byte ranges replaced."""
    value = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(value)))
        patch = draw(st.sampled_from(EDGE_CASE_BYTES) | st.binary(max_size=3))
        value = value[:start] + patch + value[start + draw(st.integers(0, 6)) :]
    return value


@st.composite
def mutate_json(draw: st.DrawFn, seeds: Sequence[bytes]) -> bytes:
    """Return one of the JSON `seeds` with one value, at any depth, replaced."""
    root = [orjson.loads(draw(st.sampled_from(seeds)))]
    entries = list(_list_entries(root))
    container, key = entries[draw(st.integers(0, len(entries) - 1))]
    container[key] = draw(st.sampled_from(EDGE_CASE_VALUES))
    return orjson.dumps(root[0])


def _list_entries(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if type(value) is dict else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from _list_entries(value[key])
