"""Converts JSON or TOML values to validated types, with error messages that name the field and the fix."""

import math
import re
from collections.abc import Callable, Hashable
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect

from policies.contract.values import MAX_DURATION_SECONDS, MAX_UNIX_SECONDS

T = TypeVar("T")
TextParser = Callable[[Any], Any]


class _TextParseError(ValueError):
    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, list[str]()


def convert_value(data: Any, target_type: type[T]) -> T:
    """Return `data` converted to `target_type`, without modifying `data`. Raises ValueError if it is invalid."""
    parse_text = _get_text_parser(cast(Hashable, target_type))
    try:
        return msgspec.convert(parse_text(data) if parse_text else data, target_type)
    except _TextParseError as error:
        raise ValueError(f"`{'.'.join(error.path)}`: {error.problem}") from None
    except msgspec.ValidationError as error:
        raise ValueError(_rewrite_error_message(str(error), target_type)) from None


def suggest_closest_match(word: str, choices: list[str]) -> str:
    """Return an error message suffix that suggests the element of `choices` closest to `word`, or ""."""
    matches = get_close_matches(word.lower()[:64], choices, 1, 0.5)
    return f": did you mean `{matches[0]}`?" if matches else ""


@cache
def _get_text_parser(target_type: Hashable) -> TextParser | None:
    return _build_text_parser(inspect.type_info(target_type))


def _build_text_parser(info: inspect.Type) -> TextParser | None:
    """Return a function that parses strings such as "2Gi" in a value of type `info`, or None if it allows none."""
    match info:
        case inspect.Metadata(extra={"parse": parse}):
            return _build_scalar_parser(parse, is_integer=isinstance(info.type, inspect.IntType))
        case inspect.Metadata():
            return _build_text_parser(info.type)
        case inspect.UnionType():
            parser = next(filter(None, map(_build_text_parser, info.types)), None)
            literals = [
                literal for member in info.types if isinstance(member, inspect.LiteralType) for literal in member.values
            ]
            return (lambda value: value if value in literals else parser(value)) if parser and literals else parser
        case inspect.StructType():
            fields = {field.encode_name: parser for field in info.fields if (parser := _build_text_parser(field.type))}
            return _build_mapping_parser(fields.get) if fields else None
        case inspect.DictType():
            value_parser = _build_text_parser(info.value_type)
            return _build_mapping_parser(lambda _: value_parser) if value_parser else None
        case inspect.CollectionType():
            item_parser = _build_text_parser(info.item_type)
            return (
                (lambda value: list(map(item_parser, value)) if type(value) is list else value) if item_parser else None
            )
    return None


def _build_scalar_parser(parse: TextParser, is_integer: bool) -> TextParser:
    def parse_text(value: Any) -> Any:
        if type(value) is str:
            try:
                return parse(value.strip())
            except ValueError as error:
                raise _TextParseError(f'"{value[:64]}" {error}') from None
        return math.ceil(value) if is_integer and type(value) is float and math.isfinite(value) else value

    return parse_text


def _build_mapping_parser(get_parser: Callable[[str], TextParser | None]) -> TextParser:
    def parse_text(data: Any) -> Any:
        if type(data) is not dict:
            return data
        parsed = {}
        for key, value in data.items():
            if type(value) is not int and (parser := get_parser(key)):
                try:
                    parsed[key] = parser(value)
                except _TextParseError as error:
                    error.path.insert(0, key)
                    raise
        return data | parsed if parsed else data

    return parse_text


def _rewrite_error_message(message: str, target_type: type) -> str:
    problem, _, path = message.partition(" - at `")
    path = path.rstrip("`").removeprefix("$").removeprefix(".")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        field_names = _list_field_names(inspect.type_info(target_type), re.findall(r"\w+", re.sub(r"\[.*?]", "", path)))
        problem = f"unknown field `{unknown[1][:64]}`{suggest_closest_match(unknown[1], field_names)}"
    elif problem == f"Expected `float` <= {float(MAX_UNIX_SECONDS)}":
        problem = 'is after the year 3000: write Unix seconds, not milliseconds, or RFC 3339 ("2027-01-05T08:00:00Z")'
    elif problem == f"Expected `float` <= {float(MAX_DURATION_SECONDS)}":
        problem = 'is above 10 years: write a duration in seconds or as "90m", not a point in time or milliseconds'
    elif "matching regex" in problem and r"\\x1f" in problem:
        problem = "control characters are not allowed"
    else:
        problem = problem.replace("Object missing required field", "missing required field")[:300]
    return f"`{path}`: {problem}" if path else problem


def _list_field_names(info: inspect.Type, path: list[str]) -> list[str]:
    match info:
        case inspect.StructType() if path:
            field_types = [field.type for field in info.fields if field.encode_name == path[0]]
            return _list_field_names(field_types[0], path[1:]) if field_types else []
        case inspect.StructType():
            return [field.encode_name for field in info.fields]
        case inspect.UnionType():
            return [name for member in info.types for name in _list_field_names(member, path)]
        case inspect.Metadata():
            return _list_field_names(info.type, path)
        case inspect.DictType():
            return _list_field_names(info.value_type, path)
        case inspect.CollectionType():
            return _list_field_names(info.item_type, path)
    return []
