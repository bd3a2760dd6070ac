import json
import logging
import subprocess
import sys

import pytest

from streams.runtime.log_formatting import JsonLogFormatter, TextLogFormatter
from streams.worker.decision_metrics import record_decision_metrics
from streams.worker.intake.tracing import add_traceparent
from tests.policies.pool_driver import PoolDriver, build_job, build_node

TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


def test_a_decision_is_logged_with_its_trace_and_without_its_payload(caplog):
    pool = PoolDriver(build_node("n"), build_job("a", traceparent=TRACE, payload="hush-hush"))
    with caplog.at_level(logging.DEBUG, "lowtide"):
        record_decision_metrics(pool.scheduler, pool.decisions)
    (line,) = map(JsonLogFormatter().format, caplog.records)
    assert json.loads(line).items() >= {"level": "debug", "decision": "place", "job": "a", "traceparent": TRACE}.items()
    assert "hush" not in line


@pytest.mark.parametrize("formatter", [JsonLogFormatter(), TextLogFormatter()])
def test_log_line_escapes_control_characters_and_omits_exception_text(formatter, caplog):
    secret = "-".join(["hush"] * 2)
    try:
        raise ValueError(secret)
    except ValueError:
        logging.getLogger("lowtide").exception("Pool %s", "a\nforged\x1b[2J")
    text = formatter.format(caplog.records[0])
    assert "ValueError" in text
    assert not any(part in text for part in (secret, "\nforged", "\x1b"))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (TRACE, TRACE),
        (f"01{TRACE[2:]}-later", TRACE),
        (f"{TRACE}-more", None),
        (f"ff{TRACE[2:]}", None),
        (TRACE.replace("a", "0"), None),
        (TRACE.upper(), None),
    ],
)
def test_only_a_valid_traceparent_header_is_used(header, expected):
    assert (
        add_traceparent(build_job("a"), [("other", None), ("Traceparent", header.encode())]).get("traceparent")
        == expected
    )


FAILING_PROGRAM = """
import asyncio, logging
from streams.runtime.supervision import DegradedModes
from streams.runtime.log_formatting import configure_logging

async def raise_error():
    raise KeyError("hush" + "-hush")

async def main():
    for _ in range(3):
        asyncio.create_task(raise_error())
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    logging.getLogger("aiokafka.conn").error("Unable to connect")
    logging.getLogger("faust").error("Cannot decode %r", "hush" + "-hush")
    try:
        await raise_error()
    except KeyError as error:
        DegradedModes().enter_mode("feed", "KeyError.", error)

configure_logging("info", "json")
asyncio.run(main())
"""


def test_errors_in_tasks_libraries_and_degraded_modes_are_logged_once_without_their_text():
    output = subprocess.run([sys.executable, "-c", FAILING_PROGRAM], capture_output=True, text=True, check=True).stderr
    task_error, library_error, mode_error, mode = map(json.loads, output.splitlines())
    assert task_error["message"] == "asyncio: Task exception was never retrieved"
    assert library_error["message"] == "faust: Cannot decode"
    assert all("in raise_error" in line["traceback"] for line in (task_error, mode_error))
    assert mode["mode"] == "feed"
    assert "hush-hush" not in output
