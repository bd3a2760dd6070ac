"""Blocks until jobs have ended, with their decisions on standard error and optionally their output."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click
import msgspec
from aiokafka.errors import KafkaError

from policies.contract.decisions import End, JobDecision, Reject
from policies.errors import LowtideError
from streams.cli.commands.logs import print_logs
from streams.cli.decisions import format_decision
from streams.client.queries import format_job_ids
from streams.client.sending import run_session, translate_kafka_errors
from streams.client.waiting import JobWaiter, is_connection_failure
from streams.runtime.retry import retry_until_success
from streams.runtime.signals import run_interruptible
from streams.runtime.text import escape_control_characters
from streams.settings.kafka import KafkaSettings

RECONNECT_SECONDS = 1.0
TIMEOUT_EXIT_CODE = 124  # as timeout(1)
INTERRUPT_EXIT_CODE = 130  # as a shell after SIGINT


def get_exit_code(result: End | Reject) -> int:
    """Return 0 only if the job finished; otherwise its `exit_code` as a process status, or 1 if that is absent or 0."""
    if not isinstance(result, End):
        return 1
    return 0 if result.outcome == "finished" else (result.exit_code or 0) % 256 or 1


def wait_and_exit(
    kafka: KafkaSettings, pool: str, jobs: Sequence[str], as_json: bool, timeout_seconds: float | None = None
) -> NoReturn:
    """Wait for `jobs`, and exit with the status of the first that did not finish."""
    waiter = JobWaiter(kafka, pool, jobs, _print_decision if len(jobs) == 1 else _print_result)
    try:
        with translate_kafka_errors():
            results = run_interruptible(_wait_with_timeout(waiter, timeout_seconds))
    except KeyboardInterrupt:
        sys.exit(INTERRUPT_EXIT_CODE)
    _exit_with_results(results, as_json)


def attach_and_exit(
    kafka: KafkaSettings,
    pool: str,
    digests: Mapping[str, str],
    has_output: bool,
    submit_time: float | None,
    as_json: bool,
) -> NoReturn:
    """Wait for the jobs in `digests`, which were just submitted, and offer to cancel them on Ctrl-C.

    The output of a single job that `has_output` is streamed, unless `as_json`.
    """
    jobs = list(digests)
    is_streamed = has_output and len(jobs) == 1 and not as_json
    waiter = JobWaiter(kafka, pool, jobs, _print_decision if len(jobs) == 1 else _print_result, digests)

    async def stream_output() -> None:
        try:
            await retry_until_success(
                lambda: print_logs(kafka, pool, jobs[0], follow=True, since=submit_time), _get_reconnect_seconds
            )
        except (LowtideError, KafkaError, TimeoutError) as error:
            click.echo(f"The output is not streamed; `lowtide logs` may show it later. {error}", err=True)
        except BrokenPipeError:  # as with `| head`. Without the redirection, the flush at exit would fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    async def wait_with_output() -> list[End | Reject]:
        output_task = asyncio.create_task(stream_output()) if is_streamed else None
        results = await waiter.wait_for_results(has_connected=True)
        if output_task and isinstance(results[0], End):
            await output_task
        return results

    try:
        with translate_kafka_errors():
            results = run_interruptible(wait_with_output())
    except KeyboardInterrupt:
        _offer_cancel(kafka, pool, jobs)
        sys.exit(INTERRUPT_EXIT_CODE)
    _exit_with_results(results, as_json)


def _get_reconnect_seconds(error: BaseException, _failure_count: int) -> float:
    if not is_connection_failure(error):  # output may have been printed, and a retry would repeat it
        raise error
    return RECONNECT_SECONDS


async def _wait_with_timeout(waiter: JobWaiter, timeout_seconds: float | None) -> list[End | Reject] | None:
    try:
        async with asyncio.timeout(timeout_seconds) as timeout:
            return await waiter.wait_for_results()
    except TimeoutError:
        if not timeout.expired():
            raise
    return None


def _exit_with_results(results: list[End | Reject] | None, as_json: bool) -> NoReturn:
    if results is None:
        click.echo("The timeout expired before every job ended. Nothing was cancelled.", err=True)
        sys.exit(TIMEOUT_EXIT_CODE)
    if as_json:
        click.echo(msgspec.json.encode(results))
    elif len(results) == 1:  # after the job's last output
        _print_result(results[0])
    sys.exit(next(filter(None, map(get_exit_code, results)), 0))


def _offer_cancel(kafka: KafkaSettings, pool: str, jobs: Sequence[str]) -> None:
    job_ids = escape_control_characters(format_job_ids(jobs))
    try:
        is_confirmed = sys.stdin.isatty() and click.confirm(f"\nCancel {job_ids}?", err=True)
    except click.Abort:
        is_confirmed = False
    if is_confirmed:
        events = [{"type": "job.cancelled", "pool": pool, "job": job} for job in jobs]
        run_session(kafka, lambda session: session.send_events(events))
        click.echo(f"Sent the cancel of {job_ids}.", err=True)
    else:
        click.echo(f"Not cancelled: {job_ids}. `lowtide cancel`, `wait` and `logs --follow` take the id.", err=True)


def _print_decision(decision: JobDecision) -> None:
    if not isinstance(decision, End | Reject):
        click.echo(format_decision(msgspec.to_builtins(decision)), err=True)


def _print_result(decision: JobDecision) -> None:
    if isinstance(decision, End | Reject):
        click.echo(format_decision(msgspec.to_builtins(decision)), err=True)
