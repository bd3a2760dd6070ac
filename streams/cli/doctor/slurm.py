"""Checks the settings of a Slurm site that affect `lowtide slurm`."""

import os
import shutil
from pathlib import Path

from streams.cli.doctor.findings import DoctorFinding, format_names
from streams.executors.slurm.commands import SlurmClient, SlurmError, has_accounting
from streams.executors.slurm.opt_in import MARKER_PREFIX
from streams.settings.loading import Settings

DEFAULT_CONFIG_PATHS = ("/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf")


def is_slurm_configured() -> bool:
    has_config = bool(os.environ.get("SLURM_CONF")) or any(map(os.path.exists, DEFAULT_CONFIG_PATHS))
    return has_config and shutil.which("scontrol") is not None


async def check_slurm(settings: Settings) -> list[DoctorFinding]:
    client = SlurmClient()
    try:
        config = await client.fetch_config()
        level, nodes, jobs = (
            await client.fetch_admin_level(config),
            await client.fetch_nodes(),
            await client.fetch_jobs(),
        )
    except SlurmError as error:
        return [DoctorFinding("problem", str(error), "`scontrol show config` and `squeue --json` must work here.")]
    summary = f"Slurm {config.get('SLURM_VERSION')} lists {len(nodes)} nodes and {len(jobs)} jobs."
    partitions = {partition for node in nodes.values() for partition in node.partitions}
    return [DoctorFinding("ok", summary), *review_config(config, level, partitions, settings)]


def review_config(config: dict[str, str], level: str, partitions: set[str], settings: Settings) -> list[DoctorFinding]:
    """Return the findings for Slurm's `config`, the current user's admin `level` and the cluster's `partitions`."""
    findings = [_check_rights(level), _check_age_priority(config), _check_submit_filter(config)]
    if not has_accounting(config):
        what = "Slurm has no accounting database, so the ledger misses jobs that end while the bridge is down."
        findings.append(DoctorFinding("warning", what, "Run slurmdbd."))
    if unknown_names := sorted(settings.slurm.partitions.keys() - partitions):
        what = f"`slurm.partitions` names {format_names(unknown_names)}, which Slurm does not have."
        findings.append(DoctorFinding("problem", what, f"Its partitions are {format_names(sorted(partitions))}."))
    if settings.queues:
        what = "With [queues], the jobs of an account that it does not list are neither deferred nor in the ledger."
        findings.append(DoctorFinding("warning", what, "Remove [queues], or add a queue for each account."))
    return findings


def _check_rights(level: str) -> DoctorFinding:
    if level == "Administrator":
        return DoctorFinding("ok", "This user can set begin times, and explain them in AdminComment.")
    if level == "Operator":
        return DoctorFinding("ok", "This user can set begin times. Only an administrator could write AdminComment.")
    fix = "Run the bridge as a user with `sacctmgr modify user NAME set AdminLevel=Operator`."
    return DoctorFinding("warning", "This user is not a Slurm operator, so it can only move its own jobs.", fix)


def _check_age_priority(config: dict[str, str]) -> DoctorFinding:
    uses_age = config.get("PriorityType", "").endswith("multifactor") and config.get("PriorityWeightAge", "0") != "0"
    if not uses_age or "ACCRUE_ALWAYS" in config.get("PriorityFlags", ""):
        return DoctorFinding("ok", "A deferral costs a job no age priority.")
    if "limits" in config.get("AccountingStorageEnforce", ""):
        what = "Each change of a begin time resets a job's age priority, since AccountingStorageEnforce has `limits`."
    else:
        what = "A job earns no age priority before its first begin time, which can be the one that Lowtide sets."
    return DoctorFinding("warning", what, "Add ACCRUE_ALWAYS to PriorityFlags in slurm.conf.")


def _check_submit_filter(config: dict[str, str]) -> DoctorFinding:
    path = Path(config.get("SLURM_CONF", DEFAULT_CONFIG_PATHS[0])).with_name("job_submit.lua")
    if "lua" in config.get("JobSubmitPlugins", ""):
        if not os.access(path, os.R_OK):
            return DoctorFinding("skipped", f"{path} cannot be read from here.")
        if MARKER_PREFIX.encode() in path.read_bytes():
            return DoctorFinding("ok", "The submit filter gives jobs that opt in a first delay.")
    what = "Without Lowtide's submit filter, a job that fits at once starts before it can be deferred."
    return DoctorFinding("warning", what, f"For live mode, install it as {path} and set JobSubmitPlugins=lua.")
