"""Log formatters: text for terminals and JSON lines for collectors. Neither includes payloads or secrets."""

import json
import logging
import sys
import traceback
from typing import Any

from policies.contract.values import format_time
from policies.errors import LowtideError
from streams.runtime.error_logs import filter_library_record
from streams.runtime.text import escape_control_characters

_STANDARD_ATTRIBUTES = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def _build_log_fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {
        "time": format_time(record.created),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": record.getMessage(),
    }
    extra = {
        name: value
        for name, value in vars(record).items()
        if name not in _STANDARD_ATTRIBUTES and value not in (None, "")
    }
    if record.exc_info and record.exc_info[1]:
        fields["traceback"] = _format_exception_chain(record.exc_info[1])
    return fields | (extra if record.name.startswith("lowtide") else {})


def _format_exception_chain(error: BaseException | None) -> str:
    """Return the tracebacks of `error` and its causes, without third-party messages that may contain payloads."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\nwhich led to\n".join(map(_format_redacted_traceback, reversed(chain)))


def _format_redacted_traceback(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    text = f": {error}" if isinstance(error, LowtideError) else ""
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}{text}"


class JsonLogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_build_log_fields(record), default=str)


class TextLogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _build_log_fields(record)
        line = f"{fields['time'][:19]}Z {record.levelname} {fields['message']}"
        return "\n".join(map(escape_control_characters, [line, *fields.get("traceback", "").splitlines()]))


def configure_logging(level: str, log_format: str | None = None) -> None:
    """Log Lowtide's records at `level`. Libraries log only errors, or from INFO upwards if `level` is `debug`."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        TextLogFormatter()
        if log_format == "text" or (log_format is None and sys.stderr.isatty())
        else JsonLogFormatter()
    )
    handler.addFilter(filter_library_record)
    logging.basicConfig(handlers=[handler], level=logging.INFO if level == "debug" else logging.ERROR)
    logging.getLogger("aiohttp").setLevel(logging.ERROR)  # its access log includes query strings
    logging.getLogger("lowtide").setLevel(level.upper())
