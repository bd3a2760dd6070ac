"""Runs Slurm's commands, without a shell and with a timeout."""

import asyncio
import os
import pwd
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from policies.errors import LowtideError
from streams.executors.slurm.jobs import SACCT_FIELDS, SlurmJob, parse_accounting, parse_queue
from streams.executors.slurm.nodes import SINFO_FORMAT, ReservedWindows, SlurmNode, parse_nodes, parse_reservations
from streams.runtime.text import escape_control_characters

T = TypeVar("T")
TIMEOUT_SECONDS = 300
MAX_ERROR_LENGTH = 300
FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SLURM_JSON")


class SlurmError(LowtideError):
    """A Slurm command failed, or its output could not be parsed."""


class SlurmClient:
    """Finds the controller as Slurm's commands do, through SLURM_CONF or its default."""

    def __init__(self) -> None:
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(FILTER_VARIABLE_PREFIXES)}
        # Without SLURM_BITSTR_LEN, the list of an array's pending tasks is truncated at 64 characters.
        self._environment = inherited | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}

    async def fetch_config(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+) *= *(.*)$", await self._run_command("scontrol", "show", "config"), re.M))

    async def fetch_admin_level(self, config: dict[str, str]) -> str:
        """Return the current user's level in Slurm: `Administrator`, `Operator` or `None`."""
        if os.getuid() == 0 or config.get("SlurmUser", "").endswith(f"({os.getuid()})"):
            return "Administrator"
        if not has_accounting(config):
            return "None"
        query = "list", "user", f"names={pwd.getpwuid(os.getuid()).pw_name}", "format=AdminLevel"
        return (await self._run_command("sacctmgr", "--noheader", "--parsable2", *query)).strip() or "None"

    async def fetch_jobs(self) -> list[SlurmJob]:
        return await self._run_query(parse_queue, "squeue", "--all", "--json")

    async def fetch_begin_times(self) -> dict[int, int]:
        """Return the begin time of each pending record by raw id. This takes a fraction of `fetch_jobs`'s time."""

        def parse_rows(text: str) -> dict[int, int]:
            rows = (line.split() for line in text.splitlines())
            return {int(record_id): int(time) if time.isdigit() else 0 for record_id, time in rows}

        flags = "--all", "--noheader", "--states=PENDING", "--Format=JobID:20,EligibleTime:20"
        return await self._run_query(parse_rows, "squeue", *flags)

    async def fetch_nodes(self) -> dict[str, SlurmNode]:
        return await self._run_query(parse_nodes, "sinfo", "--all", "--Node", "--noheader", f"--format={SINFO_FORMAT}")

    async def fetch_reservations(self, now: float) -> ReservedWindows:
        argv = "scontrol", "--oneliner", "show", "reservation"
        return await self._run_query(lambda text: parse_reservations(text, now), *argv)

    async def fetch_ended_jobs(self, start_time: float) -> list[SlurmJob]:
        """Return the jobs that ended at or after `start_time`, from the accounting database."""
        flags = "--allusers", "--allocations", "--noheader", "--parsable2", "--noconvert", f"--format={SACCT_FIELDS}"
        delimiter = f"|{secrets.token_hex(8)}|"  # `sacct` does not escape it, so it must be in no user's text
        argv = "sacct", *flags, f"--delimiter={delimiter}", f"--starttime=uts{start_time:.0f}"
        jobs = await self._run_query(lambda text: parse_accounting(text, delimiter), *argv)
        return [job for job in jobs if job.end_time >= start_time]

    async def set_begin_time(self, selectors: list[str], begin_time: int, admin_comment: str | None) -> None:
        """Set `begin_time` on the jobs in `selectors`. Some may have been changed even if it raises SlurmError."""
        comment = [] if admin_comment is None else [f"AdminComment={admin_comment}"]
        await self._run_command(
            "scontrol", "update", f"JobId={','.join(selectors)}", f"StartTime=uts{begin_time}", *comment
        )

    async def _run_query(self, parse_output: Callable[[str], T], *argv: str) -> T:
        output = await self._run_command(*argv)
        try:
            return await asyncio.to_thread(parse_output, output)
        except ValueError as error:
            raise SlurmError(f"The output of `{argv[0]}` is unusable: {_shorten_message(str(error))}.") from None

    async def _run_command(self, *argv: str) -> str:
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(*argv, stdout=pipe, stderr=pipe, env=self._environment)
        except FileNotFoundError:
            raise SlurmError(f"`{argv[0]}` is not on PATH: run this where Slurm's commands work.") from None
        try:
            output, errors = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
        except TimeoutError:
            raise SlurmError(f"`{argv[0]}` did not exit within {TIMEOUT_SECONDS} s.") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            raise SlurmError(f"`{argv[0]}` failed: {_shorten_message((errors or output).decode(errors='replace'))}")
        return output.decode(errors="replace")  # Slurm passes on the bytes of users' text as they are


def has_accounting(config: dict[str, str]) -> bool:
    return config.get("AccountingStorageType", "").endswith("slurmdbd")


def _shorten_message(text: str) -> str:
    return escape_control_characters(text.strip().replace("\n", "; ")[:MAX_ERROR_LENGTH])
