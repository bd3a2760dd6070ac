"""A pytest plugin that turns unexpected skips into failures when the environment variable CI is set."""

import os
from collections.abc import Generator

import pytest

EXPECTED_SKIP_REASONS = (
    "needs the public traces",
    "needs the released commit",
    "only root can change user",
    "needs root",
)


def fail_unexpected_skip(report: pytest.CollectReport | pytest.TestReport) -> None:
    if os.environ.get("CI") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(EXPECTED_SKIP_REASONS):
            report.outcome, report.longrepr = "failed", f"Skip reason is not in EXPECTED_SKIP_REASONS: {reason}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    fail_unexpected_skip(report := (yield))
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    fail_unexpected_skip(report := (yield))
    return report
