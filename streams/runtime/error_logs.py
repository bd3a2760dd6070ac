"""Logs recoverable errors at most once a minute per origin, omitting text that could contain a job payload."""

import logging
import re
import time
import traceback

from aiokafka.errors import KafkaError

from policies.errors import LowtideError

REPEAT_INTERVAL_SECONDS = 60.0
EXPECTED_ERRORS = (KafkaError, OSError, LowtideError)  # reported by their message, as a degraded mode
_OWN_LOGGERS = ("lowtide", "streams.executors")  # not all of `streams`: Faust logs under the module of each subclass
_LEADING_WORDS = re.compile(r"(?:\[\^[^]]*\]: )?([A-Za-z ]{0,80})")  # after the prefix of a Faust service

_last_log_times: dict[object, float] = {}


def log_failure(message: str, error: BaseException, **fields: str) -> None:
    """Log `message` with the traceback of `error`. `fields` become fields of the JSON line."""
    if _is_log_due((message, _get_origin(error))):
        logging.getLogger("lowtide").error("%s", message, exc_info=error, extra=fields)


def filter_library_record(record: logging.LogRecord) -> bool:
    """Return whether to log `record`. A library's error is reduced to the leading words of its message template."""
    if record.name.startswith(_OWN_LOGGERS) or record.levelno < logging.ERROR:
        return True
    error = record.exc_info[1] if record.exc_info else None
    if record.name.startswith("aiokafka") and (error is None or isinstance(error, EXPECTED_ERRORS)):
        return False  # aiokafka retries; on persistent failure, the caller gets an error and reports it
    if "Thread keepalive is not responding" in str(record.msg):
        return False  # Faust logs it for any pause of 3 s, such as the import of torch
    words = _LEADING_WORDS.match(record.msg) if isinstance(record.msg, str) else None
    record.msg, record.args = f"{record.name}: {(words and words[1].strip()) or 'Error'}", ()
    return _is_log_due((record.pathname, record.lineno, error and _get_origin(error)))


def _get_origin(error: BaseException) -> tuple[object, ...]:
    """Return the type of `error`, and the file and line that raised it."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), *frames[-1:]


def _is_log_due(key: object) -> bool:
    now = time.monotonic()
    if key in _last_log_times and now - _last_log_times[key] < REPEAT_INTERVAL_SECONDS:
        return False
    _last_log_times[key] = now
    return True
